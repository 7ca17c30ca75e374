// Every SIMD level that this processor runs, against the scalar reference, bit for bit.
#include <cfenv>
#include <random>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "check.h"
#include "reduce/level.h"
#include "reference.h"

namespace {

using namespace pgcore;
using reference::decode, reference::encode, reference::get, reference::put;
using Data = std::vector<std::byte>;

constexpr DType kSmallFloats[] = {DType::Float16, DType::BFloat16, DType::Float8E4M3,
                                  DType::Float8E5M2};
constexpr ReduceOp kRealOps[] = {ReduceOp::SUM, ReduceOp::AVG, ReduceOp::PRODUCT, ReduceOp::MIN,
                                 ReduceOp::MAX};
const std::vector<const Level*> levels = available_levels();
std::mt19937_64 random_bits(1);

// Bytes at an odd address, which end where their allocation does so that ASan sees an overrun.
struct Shifted {
  explicit Shifted(const Data& data) : shift(1 + random_bits() % 64), bytes(shift, kGuard) {
    bytes.reserve(shift + data.size());
    bytes.insert(bytes.end(), data.begin(), data.end());
  }
  std::byte* data() { return bytes.data() + shift; }
  Data contents() const {
    CHECK(bytes[shift - 1] == kGuard);
    return Data(bytes.begin() + shift, bytes.end());
  }

