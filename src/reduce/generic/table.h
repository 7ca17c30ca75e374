// Which kernel serves each dtype, op and stage. All of this runs at compile time.
#pragma once

#include "reduce/generic/combine.h"
#include "reduce/generic/norm.h"
#include "reduce/generic/refill.h"
#include "reduce/generic/weigh.h"
#include "reduce/level.h"

namespace pgcore {
namespace {

constexpr ReduceKernel bool_kernel(ReduceOp op) {
  if (op == ReduceOp::BXOR) return combine<Boolean, Boolean, Xor>;
  if (op == ReduceOp::SUM || op == ReduceOp::MAX || op == ReduceOp::BOR) {
    return combine<Boolean, Boolean, Or>;
  }
  return combine<Boolean, Boolean, And>;
}

// Only the order of integers depends on their sign; the rest wraps, as unsigned arithmetic does.
template <class T, class Unsigned = T>
constexpr ReduceKernel integer_kernel(ReduceOp op) {
  using Ordered = Integer<T>;
  using Wrapping = Integer<Unsigned>;
  using Bits = Integer<std::uint8_t>;
  if (op == ReduceOp::SUM) return combine<Wrapping, Wrapping, Add>;
  if (op == ReduceOp::PRODUCT) return combine<Wrapping, Wrapping, Multiply>;
  if (op == ReduceOp::MIN) return combine<Ordered, Ordered, Least>;
  if (op == ReduceOp::MAX) return combine<Ordered, Ordered, Greatest>;
  if (op == ReduceOp::BAND) return combine<Bits, Bits, And>;
  if (op == ReduceOp::BOR) return combine<Bits, Bits, Or>;
  return combine<Bits, Bits, Xor>;
}

template <class In, class Out = In>
constexpr ReduceKernel real_kernel(ReduceOp op) {
  if (op == ReduceOp::PRODUCT) return combine<In, Out, Multiply>;
  if (op == ReduceOp::MIN) return combine<In, Out, LeastReal>;
  if (op == ReduceOp::MAX) return combine<In, Out, GreatestReal>;
  return combine<In, Out, Add>;
}

template <class Format, class Whole = Format>
constexpr ReduceKernel small_float_kernel(ReduceOp op, Stage stage) {
  if (stage == Stage::ToPartial) return real_kernel<Format, Real<float>>(op);
  if (stage == Stage::FromPartial) return real_kernel<Real<float>, Format>(op);
  return real_kernel<Whole>(op);
}

constexpr ReduceKernel kernel_for(DType dtype, ReduceOp op, Stage stage) {
  if (!supports(dtype, op)) return nullptr;
  switch (dtype) {
    case DType::Bool:
      return bool_kernel(op);
    case DType::Int8:
      return integer_kernel<std::int8_t, std::uint8_t>(op);
    case DType::Int16:
      return integer_kernel<std::int16_t, std::uint16_t>(op);
    case DType::Int32:
      return integer_kernel<std::int32_t, std::uint32_t>(op);
    case DType::Int64:
      return integer_kernel<std::int64_t, std::uint64_t>(op);
    case DType::UInt8:
      return integer_kernel<std::uint8_t>(op);
    case DType::UInt16:
      return integer_kernel<std::uint16_t>(op);
    case DType::UInt32:
      return integer_kernel<std::uint32_t>(op);
    case DType::UInt64:
      return integer_kernel<std::uint64_t>(op);
    case DType::Float16:
      return small_float_kernel<Half>(op, stage);
    case DType::BFloat16:
      return small_float_kernel<BFloat, PairedBFloat>(op, stage);
    case DType::Float32:
    case DType::Complex64:
      return real_kernel<Real<float>>(op);
    case DType::Float64:
    case DType::Complex128:
      return real_kernel<Real<double>>(op);
    case DType::Float8E4M3:
      return small_float_kernel<E4M3>(op, stage);
    case DType::Float8E5M2:
      return small_float_kernel<E5M2>(op, stage);
    default:  // those that are only moved
      return nullptr;
  }
}

constexpr Level make_level(const char* name) {
  Level level{name, {}, {}, {refill_vectors<false>, refill_vectors<true>}, {}};
  for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
    for (int op = 0; op < kOpCount; ++op) {
      for (int stage = 0; stage < kStageCount; ++stage) {
        level.reduce[dtype][op][stage] = kernel_for(
            static_cast<DType>(dtype), static_cast<ReduceOp>(op), static_cast<Stage>(stage));
      }
    }
  }
  level.norm[static_cast<int>(DType::Float16)] = norm<Half>;
  level.norm[static_cast<int>(DType::BFloat16)] = norm<BFloat, PairedBFloat>;
  level.norm[static_cast<int>(DType::Float32)] = norm<Real<float>>;
  level.weigh[static_cast<int>(DType::Float16)] = weigh<Half>;
  level.weigh[static_cast<int>(DType::BFloat16)] = weigh<PairedBFloat>;
  level.weigh[static_cast<int>(DType::Float32)] = weigh<Real<float>>;
  level.weigh[static_cast<int>(DType::Float64)] = weigh<Real<double>>;
  return level;
}

}  // namespace
}  // namespace pgcore
