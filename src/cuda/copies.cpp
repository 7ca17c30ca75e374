#include "cuda/copies.h"

#include "base/error.h"
#include "cuda/driver.h"

namespace pgcore::cuda {

void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream) {
  PG_CUDA(cuMemcpyAsync, to, from, bytes, stream);
  PG_CUDA(cuStreamSynchronize, stream);
}

void download(std::byte* host, const View& from, void* stream) {
  const OnDevice on(from.device);
  copy_and_wait(host, from.data, from.bytes(), stream);
}

void upload(const View& to, const std::byte* host, void* stream) {
  const OnDevice on(to.device);
  copy_and_wait(to.data, host, to.bytes(), stream);
}

void refuse_capture(const std::string& what, const std::string& why) {
  fail(ErrorKind::Other, what, " cannot be captured in a CUDA graph: ", why);
}

}  // namespace pgcore::cuda
