// The table for C++ callers: collectives, messages and their works.
#include <cstdio>

#include "capi/call_work.h"
#include "group/coalesced_call.h"

namespace pgcore::capi {

namespace {

Collective to_core(api::Collective what) {
  for (const CollectiveInfo& row : kCollectives) {
    if (row.in_c == what) return row.what;
  }
  fail(ErrorKind::Value, "collective ", int(what), " is not known: upgrade pgutils");
}

struct PlainWork final : CallWork {
  void read(const api::Call& theirs) {
    read_buffers(theirs, group->topology().rank, queued.call, packed);
  }

  Buffer packed;  // a strided input that has to be flat
};

struct CoalescedWork final : CallWork {
  void read(const api::Buffer* const* buffers, std::size_t count) {
    begin_coalesced(coalesced, count, group->topology(), 0);
    for (std::size_t index = 0; index < count; ++index) {
      try {
        View view;
        void* const stream = buffers[index] ? read_buffer(buffers[index], view) : nullptr;
        coalesced.add(view, queued.call.op);
        if (view.on_device()) on_device.emplace_back(view, stream);
      } catch (const Error& error) {
        fail(error.kind, "buffers[", index, "]: ", error.what());
      }
    }
    end_coalesced(coalesced, queued.call);
    for (const Coalesced::Part* part : coalesced.alone()) {
      if (part->on_device && part->way == Coalesced::Way::Copied) {
        fail(ErrorKind::Value, "from C++, buffers on a device must not overlap: pass each once");
      }
    }
  }

  // With device memory: what it has on the host, then each of those on its stream.
  void start(Interrupt interrupt) {
    if (!coalesced.any_on_device()) return CallWork::start(interrupt);
    const Call& whole = queued.call;
    bool follows = coalesced.any_on_host();
    if (follows) group->run(queued.call);
    for (const auto& [view, stream] : on_device) {
      Call part;
      part.what = Collective::AllReduce;
      part.op = whole.op;
      part.follows = std::exchange(follows, true);
      part.in = part.out = view;
      part.coalesced = &coalesced;
      part.stream = stream;
      part.timeout = whole.timeout;
      part.interrupt = whole.interrupt;
      group->run(part);
    }
    queued.complete();
  }

  Coalesced coalesced;
  std::vector<std::pair<View, void*>> on_device;  // those of `coalesced`, with their streams
};

struct MessageWork final : api::Work {
  Operation& operation() override { return message; }
  void wait(double timeout, Interrupt interrupt) override {
    group->wait(message, timeout, interrupt);
  }
  bool cancel() override { return !group->health().forked() && group->withdraw(message); }
  // Nobody will read a receive whose wait has run out, or whose scope is left by an exception.
  void finish(Interrupt interrupt) override {
    if ((reported || std::uncaught_exceptions()) && cancel()) {
      reported = true;
      return;
    }
    Finally let_go([&] {
      if (message.done() || cancel() || group->health().forked()) return;
      try {
        wait(kForever, nullptr);
      } catch (const Error&) {  // it is in `message.error`
      }
    });
    wait(-1, interrupt);
  }
  void describe(api::Result& into) override {
    if (!receives) return;
    describe_values(message.buffer, message.heap, into);
    into.source = message.peer;
    into.tag = message.tag;
  }

  Message message;
  bool receives = false;
};

template <bool kReceives>
const api::Error* start_message(Handle* handle, const api::Buffer* buffer, std::int64_t peer,
                                std::int64_t tag, double timeout, api::Work** started) noexcept {
  return guarded([&] {
    const WithoutGil nogil;
    if (tag < 0 && !(kReceives && tag == kAnyTag)) {
      fail(ErrorKind::Value, "tag=", tag, " is negative: use 0 or more, or kAnyTag to receive any");
    }
    std::unique_ptr<MessageWork> work(new MessageWork);
    work->join(*handle);
    work->receives = kReceives;
    Message& message = work->message;
    message.peer = peer;
    message.tag = tag;
    message.timeout = timeout > 0 ? timeout : -1;
    message.asynchronous = true;
    if (buffer) message.stream = read_buffer(buffer, message.buffer);
    kReceives ? work->group->receive(message) : work->group->send(message);
    *started = work.release();
  });
}

template <bool kReceives>
const api::Error* start_untimed(Handle* handle, const api::Buffer* buffer, std::int64_t peer,
                                std::int64_t tag, api::Work** started) noexcept {
  return start_message<kReceives>(handle, buffer, peer, tag, -1, started);
}

void release_work(api::Work* work) noexcept {
  const Operation& operation = work->operation();
  std::optional<Error> failure;
  if (!operation.done()) {
    try {
      work->finish(WithoutGil().interrupt);
    } catch (const std::exception&) {
      failure = current_error();
    }
    if (!operation.done()) return;  // in a forked child, where the parent's queue still lists it
  }
  if (failure && failure->kind == ErrorKind::Interrupt) {
    PyErr_SetInterrupt();  // a destructor cannot throw, so Python gets the signal again
  } else if ((failure || operation.error) && !work->reported && !work->group->health().broken()) {
    // A broken group throws from its next call. This error would pass unseen.
    std::fprintf(stderr, "pgutils: a call failed, and nothing waited for its work: %s\n",
                 (failure ? failure : operation.error)->what());
  }
  delete work;
}

}  // namespace

void add_calls(api::Api& table) {
  table.collective = [](Handle* handle, const api::Call* call, api::Work** work) noexcept {
    return guarded([&] {
      const api::Call theirs = widen(call);
      start_collective<PlainWork>(handle, to_core(theirs.what), theirs, work, theirs);
    });
  };
  table.allreduce_coalesced = [](Handle* handle, const api::Call* call,
                                 const api::Buffer* const* buffers, std::uint64_t count,
                                 api::Work** work) noexcept {
    return guarded([&] {
      start_collective<CoalescedWork>(handle, Collective::AllReduceCoalesced, widen(call), work,
                                      buffers, count);
    });
  };
  table.send = start_untimed<false>;
  table.recv = start_untimed<true>;
  table.send_within = start_message<false>;
  table.recv_within = start_message<true>;
  table.add_callback = [](api::Work* work, void (*run)(void*), void* argument) noexcept {
    return guarded([&] { add_callback(*work, {run, argument}); });
  };
  table.is_completed = [](api::Work* work) noexcept {
    if (!work->operation().done() && work->group->topology().host_count() > 1) {
      // A relay's thread needs the GIL, which a caller who polls would keep for ever.
      if (const WithoutGil nogil; nogil.released()) {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    }
    return work->operation().done();
  };
  table.wait = [](api::Work* work, double timeout) noexcept -> const api::Error* {
    if (work->operation().done() && !work->operation().error) return nullptr;
    const api::Error* const error = guarded([&] { work->wait(timeout, WithoutGil().interrupt); });
    if (error) work->reported = true;
    return error;
  };
  table.cancel = [](api::Work* work) noexcept {
    const WithoutGil nogil;
    if (!work->cancel()) return false;
    work->reported = true;
    return true;
  };
  table.result = [](api::Work* work) noexcept -> const api::Result* {
    std::call_once(work->described, [&] {
      work->result = {sizeof(api::Result), DType::Int8, nullptr, 0, nullptr, 0, -1, -1, 0};
      work->describe(work->result);
    });
    return &work->result;
  };
  table.release_work = release_work;
}

}  // namespace pgcore::capi
