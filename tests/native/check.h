// The one assertion of the native tests: CHECK(condition), or with a printf message after it.
#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(condition, ...)                                                      \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::fprintf(stderr, "  " __VA_ARGS__);                                      \
      std::fputc('\n', stderr);                                                    \
      std::_Exit(1);                                                               \
    }                                                                              \
  } while (false)
