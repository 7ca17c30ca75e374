// The table for C++ callers: route, dispatch and combine, on host memory. The texts of the calls
// are what ranks agree on, so they are those of pgutils/ep/_checks.py, to the letter.
#include "call/experts.h"

#include "capi/call_work.h"

namespace pgcore::capi {

namespace {

using Buffers = const api::Buffer* const*;

void check_count(const char* name, std::int64_t value, std::int64_t most = kMostRows) {
  if (value < 1 || value > most) {
    fail(ErrorKind::Value, name, "=", value, " is out of range: use 1 to ", most);
  }
}

api::Experts read_experts(const api::Experts* theirs) {
  const api::Experts options = widen(theirs);
  check_count("num_experts", options.num_experts, kMostExperts);
  check_count("align", options.align);
  if (options.max_tokens) check_count("max_tokens", options.max_tokens);
  if (options.capacity) check_count("capacity", options.capacity);
  if (options.capacity && !options.max_tokens) {
    fail(ErrorKind::Value, "capacity needs max_tokens: without it, dispatch gives only used rows");
  }
  return options;
}

ExpertSplit split_of(const api::Experts& options, const Topology& topology) {
  return {unsigned(options.num_experts), unsigned(topology.size)};
}

// Every token of every rank, at as many experts as a rank has; or more than kMostRows.
std::int64_t default_capacity(const api::Experts& options, ExpertSplit split, std::int64_t slots) {
  const std::int64_t local = split.count(0);
  const std::int64_t tokens = std::min(split.ranks * options.max_tokens, 2 * kMostRows);
  return round_down(tokens * std::min(slots, local) + local * (options.align - 1), options.align);
}

View read_on_host(const char* argument, const api::Buffer* theirs) {
  if (!theirs) fail(ErrorKind::Type, argument, " is missing: pass a buffer, not {}");
  View view;
  read_buffer(theirs, view);
  if (view.on_device()) {
    fail(ErrorKind::Value, argument, " is on cuda:", view.device,
         ", but from C++ the experts take host memory: use pgutils.ep for CUDA tensors");
  }
  return view;
}

template <class Id>
std::vector<long long> read_ids(const View& view) {
  std::vector<Id> ids(view.count());
  pack(view, reinterpret_cast<std::byte*>(ids.data()));
  return {ids.begin(), ids.end()};
}

// What a route leaves for the calls along it, which may outlive its work.
struct Tables {
  ExpertPlan plan = {};
  std::int64_t rows = 0;
  std::vector<int> head;
  Buffer places;
};

struct RouteWork final : CallWork {
  void read(const api::Experts* theirs, const api::Buffer* their_ids) {
    const api::Experts options = read_experts(theirs);
    Call& call = queued.call;
    const View& in = call.in = read_on_host("ids", their_ids);
    if (in.dtype != DType::Int32 && in.dtype != DType::Int64) {
      fail(ErrorKind::Type, "ids is ", name(in.dtype), ": pass int32 or int64");
    }
    if (in.ndim != 2 || in.shape[1] == 0) {
      fail(ErrorKind::Value, "ids is ", pgcore::describe(in),
           ": pass it shaped({tokens, k}), with k from 1 up");
    }
    const ExpertSplit split = split_of(options, group->topology());
    asked.experts = options.num_experts;
    asked.align = options.align;
    asked.text = cat("route(ids[*, ", in.shape[1], "], num_experts=", asked.experts);
    if (options.max_tokens) {
      asked.max_tokens = options.max_tokens;
      asked.capacity =
          options.capacity ? options.capacity : default_capacity(options, split, in.shape[1]);
      asked.text += cat(", max_tokens=", asked.max_tokens, ", capacity=", asked.capacity);
    }
    asked.text += cat(", align=", asked.align, ")");
    if (std::max({asked.capacity, in.shape[1], std::int64_t(in.count())}) > kMostRows) {
      fail(ErrorKind::Value, "a route has at most ", kMostRows, " rows: split the batch");
    }

    const unsigned local = split.count(group->topology().rank);
    ids = in.dtype == DType::Int32 ? read_ids<std::int32_t>(in) : read_ids<std::int64_t>(in);
    counts.resize(local);
    offsets.resize(local + 1);
    tables->head.resize(pgkernel::kPlanWords + 2 * local + 1);
    asked.ids = ids.data();
    asked.counts = counts.data();
    asked.offsets = offsets.data();
    asked.plan.head = tables->head.data();
    asked.plan.local = local;
    asked.plan.tokens = in.shape[0];
    asked.plan.slots = in.shape[1];
    use_experts(call, asked);
  }

  void start(Interrupt) {
    group->run(queued.call);
    tables->places = std::move(queued.call.result);
    tables->plan = asked.plan;
    tables->plan.places = reinterpret_cast<int*>(tables->places.data());
    tables->rows = asked.capacity == kUnbounded ? offsets.back() : asked.capacity;
    queued.complete();
  }

  void describe(api::Result& into) override {
    into.dtype = DType::Int64;
    into.data = offsets.data();
    into.count = offsets.size();
    into.sizes = reinterpret_cast<const std::int64_t*>(counts.data());
    into.size_count = counts.size();
    into.rows = tables->rows;
  }

