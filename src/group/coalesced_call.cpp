#include "group/coalesced_call.h"

namespace pgcore {

namespace {

using Part = Coalesced::Part;
using Way = Coalesced::Way;

// From about here, two more copies cost more than a step of its own.
constexpr std::size_t kAloneOnOneHost = 16 << 10, kAloneAcrossHosts = 1 << 20;

}  // namespace

void begin_coalesced(Coalesced& buffers, std::size_t count, const Topology& topology,
                     std::size_t alone_on_device) {
  buffers.begin(count, topology.host_count() > 1 ? kAloneAcrossHosts : kAloneOnOneHost,
                alone_on_device);
}

void end_coalesced(Coalesced& buffers, Call& call) {
  buffers.end(call.in);
  call.coalesced = &buffers;
}

void run_coalesced(ActiveCall& active, Route& route, int ranks) {
  if (!active.call.coalesced) fail(ErrorKind::Type, "allreduce_coalesced needs a list of buffers");
  const Coalesced& buffers = *active.call.coalesced;
  const Buffer packed(buffers.packed_bytes());
  buffers.read_packed(packed.data());
  std::vector<std::pair<const Part*, Buffer>> alone;
  for (const Part* part : buffers.alone()) {
    if (part->on_device) continue;
    Buffer& copy = alone.emplace_back(part, Buffer()).second;
    if (part->way == Way::Copied) buffers.read(*part, (copy = Buffer(part->bytes)).data());
  }

  bool stepped = false;
  const auto reduce = [&](DType dtype, std::byte* data, std::size_t bytes) {
    route.allreduce(active, {dtype, active.call.op, ranks}, data, data, bytes);
    stepped = true;
  };
  buffers.for_each_pack([&](DType dtype, std::size_t start, std::size_t bytes) {
    reduce(dtype, packed.data() + start, bytes);
  });
  for (const auto& [part, copy] : alone) {
    reduce(part->dtype, copy.data() ? copy.data() : part->data, part->bytes);
  }
  if (!stepped) route.meet(active, 0);

  for (const auto& [part, copy] : alone) {
    if (copy.data()) buffers.write(copy.data(), *part);
  }
  buffers.write_packed(packed.data());
}

}  // namespace pgcore
