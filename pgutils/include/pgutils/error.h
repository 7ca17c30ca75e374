// The exceptions, one for each Python class, and the macros that check a work.
#pragma once

#include <pgutils/abi.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace pgutils {

// The base of all that pgutils throws.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& text, std::vector<int> ranks = {},
                 ErrorKind kind = ErrorKind::Other)
      : std::runtime_error(text), ranks_(std::move(ranks)), kind_(kind) {}

  ErrorKind kind() const { return kind_; }
  // The ranks at fault, if any are known.
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  std::vector<int> ranks_;
  ErrorKind kind_;
};

template <ErrorKind kKind>
class ErrorOf : public Error {
 public:
  explicit ErrorOf(const std::string& text, std::vector<int> ranks = {})
      : Error(text, std::move(ranks), kKind) {}
};

using MismatchError = ErrorOf<ErrorKind::Mismatch>;
using PeerError = ErrorOf<ErrorKind::Peer>;
using TimeoutError = ErrorOf<ErrorKind::Timeout>;
using BackendError = ErrorOf<ErrorKind::Backend>;
using ConfigError = ErrorOf<ErrorKind::Config>;
using ValueError = ErrorOf<ErrorKind::Value>;
using TypeError = ErrorOf<ErrorKind::Type>;
using MemoryError = ErrorOf<ErrorKind::Memory>;
using KeyboardInterrupt = ErrorOf<ErrorKind::Interrupt>;

namespace detail {

// Throws the class of that kind. With kNested, the exception in flight becomes its cause.
template <bool kNested, int kCandidate = int(ErrorKind::Interrupt)>
[[noreturn]] void throw_kind(ErrorKind kind, const std::string& text, std::vector<int> ranks) {
  if constexpr (kCandidate > 0) {
    if (int(kind) != kCandidate) throw_kind<kNested, kCandidate - 1>(kind, text, std::move(ranks));
  }
  using Class = std::conditional_t<kCandidate == 0, Error, ErrorOf<ErrorKind(kCandidate)>>;
  if constexpr (kNested) {
    std::throw_with_nested(Class(text, std::move(ranks)));
  } else {
    throw Class(text, std::move(ranks));
  }
}

[[noreturn, gnu::cold]] inline void throw_error(const abi::Api* api, const abi::Error* error) {
  struct Free {
    ~Free() { api->free_error(error); }
    const abi::Api* api;
    const abi::Error* error;
  } const afterwards{api, error};
  throw_kind<false>(error->kind, error->text, {error->ranks, error->ranks + error->rank_count});
}

inline void check(const abi::Api* api, const abi::Error* error) {
  if (error) throw_error(api, error);
}

// What is wrong with the outcome of an operation, or null.
template <class Outcome>
const char* fault_of(const Outcome& outcome) {
  if constexpr (std::is_arithmetic_v<Outcome>) {
    static_assert(std::is_same_v<Outcome, bool>,
                  "pgutils: PGCHECK_THROW takes a work or a bool: compare a status code first");
    return outcome ? nullptr : "it gave false";
  } else {
    if (!outcome) return "it gave an empty work";
    return outcome->wait() ? nullptr : "the work was aborted";
  }
}

inline std::string failure_text(const char* file, int line, const char* expression,
                                const std::string& info, const char* fault) {
  return std::string(file) + ":" + std::to_string(line) + ": " + expression + " failed" +
         (info.empty() ? "" : " (" + info + ")") + ": " + fault;
}

[[noreturn]] inline void throw_with_cause(const std::string& text, const std::exception& cause) {
  if (const auto* ours = dynamic_cast<const Error*>(&cause)) {
    throw_kind<true>(ours->kind(), text, ours->ranks());
  }
  throw_kind<true>(ErrorKind::Backend, text, {});
}

}  // namespace detail
}  // namespace pgutils

#define PGUTILS_CHECK_(expression, info, ...)                                                    \
  do {                                                                                           \
    const char* pgutils_fault = nullptr;                                                         \
    try {                                                                                        \
      pgutils_fault = ::pgutils::detail::fault_of(__VA_ARGS__);                                  \
    } catch (const ::std::exception& pgutils_cause) {                                            \
      ::pgutils::detail::throw_with_cause(                                                       \
          ::pgutils::detail::failure_text(__FILE__, __LINE__, expression, info,                  \
                                          pgutils_cause.what()),                                 \
          pgutils_cause);                                                                        \
    }                                                                                            \
    if (pgutils_fault) {                                                                         \
      throw ::pgutils::Error(                                                                    \
          ::pgutils::detail::failure_text(__FILE__, __LINE__, expression, info, pgutils_fault)); \
    }                                                                                            \
  } while (false)

// Waits for a work, or tests a bool. An empty work, false and an exception become a pgutils::Error
// with file, line and expression. It has the class and ranks of its cause, which is nested.
#define PGCHECK_THROW(...) PGUTILS_CHECK_(#__VA_ARGS__, "", __VA_ARGS__)

// The same, with a string that is evaluated only on failure.
#define PGCHECK_THROW_WITH_INFO(op, info) PGUTILS_CHECK_(#op, info, op)
