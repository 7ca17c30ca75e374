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

// Long enough for NCCL.
constexpr std::size_t kLong = 1 << 17;
Numbers long_ramp(std::int64_t first) { return ramp(kLong, first); }

// On a busy machine, a send may lose patience.
int send_until_carried(Rank& me, int peer) {
  int sent = 1;
  while (!me.send(long_ramp(sent), peer)) ++sent;
  return sent;
}

// NCCL's own start takes turns on this stand-in, so lines are opened one at a time.
void open_lines(Rank& me) {
  const int size = me.group.topology().size;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      if (from == to) continue;
      if (me.rank == from) CHECK(!me.send({7}, to), "a short message took NCCL");
      if (me.rank == to) CHECK(me.receive(1, from) == Numbers{7}, "wrong");
      barrier(me.group);
    }
  }
}

void all_send_first_and_receive_in_reverse(Rank& me) {
  constexpr int kTags = 4;
  const int size = me.group.topology().size;
  const auto data = [](int from, int to, int tag) { return long_ramp(from * 64 + to * 8 + tag); };
  open_lines(me);
  for (int tag = 0; tag < kTags; ++tag) {
    for (int step = 1; step < size; ++step) {
      const int peer = (me.rank + step) % size;
      me.send(data(me.rank, peer, tag), peer, tag);
    }
  }
  CHECK(me.group.gpu().post().parcels() > 0, "all went through the host");
  me.group.synchronize(nullptr);  // which needs no receive
  for (int tag = kTags - 1; tag >= 0; --tag) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == me.rank) continue;
      const Numbers got = tag % 2 ? me.receive(kLong, peer, tag) : receive(me.group, peer, tag);
      CHECK(got == data(peer, me.rank, tag), "tag %d from %d", tag, peer);
    }
  }
  barrier(me.group);
}

void a_full_outbox_is_reused(Rank& me) {
  constexpr int kRoom = cuda::Outboxes::kLeast / (8 * kLong), kMessages = kRoom + 3;
  int parcels = 0;
  for (int i = 0; me.rank == 1 && i < kMessages; ++i) parcels += me.send(long_ramp(i), 0);
  CHECK(parcels <= kRoom, "%d", parcels);
  barrier(me.group);
  for (int i = 0; me.rank == 0 && i < kMessages; ++i) {
    CHECK(me.receive(kLong, 1) == long_ramp(i), "%d", i);
  }
  barrier(me.group);
  if (me.rank == 1) send_until_carried(me, 0);
  barrier(me.group);
}

void a_blocked_receiver_gets_its_message_through_the_host(Rank& me) {
  open_lines(me);
  for (int sender : {0, 1}) {
    const int before = me.transfers();
    me.set(me.device.blocked, me.rank != sender);
    barrier(me.group);
    for (int i = 0; i < 2; ++i) {
      if (me.rank == sender) CHECK(!me.send(long_ramp(i), 1 - sender, 1), "over NCCL");
      if (me.rank != sender) CHECK(me.receive(kLong, sender, 1) == long_ramp(i), "wrong");
    }
    CHECK(me.transfers() == before, "a kernel waits");
    barrier(me.group);
    me.set(me.device.blocked, false);
    if (me.rank == sender) send_until_carried(me, 1 - sender);
    me.group.synchronize(nullptr);
    barrier(me.group);
  }
}

void a_wait_for_data_keeps_its_timeout(Rank& me) {
  open_lines(me);
  if (me.rank == 1) me.set(me.device.nccl_stalls);
  barrier(me.group);
  const int sent =
      run(me.group, Collective::Broadcast, {me.rank ? 0 : send_until_carried(me, 1)})[0];
  if (me.rank == 0) return;
  for (int i = 1; i < sent; ++i) me.receive(kLong, 0);
  Numbers out(kLong);
  Message message;
  me.describe(message, out, 0, 0);
  message.buffer.device = kHost;
  message.asynchronous = true;
  me.group.receive(message);
  expect(ErrorKind::Timeout, {0}, [&] { me.group.wait(message, 0.05, nullptr); });
  me.set(me.device.nccl_stalls, false);
  me.group.wait(message, -1, nullptr);
  CHECK(out == long_ramp(sent), "wrong");
}

void a_parcel_outlasts_its_senders_group(Rank& me) {
  static std::atomic<int> sent;
  if (me.rank == 0) return void(sent = send_until_carried(me, 1));
  while (!me.group.health().gone(0)) pause(0.001);
  for (int i = 1; i <= sent; ++i) CHECK(me.receive(kLong, 0) == long_ramp(i), "wrong");
  me.group.synchronize(nullptr);
}

void a_stuck_transfer_ends(Rank& me) {
  open_lines(me);
  if (me.rank == 1) me.set(me.device.nccl_stalls);
  barrier(me.group);
  me.group.set_timeout(me.rank == 0 ? 0.5 : 60);
  try {
    while (me.rank == 1) me.receive(kLong, 0);
    send_until_carried(me, 1);
    me.group.synchronize(nullptr);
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
      if (me.rank == 0) CHECK(!me.send(long_ramp(i), 1), "over NCCL");
      if (me.rank == 1) CHECK(me.receive(kLong, 0) == long_ramp(i), "wrong");
    }
  });
}

}  // namespace

int main() {
  on_gpus({0, 0, 1, 2}, all_send_first_and_receive_in_reverse);
  on_gpus({0, 1}, a_full_outbox_is_reused);
  on_gpus({0, 1}, a_blocked_receiver_gets_its_message_through_the_host);
  on_gpus({0, 1}, a_wait_for_data_keeps_its_timeout);
  on_gpus({0, 1}, a_parcel_outlasts_its_senders_group);
  on_gpus({0, 1}, a_stuck_transfer_ends);
  for (int failing : {0, 1}) {
    the_host_serves_if({0, 1}, failing, &stand_in::Device::full);
    the_host_serves_if({0, 1}, failing, &stand_in::Device::nccl_fails);
  }
  std::puts("ok");
}
