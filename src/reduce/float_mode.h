// Shields arithmetic from the thread's floating-point mode.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace pgcore {

// While one lives, the thread rounds to nearest, keeps subnormals and traps nothing. Reading the
// mode is cheap and writing it is not, so it is written only if it differs. Compilers move
// arithmetic across a change of mode: do the work behind a call that cannot be inlined.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#if defined(__x86_64__) || defined(__aarch64__)
  DefaultFloatMode() : saved_(read()) {
    if (unusual()) write(kDefault);
  }
  ~DefaultFloatMode() {
    if (unusual()) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kDefault = 0x1F80;    // MXCSR with every exception masked
  static constexpr std::uint64_t kStatusFlags = 0x3F;  // past exceptions, which steer nothing
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr std::uint64_t kDefault = 0;  // FPCR
  static constexpr std::uint64_t kStatusFlags = 0;
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  bool unusual() const { return __builtin_expect((saved_ & ~kStatusFlags) != kDefault, 0); }

  std::uint64_t saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace pgcore
