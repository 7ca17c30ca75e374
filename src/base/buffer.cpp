#include "base/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "base/error.h"

namespace pgcore {

namespace {
constexpr std::size_t kHugePage = 2 << 20;
constexpr std::size_t kAlignFrom = 4096;  // below it, malloc's cache is worth more than alignment
}  // namespace

Buffer::Buffer(std::size_t bytes) {
  void* memory = nullptr;
  if (bytes < kAlignFrom) {
    memory = std::malloc(bytes ? bytes : 1);
  } else if (posix_memalign(&memory, 64, bytes) != 0) {
    memory = nullptr;
  }
  if (!memory) fail(ErrorKind::Memory, "cannot allocate ", bytes, " bytes");
  data_.reset(static_cast<std::byte*>(memory));
  prefer_huge_pages(memory, bytes);
}

// glibc returns free memory to the kernel beyond twice the largest mapped block that was ever
// freed, counting blocks under 32 MiB. So this frees one, untouched. A limit that the program set
// stays.
void expect_allocations(std::size_t total_bytes) {
  constexpr std::size_t kLargestCounted = 31 << 20;
  static std::atomic<std::size_t> largest{0};
  const std::size_t bytes = std::min(total_bytes, kLargestCounted);
  if (bytes <= largest) return;
  largest = bytes;
  void* volatile const block = std::malloc(bytes);
  std::free(block);
}

void prefer_huge_pages(void* memory, std::size_t bytes) {
  if (bytes < 2 * kHugePage) return;
  const std::size_t skip = -reinterpret_cast<std::uintptr_t>(memory) % kHugePage;
  madvise(static_cast<char*>(memory) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace pgcore
