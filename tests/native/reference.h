// Reductions one element at a time, from the definitions of the formats. It shares no arithmetic
// with src/reduce: small floats are decoded with ldexp, and rounded by a search for the nearest.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "reduce/reduce.h"

namespace reference {

using namespace pgcore;

inline std::uint64_t get(const std::byte* data, std::size_t size, std::size_t index) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, data + index * size, size);
  return bits;
}

inline void put(std::byte* data, std::size_t size, std::size_t index, std::uint64_t bits) {
  std::memcpy(data + index * size, &bits, size);
}

class SmallFloat {
 public:
  // `last` is the code of infinity, or of the largest number if the format saturates.
  SmallFloat(int bits, int mantissa, int bias, unsigned last, bool saturates, unsigned nan)
      : sign_(1u << (bits - 1)), saturates_(saturates), nan_(nan) {
    for (unsigned code = 0; code <= last; ++code) {
      const int exponent = code >> mantissa, fraction = code % (1 << mantissa);
      values_.push_back(std::ldexp(exponent ? fraction + (1 << mantissa) : fraction,
                                   std::max(exponent, 1) - bias - mantissa));
    }
  }

  double decode(unsigned bits) const {
    const unsigned code = bits & (sign_ - 1);
    if (code >= values_.size()) return NAN;
    const double value = code + 1 == values_.size() && !saturates_ ? INFINITY : values_[code];
    return bits & sign_ ? -value : value;
  }

  unsigned encode(double value) const {
    if (std::isnan(value)) return nan_;
    const double size = std::min(std::fabs(value), values_.back());
    unsigned code = std::lower_bound(values_.begin(), values_.end(), size) - values_.begin();
    if (code > 0) {
      const double middle = (values_[code - 1] + values_[code]) / 2;
      if (size < middle || (size == middle && code % 2)) --code;
    }
    return std::signbit(value) ? code | sign_ : code;
  }

 private:
  unsigned sign_;
  bool saturates_;
  unsigned nan_;
  std::vector<double> values_;
};

inline const SmallFloat& small_float(DType dtype) {
  static const SmallFloat half(16, 10, 15, 0x7C00, false, 0x7E00),
      bfloat(16, 7, 127, 0x7F80, false, 0x7FC0), e4m3(8, 3, 7, 0x7E, true, 0x7F),
      e5m2(8, 2, 15, 0x7C, false, 0x7E);
  if (itemsize(dtype) == 2) return dtype == DType::Float16 ? half : bfloat;
  return dtype == DType::Float8E4M3 ? e4m3 : e5m2;
}

inline double decode(DType dtype, std::uint64_t bits) {
  if (itemsize(dtype) < 4) return small_float(dtype).decode(bits);
  float single;
  double wide;
  std::memcpy(&single, &bits, sizeof single);
  std::memcpy(&wide, &bits, sizeof wide);
  return dtype == DType::Float32 ? single : wide;
}

inline std::uint64_t encode(DType dtype, double value) {
  if (itemsize(dtype) < 4) return small_float(dtype).encode(value);
  if (std::isnan(value)) return dtype == DType::Float32 ? 0x7FC00000 : 0x7FF8000000000000;
  std::uint64_t bits = 0;
  const float single = value;
  if (dtype == DType::Float32) std::memcpy(&bits, &single, sizeof single);
  if (dtype == DType::Float64) std::memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
T real_step(ReduceOp op, T a, T b) {
  if (op == ReduceOp::SUM || op == ReduceOp::AVG) return a + b;
  if (op == ReduceOp::PRODUCT) return a * b;
  if (std::isnan(a) || std::isnan(b)) return NAN;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == ReduceOp::MIN) ? a : b;
}

inline std::uint64_t integer_step(DType dtype, ReduceOp op, std::uint64_t a, std::uint64_t b) {
  const bool is_signed = info(dtype).family == Family::Signed;
  const std::uint64_t sign = is_signed ? 1ull << (8 * itemsize(dtype) - 1) : 0;
  if (op == ReduceOp::SUM) return dtype == DType::Bool ? a || b : a + b;
  if (op == ReduceOp::PRODUCT) return a * b;
  if (op == ReduceOp::MIN) return (a ^ sign) < (b ^ sign) ? a : b;
  if (op == ReduceOp::MAX) return (a ^ sign) > (b ^ sign) ? a : b;
  return op == ReduceOp::BAND ? a & b : op == ReduceOp::BOR ? a | b : a ^ b;
}

inline DType source_dtype(const Reduction& r) {
  return r.stage == Stage::FromPartial ? partial_dtype(r.dtype) : r.dtype;
}

inline DType result_dtype(const Reduction& r) {
  return r.stage == Stage::ToPartial ? partial_dtype(r.dtype) : r.dtype;
}

inline std::vector<std::byte> reduce(Reduction r, const std::vector<const std::byte*>& sources,
                                     std::size_t count) {
  if (info(r.dtype).family == Family::Complex) {
    r.dtype = r.dtype == DType::Complex64 ? DType::Float32 : DType::Float64;
    count *= 2;
  }
  const DType in = source_dtype(r), out = result_dtype(r);
  std::vector<std::byte> result(count * itemsize(out));
  for (std::size_t i = 0; i < count; ++i) {
    const auto bits = [&](std::size_t source) {
      const std::uint64_t raw = get(sources[source], itemsize(in), i);
      return in == DType::Bool ? raw != 0 : raw;
    };
    const auto real = [&](auto total) {
      using T = decltype(total);
      for (std::size_t s = 1; s < sources.size(); ++s) {
        total = real_step<T>(r.op, total, decode(in, bits(s)));
      }
      if (r.op == ReduceOp::AVG && r.stage != Stage::ToPartial) total /= r.ranks;
      return encode(out, total);
    };
    std::uint64_t total = bits(0);
    if (info(in).family != Family::Float) {
      for (std::size_t s = 1; s < sources.size(); ++s) {
        total = integer_step(in, r.op, total, bits(s));
      }
    } else {
      const double first = decode(in, total);
      total = in == DType::Float64 ? real(first) : real(static_cast<float>(first));
    }
    put(result.data(), itemsize(out), i, total);
  }
  return result;
}

}  // namespace reference