  ExpertCall asked;
  std::vector<long long> ids, counts, offsets;
  const std::shared_ptr<Tables> tables = std::make_shared<Tables>();
};

// A dispatch or a combine.
struct MoveWork final : CallWork {
  void read(const api::Work* route, Buffers inputs, std::size_t input_count, Buffers outputs,
            std::size_t output_count) {
    Call& call = queued.call;
    tables = static_cast<const RouteWork*>(route)->tables;
    asked.plan = tables->plan;
    const bool combines = call.what == Collective::Combine;
    const std::size_t count = combines ? 1 : input_count;
    if (count == 0 || output_count != count) {
      fail(ErrorKind::Value, "there are ", count, " inputs and ", output_count,
           " outputs: pass one or more, with an output for each");
    }
    for (std::size_t index = 0; index < count; ++index) {
      const View in = read_rows(inputs[index], combines);
      View shape;
      shape.shape_like(in);
      shape.shape[0] = combines ? asked.plan.tokens : tables->rows;
      if (!addressable(shape)) fail(ErrorKind::Value, "the result is too large to address");
      std::byte* const out =
          outputs[index] || count > 1 ? read_output(outputs[index], shape) : allocate_result(shape);
      shape.shape[0] = 1;
      asked.tensors.push_back({flat(in), reinterpret_cast<char*>(out), shape.bytes()});
      asked.text += cat(index ? ", " : cat(name(call.what), "("), name(in.dtype), "[*");
      for (int d = 1; d < in.ndim; ++d) asked.text += cat(", ", in.shape[d]);
      asked.text += "]";
    }
    asked.text += ")";
    call.in = read_views.front();
    asked.dtype = call.in.dtype;
    if (combines && input_count > 1 && inputs[1]) read_weights(inputs[1]);
    check_apart();
    use_experts(call, asked);
  }

  View read_rows(const api::Buffer* theirs, bool combines) {
    const char* const argument = combines ? "y" : "a buffer to dispatch";
    const View in = read_views.emplace_back(read_on_host(argument, theirs));
    const std::int64_t length = combines ? tables->rows : asked.plan.tokens;
    if (in.ndim == 0 || in.shape[0] != length) {
      fail(ErrorKind::Value, argument, " is ", pgcore::describe(in), ", but the route has ", length,
           combines ? " rows" : " tokens", ": pass it shaped({", length, ", ...})");
    }
    if (combines && (info(in.dtype).family != Family::Float || itemsize(in.dtype) == 1)) {
      fail(ErrorKind::Type, "y is ", name(in.dtype),
           ": convert it to float16, bfloat16, float32 or float64");
    }
    return in;
  }

  void read_weights(const api::Buffer* theirs) {
    const View in = read_views.emplace_back(read_on_host("weights", theirs));
    if (in.dtype != partial_dtype(asked.dtype)) {
      fail(ErrorKind::Type, "weights is ", name(in.dtype), ": for rows of ", name(asked.dtype),
           ", pass ", name(partial_dtype(asked.dtype)));
    }
    const std::int64_t tokens = asked.plan.tokens, slots = asked.plan.slots;
    const bool as_ids = in.ndim == 2 && in.shape[0] == tokens && in.shape[1] == slots;
    if (!as_ids && (in.ndim != 1 || in.shape[0] != tokens * slots)) {
      fail(ErrorKind::Value, "weights is ", pgcore::describe(in), ": it must be as ids, [", tokens,
           ", ", slots, "], or flat");
    }
    asked.weights = flat(in);
  }

  std::byte* read_output(const api::Buffer* theirs, const View& shape) {
    Call& call = queued.call;
    const View& out = call.out = written_views.emplace_back(read_on_host("an output", theirs));
    check_writable(out);
    check_output(call, group->topology(), shape);
    if (!out.contiguous()) fail(ErrorKind::Value, "the output is strided: pass a contiguous one");
    return out.data;
  }

  std::byte* allocate_result(const View& shape) {
    Call& call = queued.call;
    call.result = Buffer(shape.bytes());
    call.out.shape_like(shape);
    call.out.make_contiguous();
    return call.out.data = call.result.data();
  }

  void check_apart() const {
    for (const View& out : written_views) {
      const auto clashes = [&](const View& other) { return &other != &out && overlap(out, other); };
      if (std::any_of(read_views.begin(), read_views.end(), clashes) ||
          std::any_of(written_views.begin(), written_views.end(), clashes)) {
        fail(ErrorKind::Value, "an output overlaps another buffer: pass separate memory");
      }
    }
  }

  char* flat(const View& in) {
    if (in.contiguous()) return reinterpret_cast<char*>(in.data);
    pack(in, copies.emplace_back(in.bytes()).data());
    return reinterpret_cast<char*>(copies.back().data());
  }

  ExpertCall asked;
  std::shared_ptr<const Tables> tables;
  std::vector<View> read_views, written_views;
  std::vector<Buffer> copies;  // of strided inputs
};

template <Collective kWhat>
const api::Error* start_move(Handle* handle, const api::Call* call, api::Work* route,
                             Buffers inputs, std::uint64_t input_count, Buffers outputs,
                             std::uint64_t output_count, api::Work** work) noexcept {
  return guarded([&] {
    start_collective<MoveWork>(handle, kWhat, widen(call), work, route, inputs, input_count,
                               outputs, output_count);
  });
}

}  // namespace

void add_experts(api::Api& table) {
  table.local_experts = [](Handle* handle, const api::Experts* experts, std::int64_t* begin,
                           std::int64_t* end) noexcept {
    return guarded([&] {
      const Topology& topology = handle->native->topology();
      const ExpertSplit split = split_of(read_experts(experts), topology);
      *begin = split.first(topology.rank);
      *end = split.first(topology.rank + 1);
    });
  };
  table.route = [](Handle* handle, const api::Call* call, const api::Experts* experts,
                   api::Work** work) noexcept {
    return guarded([&] {
      const api::Call theirs = widen(call);
      start_collective<RouteWork>(handle, Collective::Route, theirs, work, experts, theirs.in);
    });
  };
  table.dispatch = start_move<Collective::Dispatch>;
  table.combine = start_move<Collective::Combine>;
}

}  // namespace pgcore::capi
