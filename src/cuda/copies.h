// Copies between device and host memory, for the calls that are staged through the host.
#pragma once

#include <string>

#include "call/view.h"

namespace pgcore::cuda {

inline constexpr const char* kStaged = "it is staged through the host";
inline constexpr const char* kNotWarm = "run the same call once outside the graph first";

// In the order of `stream`. They return once the host memory may be used again. The first needs the
// device to be current.
void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream);
void download(std::byte* host, const View& from, void* stream);
void upload(const View& to, const std::byte* host, void* stream);

[[noreturn]] void refuse_capture(const std::string& what, const std::string& why);

}  // namespace pgcore::cuda
