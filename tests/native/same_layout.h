// For structs that pgutils declares by itself, so as to build without their library.
#pragma once

#include <cstddef>

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))