  static constexpr std::byte kGuard{0xA5};
  std::size_t shift;
  Data bytes;
};

template <class Make>
Data generate(DType dtype, std::size_t count, Make make) {
  Data data(count * itemsize(dtype));
  for (std::size_t i = 0; i < count; ++i) put(data.data(), itemsize(dtype), i, make(i));
  return data;
}

Data ordinary(DType dtype, std::size_t count) {
  std::normal_distribution<double> normal;
  return generate(dtype, count, [&](std::size_t) { return encode(dtype, normal(random_bits)); });
}

// Ordinary values, special ones, subnormals and arbitrary bits.
Data mixed(DType dtype, std::size_t count) {
  if (dtype == DType::Complex64) return mixed(DType::Float32, 2 * count);
  if (dtype == DType::Complex128) return mixed(DType::Float64, 2 * count);
  const double special[] = {0.0, -0.0, 0.0, -0.0, INFINITY, -INFINITY, NAN, 1, -1};
  return generate(dtype, count, [&](std::size_t) -> std::uint64_t {
    const int kind = random_bits() % 8;
    if (kind < 2) return random_bits();
    if (kind == 2) return random_bits() % 4;
    if (info(dtype).family != Family::Float) return kind == 3 ? 0 : random_bits();
    if (kind == 3) return encode(dtype, special[random_bits() % std::size(special)]);
    return encode(dtype, static_cast<std::int32_t>(random_bits()) / 7e8);
  });
}

// `around` runs the call that it is given.
template <class Around>
void compare(const Reduction& r, const std::vector<Data>& inputs, Around around) {
  const std::size_t in_size = itemsize(reference::source_dtype(r));
  const std::size_t out_size = itemsize(reference::result_dtype(r));
  const std::size_t count = inputs[0].size() / in_size;
  std::vector<const std::byte*> sources;
  for (const Data& input : inputs) sources.push_back(input.data());
  const Data expected = reference::reduce(r, sources, count);

  for (const Level* level : levels) {
    std::vector<Shifted> shifted(inputs.begin(), inputs.end());
    for (std::size_t s = 0; s < inputs.size(); ++s) sources[s] = shifted[s].data();
    const Data blank(expected.size(), std::byte{0x5A});
    Shifted separate(blank), copy(blank);
    const bool in_place = in_size == out_size && random_bits() % 2, copied = random_bits() % 2;
    Shifted& out = in_place ? shifted[random_bits() % inputs.size()] : separate;
    around([&] {
      reduce(*level, r, sources.data(), sources.size(), count, out.data(),
             copied ? copy.data() : nullptr);
    });
    const Data result = out.contents();
    CHECK(result == expected, "%s: %s of %zu x %s[%zu], stage %d, element %zu", level->name,
          name(r.op), inputs.size(), name(r.dtype), count, static_cast<int>(r.stage),
          (std::mismatch(result.begin(), result.end(), expected.begin()).first - result.begin()) /
              out_size);
    CHECK(copy.contents() == (copied ? expected : blank));
  }
}

void compare(const Reduction& r, const std::vector<Data>& inputs) {
  compare(r, inputs, [](auto call) { call(); });
}

void test_every_dtype_op_and_stage() {
  for (int d = 0; d < kDTypeCount; ++d) {
    for (int o = 0; o < kOpCount; ++o) {
      if (!supports(DType(d), ReduceOp(o))) continue;
      for (Stage stage : {Stage::Whole, Stage::ToPartial, Stage::FromPartial}) {
        // 511 has every bit set, so it takes the main loop and a piece of each size.
        for (std::size_t count : {0, 1, 2, 3, 8, 21, 64, 100, 256, 511}) {
          const int sources = count == 21 ? 17 : 1 + random_bits() % 5;
          const Reduction r{DType(d), ReduceOp(o), sources + int(random_bits() % 3), stage};
          std::vector<Data> inputs;
          for (int s = 0; s < sources; ++s) {
            inputs.push_back(mixed(reference::source_dtype(r), count));
          }
          compare(r, inputs);
        }
      }
    }
  }
}

void test_every_pair_of_bytes() {
  const Data low = generate(DType::UInt8, 1 << 16, [](std::size_t i) { return i; });
  const Data high = generate(DType::UInt8, 1 << 16, [](std::size_t i) { return i >> 8; });
  for (int d = 0; d < kDTypeCount; ++d) {
    for (int o = 0; o < kOpCount; ++o) {
      if (itemsize(DType(d)) == 1 && supports(DType(d), ReduceOp(o))) {
        compare({DType(d), ReduceOp(o), 3}, {low, high});
      }
    }
  }
}

void test_every_16_bit_pattern() {
  for (DType dtype : {DType::Float16, DType::BFloat16}) {
    const Data all = generate(dtype, 1 << 16, [](std::size_t i) { return i; });
    const Data negated = generate(dtype, 1 << 16, [](std::size_t i) { return i ^ 0x8000; });
    const Data other = mixed(dtype, 1 << 16);
    compare({dtype, ReduceOp::SUM, 1}, {all});
    compare({dtype, ReduceOp::SUM, 1, Stage::ToPartial}, {all});
    for (ReduceOp op : kRealOps) {
      compare({dtype, op, 2}, {all, negated});
      compare({dtype, op, 3}, {other, all});
    }
  }
}

// Each tie between neighbours of each format, and the fp32 values on both sides of it.
void test_rounding() {
  for (DType dtype : kSmallFloats) {
    const std::size_t codes = 1 << 8 * itemsize(dtype);
    const Data near_ties = generate(DType::Float32, 3 * codes, [&](std::size_t i) {
      const double value = decode(dtype, i / 3), next = decode(dtype, i / 3 + 1);
      const double step = std::isfinite(next) ? next - value : value - decode(dtype, i / 3 - 1);
      return encode(DType::Float32, value + step / 2) + i % 3 - 1;
    });
    compare({dtype, ReduceOp::SUM, 1, Stage::FromPartial}, {near_ties});
  }
}

void test_known_values() {
  const auto of = [](DType dtype, ReduceOp op, std::uint64_t a, std::uint64_t b) {
    const std::byte* sources[] = {reinterpret_cast<std::byte*>(&a),
                                  reinterpret_cast<std::byte*>(&b)};
    std::uint64_t out = 0;
    reduce({dtype, op, 2}, sources, 2, 1, reinterpret_cast<std::byte*>(&out));
    return out;
  };
  CHECK(of(DType::BFloat16, ReduceOp::SUM, 0x3F80, 0x3F80) == 0x4000);
  CHECK(of(DType::Float16, ReduceOp::SUM, 0x7C00, 0xFC00) == 0x7E00);
  CHECK(of(DType::Float16, ReduceOp::AVG, 0x7BFF, 0x7BFF) == 0x7BFF);
  CHECK(of(DType::Float32, ReduceOp::SUM, 0x80000000, 0x80000000) == 0x80000000);
  CHECK(of(DType::Float32, ReduceOp::MIN, 0, 0x80000000) == 0x80000000);
  CHECK(of(DType::Float32, ReduceOp::MAX, 0, 0x80000000) == 0);
  CHECK(of(DType::Float32, ReduceOp::MAX, 0xFF800001, 0x7F800000) == 0x7FC00000);
  CHECK(of(DType::Float8E4M3, ReduceOp::SUM, 0xFE, 0xFE) == 0xFE);
  CHECK(of(DType::Float8E5M2, ReduceOp::SUM, 0x7B, 0x7B) == 0x7C);
  CHECK(of(DType::UInt64, ReduceOp::MAX, 1, (1ull << 63) + 5) == (1ull << 63) + 5);
  CHECK(of(DType::Bool, ReduceOp::BAND, 2, 4) == 1);
}

// Runs `call` while the thread rounds upward and flushes subnormals.
const auto in_odd_mode = [](auto call) {
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr; orr %0, %0, #0x1000000; msr fpcr, %0" : "=r"(mode));
#endif
  call();
  volatile float tiny = 1e-40f, one = 1;
  CHECK(tiny * one == 0 && one + 1e-20f > 1, "the caller's mode was not restored");
  std::fesetenv(&saved);
};

void test_the_callers_mode_is_ignored() {
  for (int d = 0; d < kDTypeCount; ++d) {
    if (info(DType(d)).family != Family::Float) continue;
    for (ReduceOp op : kRealOps) {
      compare({DType(d), op, 3}, {mixed(DType(d), 999), mixed(DType(d), 999)}, in_odd_mode);
    }
  }
}

void check_norm(DType dtype, std::size_t hidden, bool biased, bool weighted, bool scaled) {
  constexpr std::size_t kRows = 3;
  const std::size_t size = itemsize(dtype), count = kRows * hidden;
  const DType out = scaled ? DType::Float8E4M3 : dtype;
  const float scale = 0.005f, eps = 1e-3f;  // so small a scale that some results saturate
  Data sum = ordinary(dtype, count);
  put(sum.data(), size, hidden, ~0ull);  // a NaN, which must spoil the middle row only
  Shifted bias(ordinary(dtype, hidden)), weight(ordinary(dtype, hidden));
  Shifted residual(ordinary(dtype, count));
  const auto at = [&](const std::byte* data, std::size_t i) {
    return decode(dtype, get(data, size, i));
  };

  const Data expected = generate(dtype, count, [&](std::size_t i) {
    float x = at(sum.data(), i);
    if (biased) x = decode(dtype, encode(dtype, x + float(at(bias.data(), i % hidden))));
    return encode(dtype, x + float(at(residual.data(), i)));
  });
  Data normed_at_first;
  for (const Level* level : levels) {
    Shifted input(sum), separate(sum), normed{Data(count * itemsize(out))};
    Shifted& inter = random_bits() % 2 ? input : separate;
    const Fusion fusion{biased ? bias.data() : nullptr,
                        residual.data(),
                        weighted ? weight.data() : nullptr,
                        scaled ? &scale : nullptr,
                        normed.data(),
                        static_cast<std::int64_t>(hidden),
                        eps};
    const auto call = [&] {
      residual_rms_norm(*level, dtype, fusion, input.data(), inter.data(), kRows);
    };
    level == levels.back() ? in_odd_mode(call) : call();
    CHECK(inter.contents() == expected, "%s: %s[%zu]", level->name, name(dtype), hidden);
    if (level == levels.front()) normed_at_first = normed.contents();
    CHECK(normed.contents() == normed_at_first, "%s: %s[%zu]", level->name, name(dtype), hidden);
  }

  for (std::size_t start = 0; start < count; start += hidden) {
    double squares = 0;
    for (std::size_t i = 0; i < hidden; ++i) squares += std::pow(at(expected.data(), start + i), 2);
    for (std::size_t i = 0; i < hidden; ++i) {
      const double exact = at(expected.data(), start + i) / std::sqrt(squares / hidden + eps) *
                           (weighted ? at(weight.data(), i) : 1) / (scaled ? scale : 1);
      const std::int64_t got = get(normed_at_first.data(), itemsize(out), start + i);
      const std::int64_t ulps = std::abs(got - static_cast<std::int64_t>(encode(out, exact)));
      const int allowed = std::isnan(exact) ? 0 : out == DType::Float32 ? 16 : 1;
      CHECK(ulps <= allowed, "%s[%zu]: %lld ulps", name(dtype), hidden, (long long)ulps);
    }
  }
}

void test_norm() {
  for (DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    for (std::size_t hidden : {1, 7, 32, 63, 576, 1001}) {
      for (int options = 0; options < 8; ++options) {
        check_norm(dtype, hidden, options & 1, options & 2, options & 4);
      }
    }
    check_norm(dtype, 32768, true, true, false);
  }
}

}  // namespace

