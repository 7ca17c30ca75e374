// Checks for the consumers. A failure is an exception, which reaches the test through Python.
#pragma once

#include <pgutils/pgutils.h>

#define EXPECT(...) PGCHECK_THROW(bool(__VA_ARGS__))

inline bool has(const std::exception& error, const std::string& part) {
  return std::string(error.what()).find(part) != std::string::npos;
}

// The error that `action` must throw.
template <class Class, class F>
Class thrown(F action, int line = __builtin_LINE()) {
  try {
    action();
  } catch (const Class& error) {
    return error;
  }
  throw std::logic_error("line " + std::to_string(line) + " did not throw");
}
