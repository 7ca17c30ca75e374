// The staged moves that go one way: broadcast, gather and scatter.
//
// Writing lines that a peer has read takes as long as reading lines that it has written, and a
// round would put the one after the other. So a sender raises its flag after the first piece, and
// its receivers follow it through the rest.
#include "shm/track.h"

namespace pgcore {

namespace {

// Each piece ends with a wait for its last lines, so shorter ones lose what they gain in overlap.
constexpr std::size_t kPiece = 32 << 10;

}  // namespace

void Track::feed(const ActiveCall& active, std::size_t longest, const Trade* trades,
                 bool same_to_all) {
  const std::size_t chunk = same_to_all ? kSlotBytes : piece_;
  const bool stream = overflows_cache({0, longest}, trades);
  const std::size_t room = round_up(std::min(longest, chunk), kLine);
  const std::size_t places = std::min(places_for(2 * room), chunk / room);
  const auto stretch = [&](Feed& feed, int receiver) {
    const std::size_t place = places > 1 ? rounds_.feeds_turned() / 2 % places : 0;
    return feed.data + (same_to_all ? 0 : receiver * chunk) + place * room;
  };
  const auto for_each_stretch = [&](auto visit) {
    bool any = false;
    for_each_peer([&](int rank) {
      if (trades[rank].sent == 0 || (same_to_all && any)) return;
      any = true;
      visit(stretch(rounds_.feed(me_), rank), trades[rank]);
    });
  };
  std::size_t most_sent = 0;
  for_each_stretch(
      [&](std::byte*, const Trade& trade) { most_sent = std::max(most_sent, trade.sent); });

  for (std::size_t at = 0; at < longest; at += chunk) {
    const std::size_t sent = window(most_sent, at, chunk);
    std::size_t done = 0;
    const auto write_piece = [&] {
      const std::size_t piece = window(sent, done, kPiece);
      for_each_stretch([&](std::byte* to, const Trade& trade) {
        copy_bytes(to + done, trade.from + at + done, window(trade.sent, at + done, piece));
      });
      done += piece;
      if (sent > kPiece) rounds_.feed(me_).written.store(done, std::memory_order_release);
    };
    write_piece();
    rounds_.raise_flag(active, 0);
    while (done < sent) write_piece();
    if (!rounds_.finish(active)) throw Disagreement();

    const Trade& own = trades[me_];
    copy_out(own.to + at, own.from + at, window(own.got, at, chunk), stream);
    for_each_peer([&](int rank) {
      const std::size_t got = window(trades[rank].got, at, chunk);
      const std::byte* const from = stretch(rounds_.feed(rank), me_);
      for (std::size_t read = 0, written; read < got; read = written) {
        written = std::min(got, read ? rounds_.await_feed(active, rank, read) : kPiece);
        copy_out(trades[rank].to + at + read, from + read, written - read, stream);
      }
    });
    rounds_.turn_feeds();
  }

  // While its receivers read, a sender takes back the lines that it will write first next time.
  for_each_stretch([&](std::byte* next, const Trade& trade) {
    for (std::size_t at = 0; at < std::min({trade.sent, chunk, kPiece}); at += kLine) {
      prefetch_to_write(next + at);
    }
  });
}

}  // namespace pgcore