void test_refill() {
  using Bytes = std::vector<std::byte>;
  const auto check = [](const Level& level, std::size_t offset, std::size_t bytes, int pages) {
    const auto pattern = [&](int step) {
      Bytes all(bytes + 140);
      for (std::size_t i = 0; i < all.size(); ++i) all[i] = std::byte(i % 251 * step + step);
      return all;
    };
    const bool refill = (offset + bytes) % 3;
    const Bytes from = pattern(7);
    Bytes expected_to = pattern(3), expected_via = pattern(5);
    std::copy_n(&expected_via[1], bytes, &expected_to[offset]);
    if (refill) std::copy_n(&from[2], bytes, &expected_via[1]);
    for (const RefillKernel kernel : level.refill) {
      Bytes to = pattern(3), via = pattern(5);
      kernel(&to[offset], &via[1], refill ? &from[2] : nullptr, bytes, pages);
      CHECK(to == expected_to && via == expected_via, "%s %zu %zu", level.name, offset, bytes);
    }
  };
  for (const Level* level : levels) {
    for (std::size_t offset = 0; offset <= 64; ++offset) {
      for (std::size_t bytes = 0; bytes < 260; ++bytes) check(*level, offset, bytes, 1);
    }
    for (std::size_t bytes = 4000; bytes < 40000; bytes += 1361) {
      for (const int pages : {1, 4}) check(*level, bytes % 65, bytes, pages);
    }
  }
}

int main() {
  CHECK(std::strcmp(simd_level(), levels.front()->name) == 0);
  test_known_values();
  test_every_dtype_op_and_stage();
  test_every_pair_of_bytes();
  test_every_16_bit_pattern();
  test_rounding();
  test_the_callers_mode_is_ignored();
  test_norm();
  test_refill();
  for (const Level* level : levels) std::printf("passed: %s\n", level->name);
}
