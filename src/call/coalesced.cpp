#include "call/coalesced.h"

#include "base/error.h"
#include "base/util.h"
#include "call/rules.h"

namespace pgcore {

namespace {

// What a rank can tell its peers of a call has room for about this.
constexpr std::size_t kLongestText = 380;

bool in_host_pack(const Coalesced::Part& part) {
  return part.way == Coalesced::Way::Packed && !part.on_device;
}

template <std::size_t kSize>
void copy_ends(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::memcpy(to, from, kSize);
  std::memcpy(to + bytes - kSize, from + bytes - kSize, kSize);
}

// For a few numbers, calling memcpy costs more than the copy.
inline void copy_small(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes < 4 || bytes > 32) return copy_bytes(to, from, bytes);
  if (bytes <= 8) return copy_ends<4>(to, from, bytes);
  bytes <= 16 ? copy_ends<8>(to, from, bytes) : copy_ends<16>(to, from, bytes);
}

}  // namespace

void Coalesced::begin(std::size_t count, std::size_t alone_on_host, std::size_t alone_on_device) {
  parts_.reserve(count);  // and so they never move
  alone_on_host_ = alone_on_host;
  alone_on_device_ = alone_on_device;
}

void Coalesced::reject(const View& buffer) {
  fail(ErrorKind::Type, "it is ", buffer.present() ? "a number or a list" : "None",
       ", which cannot be reduced in place: pass a tensor or an array");
}

void Coalesced::add_dtype(DType dtype, ReduceOp op) {
  static_assert(kDTypeCount <= 64, "widen dtypes_");
  check_op(dtype, op);
  dtypes_ |= std::uint64_t{1} << int(dtype);
  packs_[int(dtype)].bytes = 0;
}

// The last part may be strided, or read-only.
void Coalesced::add_unusual(const View& buffer) {
  check_writable(buffer);
  if (buffer.contiguous()) return;
  parts_.back().strided = strided_.size();
  strided_.push_back(buffer);
}

void Coalesced::choose_in_place() {
  std::vector<Part*> by_address = alone_;
  const auto start = [](const Part* part) { return reinterpret_cast<std::uintptr_t>(part->data); };
  std::sort(by_address.begin(), by_address.end(),
            [&](Part* a, Part* b) { return start(a) < start(b); });
  std::uintptr_t taken_to = 0;
  for (Part* part : by_address) {
    if (part->strided >= 0 || (part->bytes && start(part) < taken_to)) continue;
    part->way = Way::InPlace;
    if (part->bytes) taken_to = start(part) + part->bytes;
  }
}

void Coalesced::end(View& all) {
  choose_in_place();
  if (on_device_) digest_ = mix(digest_, alone_on_device_);
  std::size_t bytes = 0;
  for (const Part* part : alone_) bytes += part->on_device ? 0 : part->bytes;
  for_each_dtype([&](DType dtype) {
    Pack& pack = packs_[int(dtype)];
    pack.start = std::exchange(packed_bytes_, packed_bytes_ + round_up(pack.bytes, kLine));
    bytes += pack.bytes;
  });
  const DType dtype = __builtin_popcountll(dtypes_) == 1 ? parts_[0].dtype : DType::UInt8;
  all.alias(flat_view(nullptr, bytes / itemsize(dtype), dtype));
}

void Coalesced::read(const Part& part, std::byte* to) const {
  part.strided < 0 ? copy_small(to, part.data, part.bytes) : pack(strided_[part.strided], to);
}

void Coalesced::write(const std::byte* from, const Part& part) const {
  part.strided < 0 ? copy_small(part.data, from, part.bytes) : unpack(from, strided_[part.strided]);
}

void Coalesced::read_packed(std::byte* to) const {
  for (const Part& part : parts_) {
    if (in_host_pack(part)) read(part, to + packs_[int(part.dtype)].start + part.place);
  }
}

void Coalesced::write_packed(const std::byte* from) const {
  for (const Part& part : parts_) {
    if (in_host_pack(part)) write(from + packs_[int(part.dtype)].start + part.place, part);
  }
}

std::string Coalesced::describe() const {
  std::vector<std::pair<std::string, std::size_t>> runs;
  const std::int64_t* lengths = lengths_.data();
  for (const Part& part : parts_) {
    View shape;
    shape.dtype = part.dtype;
    shape.ndim = part.ndim;
    shape.shape[0] = part.bytes / itemsize(part.dtype);
    for (int d = part.ndim; part.ndim > 1 && d--;) shape.shape[d] = *lengths++;
    const std::string text = pgcore::describe(shape) + (part.on_device ? " on cuda" : "");
    if (runs.empty() || runs.back().first != text) runs.emplace_back(text, 0);
    ++runs.back().second;
  }
  const char* const unpacked = on_device_ && !alone_on_device_ ? " from C++" : "";
  std::string text;
  std::size_t shown = 0;
  for (const auto& [each, count] : runs) {
    if (text.size() > kLongestText) {
      // So that ranks which differ only here are seen to.
      return cat("[", text, ", and ", parts_.size() - shown, " more; hash ", digest_ % 100000, "]",
                 unpacked);
    }
    text += cat(shown ? ", " : "", count > 1 ? cat(count, " x ") : "", each);
    shown += count;
  }
  return "[" + text + "]" + unpacked;
}

}  // namespace pgcore
