// Heap memory with one owner.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

namespace pgcore {

// For memory that is about to be written for the first time, which costs mostly page faults.
void prefer_huge_pages(void* memory, std::size_t bytes);

// Before allocating pieces of that size in all, which are likely to be freed together and then
// needed again: has malloc keep their pages, as it would those of one piece of that size.
void expect_allocations(std::size_t total_bytes);

class Buffer {
 public:
  Buffer() = default;
  // Uninitialised. Throws ErrorKind::Memory.
  explicit Buffer(std::size_t bytes);

  std::byte* data() const { return data_.get(); }
  // The new owner calls std::free.
  std::byte* release() { return data_.release(); }

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };
  std::unique_ptr<std::byte, Free> data_;
};

}  // namespace pgcore
