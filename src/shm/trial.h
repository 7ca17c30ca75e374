// Which of a few ways is the fastest for one kind and size of call. That differs between
// processors, and with what the program does between calls, so the calls themselves try each.
//
// Ranks stay in step: the way depends only on the count of calls, and on costs that all have seen.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

namespace pgcore {

class Trial {
 public:
  static constexpr int kMostWays = 4;
  using Costs = std::array<float, kMostWays>;

  // Medium calls are staged in several places in turn, and show their speed only once those are all
  // warm. So their first trial is a guess, and longer ones follow.
  Trial(int ways, bool medium) : ways_(ways), medium_(medium) { costs_.fill(kUnknown); }

  bool running() const { return ways_ > 1 && calls_ >= start_; }
  int way() const { return running() ? (calls_ - start_) / calls_each_ : best_; }

  // Counts a call. True if that ends a trial: the ranks then compare costs(), and conclude().
  bool count(float cost) {
    if (running() && (calls_ - start_) % calls_each_ >= calls_each_ / 2) {
      costs_[way()] = std::min(costs_[way()], std::max(cost, kLeast));  // noise only ever adds
    }
    return ++calls_ == start_ + ways_ * calls_each_ && ways_ > 1;
  }
  const Costs& costs() const { return costs_; }

  // `slowest` has, for each way, the greatest cost of any rank.
  void conclude(const Costs& slowest) {
    best_ = 0;
    const float clear_gain = medium_ ? kMediumClearGain : kClearGain;
    for (int way = 1; way < ways_; ++way) {
      if (slowest[way] < slowest[best_] * (best_ == 0 ? clear_gain : 1)) best_ = way;
    }
    costs_.fill(kUnknown);
    if (medium_ && calls_each_ == kCallsEach) {
      calls_each_ = kMediumCallsEach;
      start_ = calls_ + kMediumCallsEach;
      return;
    }
    float lost = 0;  // in this trial, counted in calls of the best way
    for (int way = 0; way < ways_; ++way) lost += calls_each_ * (slowest[way] / slowest[best_] - 1);
    start_ = calls_ + std::max<std::uint64_t>(
                          pause_, std::clamp<float>(lost / kMostOverhead, 0, kLongestPause));
    pause_ = std::min(4 * pause_, kLongestPause);
  }

 private:
  // The first half of a way's calls do not count. They find the caches as another way left them,
  // which can flatter as much as hurt.
  static constexpr std::uint64_t kCallsEach = 3, kMediumCallsEach = 12;
  // Trials come again, ever more rarely: one may have been disturbed.
  static constexpr std::uint64_t kFirstPause = 64, kLongestPause = 4096;
  static constexpr float kMostOverhead = 0.02f;
  // The others leave a rank's input in its peers' caches, which slows the caller's next write.
  // They also need an opening round, which is not timed, and is much of a medium call.
  static constexpr float kClearGain = 0.95f, kMediumClearGain = 0.85f;
  static constexpr float kLeast = std::numeric_limits<float>::min();  // a coarse clock may give 0
  static constexpr float kUnknown = std::numeric_limits<float>::infinity();

  const int ways_;
  const bool medium_;
  int best_ = 0;
  std::uint64_t calls_ = 0, start_ = 0, pause_ = kFirstPause, calls_each_ = kCallsEach;
  Costs costs_;
};

}  // namespace pgcore
