// The buffers of one allreduce_coalesced.
#pragma once

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "call/signature.h"
#include "call/view.h"

namespace pgcore {

class Coalesced {
 public:
  // All are read before any is written, so an element that several hold is reduced once.
  enum class Way : std::uint8_t {
    Packed,   // with the other small ones of its dtype
    InPlace,  // alone, where it lies
    Copied,   // alone, in a copy: it is strided, or shares memory with one that is in place
  };

  // A View is too large to keep for each of many small buffers.
  struct Part {
    Part(const View& view, std::size_t length)
        : data(view.data),
          bytes(length),
          dtype(view.dtype),
          ndim(view.ndim),
          on_device(view.on_device()) {}

    std::byte* data;
    std::size_t bytes;
    std::size_t place = 0;  // in its pack, on the host
    int strided = -1;       // its index among those
    DType dtype;
    std::uint8_t ndim;
    bool on_device;
    Way way = Way::Packed;
  };

  // Buffers of `alone` bytes or more will not be packed. Ranks that agree on the digest agree on
  // which are.
  void begin(std::size_t count, std::size_t alone_on_host, std::size_t alone_on_device);
  // Throws if the buffer cannot be reduced in place.
  void add(const View& buffer, ReduceOp op);
  // Describes all on the host as one vector with no memory, of bytes if their dtypes differ.
  void end(View& all);

  const std::vector<Part>& parts() const { return parts_; }
  // Those that are not packed.
  const std::vector<Part*>& alone() const { return alone_; }
  bool any_on_device() const { return on_device_ != 0; }
  bool any_on_host() const { return on_device_ != parts_.size(); }

  // The host's packs lie in one piece of memory of this size.
  std::size_t packed_bytes() const { return packed_bytes_; }
  void read_packed(std::byte* to) const;
  void write_packed(const std::byte* from) const;
  // Calls visit(dtype, start, bytes) for each that has any.
  template <class F>
  void for_each_pack(F visit) const {
    for_each_dtype([&](DType dtype) {
      if (const Pack& pack = packs_[int(dtype)]; pack.bytes) visit(dtype, pack.start, pack.bytes);
    });
  }

  // Between a part on the host and flat memory.
  void read(const Part& part, std::byte* to) const;
  void write(const std::byte* from, const Part& part) const;

  // Of each one's dtype, device type and shape.
  std::uint64_t digest() const { return digest_; }
  // "[float32[8], 20 x int64[2, 2]]".
  std::string describe() const;

 private:
  struct Pack {
    std::size_t start, bytes;
  };

  template <class F>
  void for_each_dtype(F visit) const {
    for (std::uint64_t left = dtypes_; left; left &= left - 1) visit(DType(__builtin_ctzll(left)));
  }
  [[noreturn]] static void reject(const View& buffer);
  void add_dtype(DType dtype, ReduceOp op);
  void add_unusual(const View& buffer);
  void choose_in_place();

  std::vector<Part> parts_;
  std::vector<Part*> alone_;
  std::vector<std::int64_t> lengths_;  // the shapes of more than one dim, each from its last
  std::vector<View> strided_;
  std::uint64_t dtypes_ = 0;             // a bit for each that occurs
  std::array<Pack, kDTypeCount> packs_;  // set only for those
  std::size_t alone_on_host_ = 0, alone_on_device_ = 0, on_device_ = 0, packed_bytes_ = 0;
  std::uint64_t digest_ = 0;
};

[[gnu::always_inline]] inline void Coalesced::add(const View& buffer, ReduceOp op) {
  if (!buffer.present() || buffer.kind == Kind::Value) reject(buffer);
  if (!(dtypes_ >> int(buffer.dtype) & 1)) add_dtype(buffer.dtype, op);

  // A scalar meets a vector of one, as in any call. No memory holds 2^48 elements.
  const std::uint64_t length = buffer.ndim ? buffer.shape[0] : 1;
  digest_ = mix(digest_, length << 16 | std::max(buffer.ndim, 1) << 8 | buffer.on_device() << 7 |
                             int(buffer.dtype));
  std::size_t bytes = itemsize(buffer.dtype);
  bool usual = buffer.writable;
  for (int d = buffer.ndim; d--;) {
    if (d > 0) digest_ = mix(digest_, lengths_.emplace_back(buffer.shape[d]));
    usual &= buffer.strides[d] == std::int64_t(bytes);
    bytes *= buffer.shape[d];
  }
  if (buffer.ndim > 1) lengths_.push_back(length);

  Part& part = parts_.emplace_back(buffer, bytes);
  if (!usual) add_unusual(buffer);
  on_device_ += buffer.on_device();
  if (bytes >= (buffer.on_device() ? alone_on_device_ : alone_on_host_)) {
    part.way = Way::Copied;
    alone_.push_back(&part);
  } else if (!buffer.on_device()) {
    std::size_t& packed = packs_[int(buffer.dtype)].bytes;
    part.place = std::exchange(packed, packed + bytes);
  }
}

}  // namespace pgcore
