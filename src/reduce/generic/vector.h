// Vectors of PGCORE_VECTOR_BYTES bytes, and the few steps that need an instruction set's own names.
//
// The headers of this folder are compiled once for each instruction set. All that they define has
// internal linkage, and they call no library template, so no code passes from one set to another.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

#define PGCORE_INLINE inline __attribute__((always_inline))

namespace pgcore {
namespace {

constexpr std::size_t kVectorBytes = PGCORE_VECTOR_BYTES;
constexpr std::size_t kFloatLanes = kVectorBytes / sizeof(float);

template <class T, std::size_t Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, std::size_t Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

// All of these have kFloatLanes lanes. A cast between vectors keeps the bits.
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;
using Shorts = Vector<std::uint16_t, kVectorBytes / 2>;
using Bytes = Vector<std::uint8_t, kVectorBytes / 4>;

template <class T>
PGCORE_INLINE T load(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PGCORE_INLINE void store(std::byte* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// `to` must be aligned. Such stores are unordered until they are finished.
PGCORE_INLINE void store_past_caches(std::byte* to, Words value) {
#if defined(PGCORE_AVX512)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)value);
#elif defined(PGCORE_AVX2)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), (__m128i)value);
#else
  store(to, value);
#endif
}

PGCORE_INLINE void finish_stores_past_caches() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// The first `bytes` bytes of a vector, a power of two; the rest are zero. It is put together in
// registers, since a wide load of narrow stores stalls, and touches no neighbouring cache line.
template <class V>
PGCORE_INLINE V load_first(const std::byte* from, std::size_t bytes) {
  using U64 = std::uint64_t;
  if (bytes == sizeof(V)) return load<V>(from);
  if constexpr (sizeof(V) > 32) {
    if (bytes == 32) {
      return (V)Vector<U64, sizeof(V)>{load<U64>(from), load<U64>(from + 8), load<U64>(from + 16),
                                       load<U64>(from + 24)};
    }
  }
  if constexpr (sizeof(V) > 16) {
    if (bytes == 16) return (V)Vector<U64, sizeof(V)>{load<U64>(from), load<U64>(from + 8)};
  }
  if constexpr (sizeof(V) > 8) {
    if (bytes == 8) return (V)Vector<U64, sizeof(V)>{load<U64>(from)};
  }
  const std::uint32_t word = bytes == 4   ? load<std::uint32_t>(from)
                             : bytes == 2 ? load<std::uint16_t>(from)
                                          : load<std::uint8_t>(from);
  return (V)Vector<std::uint32_t, sizeof(V)>{word};
}

template <class V>
PGCORE_INLINE void store_first(std::byte* to, V value, std::size_t bytes) {
  if (bytes == sizeof(V)) return store(to, value);
  if constexpr (sizeof(V) > 32) {
    if (bytes == 32) return (void)__builtin_memcpy(to, &value, 32);
  }
  if constexpr (sizeof(V) > 16) {
    if (bytes == 16) return (void)__builtin_memcpy(to, &value, 16);
  }
  if constexpr (sizeof(V) > 8) {
    if (bytes == 8) return store(to, ((Vector<std::uint64_t, sizeof(V)>)value)[0]);
  }
  const std::uint32_t word = ((Vector<std::uint32_t, sizeof(V)>)value)[0];
  if (bytes == 4) return store(to, word);
  if (bytes == 2) return store(to, static_cast<std::uint16_t>(word));
  store(to, static_cast<std::uint8_t>(word));
}

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "lanes are split and joined by shifts");

// Changes of lane width, which GCC would otherwise do in 16-byte pieces. What is narrowed fits.
#if defined(PGCORE_AVX512)

// The masked forms, with every lane on: GCC 12 warns about its own definitions of the plain ones.
constexpr __mmask16 kAll = 0xFFFF;
PGCORE_INLINE Words widen(Shorts x) { return (Words)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)x); }
PGCORE_INLINE Words widen(Bytes x) { return (Words)_mm512_maskz_cvtepu8_epi32(kAll, (__m128i)x); }
PGCORE_INLINE void narrow(Words x, Shorts& to) {
  to = (Shorts)_mm512_maskz_cvtepi32_epi16(kAll, (__m512i)x);
}
PGCORE_INLINE void narrow(Words x, Bytes& to) {
  to = (Bytes)_mm512_maskz_cvtepi32_epi8(kAll, (__m512i)x);
}
#define PGCORE_NATIVE_HALF
PGCORE_INLINE Floats from_half(Shorts x) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)x); }
PGCORE_INLINE Shorts to_half(Floats x) {
  return (Shorts)_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(PGCORE_AVX2)

PGCORE_INLINE Words widen(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
PGCORE_INLINE Words widen(Bytes x) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)x));
}
PGCORE_INLINE void narrow(Words x, Shorts& to) {
  to = (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                _mm256_extracti128_si256((__m256i)x, 1));
}
PGCORE_INLINE void narrow(Words x, Bytes& to) {
  Shorts shorts;
  narrow(x, shorts);
  to = (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16((__m128i)shorts, (__m128i)shorts));
}
#define PGCORE_NATIVE_HALF
PGCORE_INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
PGCORE_INLINE Shorts to_half(Floats x) {
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#else

PGCORE_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
PGCORE_INLINE Words widen(Bytes x) { return widen(__builtin_convertvector(x, Shorts)); }
PGCORE_INLINE void narrow(Words x, Shorts& to) { to = __builtin_convertvector(x, Shorts); }
PGCORE_INLINE void narrow(Words x, Bytes& to) {
  to = __builtin_convertvector(__builtin_convertvector(x, Shorts), Bytes);
}
#if defined(__aarch64__)
#define PGCORE_NATIVE_HALF
PGCORE_INLINE Floats from_half(Shorts x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
PGCORE_INLINE Shorts to_half(Floats x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }
#endif

#endif

}  // namespace
}  // namespace pgcore
