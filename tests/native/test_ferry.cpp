// Messages over NCCL outside graphs, against a stand-in for the driver and for NCCL.
#include "cuda/dispatcher.h"
#include "ranks.h"
#include "stand_in_gpu.h"

using namespace pgcore;

namespace {

// A rank, with a GPU of its own.
struct Rank {
  explicit Rank(Group& group) : group(group), rank(group.topology().rank), on(rank) {
    cuda::Hardware hardware;
    hardware.device = rank;
    hardware.multiprocessors = 1;
    group.gpu().configure(hardware);
    group.gpu().carry_by_nccl();
    barrier(group);
    group.gpu().settle({});
  }

  void describe(Message& message, Numbers& numbers, int peer, int tag) {
    message.peer = peer;
    message.tag = tag;
    message.buffer = view_of(numbers);
    message.buffer.device = rank;
    message.stream = stream.get();
  }
  // True if it stayed on the GPU.
  bool send(Numbers numbers, int peer, int tag = 0) {
    Message message;
    describe(message, sent.emplace_back(std::move(numbers)), peer, tag);
    group.send(message);
    return message.parcel;
  }
  Numbers receive(std::size_t count, int peer, int tag = 0) {
    Numbers numbers(count);
    Message message;
    describe(message, numbers, peer, tag);
    group.receive(message);
    PG_CUDA(cuStreamSynchronize, stream.get());
    return numbers;
  }
  int transfers() {
    return stand_in::change([&] { return device.launched; });
  }
  bool has_no_kernel() {
    return stand_in::change([&] { return device.launched == device.ended; });
  }
  void set(bool& flag, bool value = true) {
    stand_in::change([&] { flag = value; });
  }

  Group& group;
  const int rank;
  const cuda::OnDevice on;
  stand_in::Device& device = stand_in::device();
  const std::shared_ptr<void> stream = cuda::new_stream();
  std::deque<Numbers> sent;
};

template <class F>
void on_gpus(const Hosts& hosts, F body) {
  const auto run = [&](Group& group) {
    Rank me(group);
    body(me);
    group.close("", nullptr);
    stand_in::wait([&] { return me.device.launched == me.device.ended; });
    me.set(me.device.full, false);
    me.set(me.device.nccl_fails, false);
    PG_CUDA(cuStreamSynchronize, me.stream.get());
  };
  on_ranks(hosts, run, Memory::OneMapping);
}

void pause(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

// NCCL's own start takes turns on this stand-in, so lines are opened one at a time.
void open_lines(Rank& me) {
  const int size = me.group.topology().size;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      if (from == to) continue;
      if (me.rank == from) CHECK(me.send({7}, to), "through the host");
      if (me.rank == to) CHECK(me.receive(1, from) == Numbers{7}, "wrong");
      barrier(me.group);
    }
  }
}

void all_send_first_and_receive_in_reverse(Rank& me) {
  constexpr int kTags = 40;
  const int size = me.group.topology().size;
  const auto data = [](int from, int to, int tag) { return ramp(1 + tag * 9, from * 8 + to, tag); };
  open_lines(me);
  for (int tag = 0; tag < kTags; ++tag) {
    for (int step = 1; step < size; ++step) {
      const int peer = (me.rank + step) % size;
      CHECK(me.send(data(me.rank, peer, tag), peer, tag), "through the host");
    }
  }
  me.group.synchronize(nullptr);  // which needs no receive
  for (int tag = kTags - 1; tag >= 0; --tag) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == me.rank) continue;
      const Numbers got =
          tag % 2 ? me.receive(1 + tag * 9, peer, tag) : receive(me.group, peer, tag);
      CHECK(got == data(peer, me.rank, tag), "tag %d from %d", tag, peer);
    }
  }
  barrier(me.group);
}

void a_full_outbox_is_reused(Rank& me) {
  constexpr int kMessages = pgkernel::kParcels + 8;
  int parcels = 0;
  for (int i = 0; me.rank == 1 && i < kMessages; ++i) parcels += me.send({i}, 0);
  barrier(me.group);
  for (int i = 0; me.rank == 0 && i < kMessages; ++i) CHECK(me.receive(1, 1)[0] == i, "%d", i);
  barrier(me.group);
  if (me.rank == 1) {
    CHECK(parcels == pgkernel::kParcels, "%d", parcels);
    while (!me.send({0}, 0)) pause(0.001);
    me.group.synchronize(nullptr);
  }
  barrier(me.group);
}

void nothing_spins_for_a_busy_sender(Rank& me) {
  static bool released;
  open_lines(me);
  const int before = me.transfers();
  Numbers out(3);
  Message message;
  if (me.rank == 0) {
    me.set(released, false);
    stand_in::queue(me.stream.get(), [] { return released; });
    CHECK(me.send({1, 2, 3}, 1), "through the host");
  } else {
    me.describe(message, out, 0, 0);
    message.asynchronous = true;
    me.group.receive(message);
  }
  barrier(me.group);
  if (me.rank == 1) expect(ErrorKind::Timeout, {0}, [&] { me.group.wait(message, 0.05, nullptr); });
  CHECK(me.transfers() == before, "a kernel waits");
  barrier(me.group);
  me.set(released);
  if (me.rank == 1) {
    me.group.wait(message, -1, nullptr);
    PG_CUDA(cuStreamSynchronize, me.stream.get());
    CHECK((out == Numbers{1, 2, 3}), "wrong");
  }
}

void either_end_may_close_first(Rank& me) {
  open_lines(me);
  if (me.rank == 0) {
    CHECK(me.send(ramp(99, 1), 1), "through the host");
  } else {
    try {
      while (!me.group.health().gone(0)) me.send({1}, 0), pause(0.001);
    } catch (const Error& error) {  // only a send that finds it closed
      CHECK(std::string(error.what()).find("send(") != std::string::npos, "%s", error.what());
      return;
    }
    CHECK(me.receive(99, 0) == ramp(99, 1), "wrong");
    me.group.synchronize(nullptr);
  }
}

void a_stuck_transfer_ends(Rank& me) {
  open_lines(me);
  if (me.rank == 1) me.set(me.device.nccl_stalls);
  barrier(me.group);
  me.group.set_timeout(me.rank == 0 ? 0.1 : 60);
  if (me.rank == 0) CHECK(me.send({1}, 1), "through the host");
  try {
    me.rank == 0 ? me.group.synchronize(nullptr) : void(me.receive(1, 0));
    CHECK(false, "no error");
  } catch (const Error& error) {
    CHECK(error.kind == ErrorKind::Timeout, "%s", error.what());
  }
  while (!me.has_no_kernel()) pause(0.001);
  me.set(me.device.nccl_stalls, false);
}

void the_host_serves_if(Hosts hosts, int failing, bool stand_in::Device::* fault) {
  on_gpus(hosts, [&](Rank& me) {
    if (me.rank == failing) me.set(me.device.*fault);
    barrier(me.group);
    for (int i = 0; i < 2; ++i) {
      if (me.rank == 0) CHECK(!me.send({i}, 1), "over NCCL");
      if (me.rank == 1) CHECK(me.receive(1, 0) == Numbers{i}, "wrong");
    }
  });
}

}  // namespace

int main() {
  on_gpus({0, 0, 1, 2}, all_send_first_and_receive_in_reverse);
  on_gpus({0, 1}, a_full_outbox_is_reused);
  on_gpus({0, 1}, nothing_spins_for_a_busy_sender);
  on_gpus({0, 1}, either_end_may_close_first);
  on_gpus({0, 1}, a_stuck_transfer_ends);
  for (int failing : {0, 1}) {
    the_host_serves_if({0, 1}, failing, &stand_in::Device::full);
    the_host_serves_if({0, 1}, failing, &stand_in::Device::nccl_fails);
  }
  std::puts("ok");
}
