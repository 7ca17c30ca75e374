// Describing memory: wrap_tensor, and the parameter types that call it.
#pragma once

#include <pgutils/error.h>

#include <complex>
#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>

namespace pgutils {

class Buffer;

namespace detail {

template <class T>
inline constexpr bool kNever = false;

// Specialised by <pgutils/torch.h> for the types of libtorch.
template <class T>
struct Adapter {};

template <class T, class = void>
struct Element {};

template <DType kDType>
struct Is {
  static constexpr DType dtype = kDType;
};

template <class T>
constexpr DType integer_dtype() {
  static_assert(sizeof(T) <= 8, "pgutils: no dtype holds an integer of over 64 bits");
  // Whether char is signed depends on the processor; its dtype must not.
  const bool is_signed = std::is_signed_v<T> || std::is_same_v<T, char>;
  const int step = sizeof(T) == 1 ? 0 : sizeof(T) == 2 ? 1 : sizeof(T) == 4 ? 2 : 3;
  return DType(int(is_signed ? DType::Int8 : DType::UInt8) + step);
}

template <class T>
struct Element<T, std::enable_if_t<std::is_integral_v<T>>>
    : Is<std::is_same_v<T, bool> ? DType::Bool : integer_dtype<T>()> {};
template <>
struct Element<void> : Is<DType::Int8> {};
template <>
struct Element<std::byte> : Is<DType::UInt8> {};
template <>
struct Element<float> : Is<DType::Float32> {};
template <>
struct Element<double> : Is<DType::Float64> {};
template <>
struct Element<std::complex<float>> : Is<DType::Complex64> {};
template <>
struct Element<std::complex<double>> : Is<DType::Complex128> {};

template <class T, class = void>
inline constexpr bool kIsElement = false;
template <class T>
inline constexpr bool kIsElement<T, std::void_t<decltype(Element<T>::dtype)>> = true;

template <class T, class = void>
inline constexpr bool kIsRange = false;
template <class T>
inline constexpr bool kIsRange<
    T, std::void_t<decltype(std::data(std::declval<T&>()) + std::size(std::declval<T&>()))>> = true;

template <class T, class = void>
inline constexpr bool kIsAdapted = false;
template <class T>
inline constexpr bool kIsAdapted<T, std::void_t<decltype(&Adapter<T>::wrap)>> = true;

template <class T>
inline constexpr bool kIsReference = false;
template <class T>
inline constexpr bool kIsReference<std::reference_wrapper<T>> = true;

// What a buffer says of its memory.
struct Memory {
  void* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::Int8;
  bool writable = false, tensor = false, on_device = false, shaped = false;
  int device = 0;
  void* stream = nullptr;
  const char* problem = nullptr;
  std::vector<std::int64_t> shape, strides;  // without `shaped`, a vector of `count`
  std::shared_ptr<const void> owner;         // of a temporary or a tensor

  abi::Buffer describe() const {
    return {sizeof(abi::Buffer),
            dtype,
            writable,
            tensor,
            on_device,
            device,
            shaped ? std::int32_t(shape.size()) : 1,
            data,
            shaped ? shape.data() : &count,
            strides.empty() ? nullptr : strides.data(),
            stream,
            problem};
  }

  void place(int ordinal, void* in_stream) {
    on_device = true;
    device = ordinal;
    stream = in_stream;
  }

  void reshape(std::vector<std::int64_t> lengths) {
    std::int64_t total = 1;
    bool fits = true;
    for (std::int64_t length : lengths) {
      fits = fits && length >= 0 && !__builtin_mul_overflow(total, length, &total);
    }
    if (!problem && (!fits || total != count)) {
      problem = "the shape does not hold the buffer's elements: its product must be their number";
    }
    if (!problem && !strides.empty()) problem = "a strided tensor cannot be given another shape";
    shaped = true;
    shape = std::move(lengths);
  }
};

}  // namespace detail

// The dtype of an element type.
template <class T>
constexpr DType dtype_of() {
  static_assert(detail::kIsElement<std::remove_cv_t<T>>,
                "pgutils: no dtype matches this element type: pass a void* and a size in bytes");
  return detail::Element<std::remove_cv_t<T>>::dtype;
}

// Memory that calls may read. It owns nothing, unless it was made from a temporary or a tensor.
class ConstBuffer {
 public:
  ConstBuffer() = default;
  ConstBuffer(const void* data, std::size_t count, DType dtype) {
    memory.data = const_cast<void*>(data);
    memory.count = std::int64_t(count);
    memory.dtype = dtype;
  }

  const void* data() const { return memory.data; }
  std::size_t size() const { return std::size_t(memory.count); }
  DType dtype() const { return memory.dtype; }

  // The same address, as memory of that CUDA device. Calls are ordered on `stream`, a cudaStream_t.
  [[nodiscard]] ConstBuffer on_device(int device, void* stream) const {
    ConstBuffer copy = *this;
    copy.memory.place(device, stream);
    return copy;
  }
  // The same elements, in row-major order, with that shape.
  [[nodiscard]] ConstBuffer shaped(std::vector<std::int64_t> shape) const {
    ConstBuffer copy = *this;
    copy.memory.reshape(std::move(shape));
    return copy;
  }

  detail::Memory memory;
};

// Memory that calls may write.
class Buffer : public ConstBuffer {
 public:
  Buffer() = default;
  Buffer(void* data, std::size_t count, DType dtype) : ConstBuffer(data, count, dtype) {
    memory.writable = true;
  }

  void* data() const { return memory.data; }

  [[nodiscard]] Buffer on_device(int device, void* stream) const {
    Buffer copy = *this;
    copy.memory.place(device, stream);
    return copy;
  }
  [[nodiscard]] Buffer shaped(std::vector<std::int64_t> shape) const {
    Buffer copy = *this;
    copy.memory.reshape(std::move(shape));
    return copy;
  }
};

// `size` elements of `dtype`, which serves the types that C++ lacks, such as bfloat16.
inline Buffer wrap_tensor(void* data, std::size_t size, DType dtype) { return {data, size, dtype}; }
inline ConstBuffer wrap_tensor(const void* data, std::size_t size, DType dtype) {
  return {data, size, dtype};
}

// `size` elements; for a void*, `size` bytes as int8.
template <class T>
auto wrap_tensor(T* data, std::size_t size) {
  return wrap_tensor(data, size, dtype_of<T>());
}

// A scalar, or a vector, array or string: by reference, by pointer, or through std::ref or
// std::cref. What is const gives a ConstBuffer. So does a temporary, which is moved into it.
template <class T>
auto wrap_tensor(T&& value) {
  using Plain = std::remove_cv_t<std::remove_reference_t<T>>;
  if constexpr (std::is_base_of_v<ConstBuffer, Plain>) {
    return Plain(std::forward<T>(value));
  } else if constexpr (detail::kIsAdapted<Plain>) {
    return detail::Adapter<Plain>::wrap(value);
  } else if constexpr (detail::kIsReference<Plain>) {
    return wrap_tensor(value.get());
  } else if constexpr (std::is_pointer_v<Plain>) {
    static_assert(!std::is_void_v<std::remove_pointer_t<Plain>>, "pgutils: a void* needs a size");
    if (Plain pointer = value) return wrap_tensor(*pointer);
    decltype(wrap_tensor(*value)) nothing;
    nothing.memory.problem = "the buffer is a null pointer";
    return nothing;
  } else if constexpr (!std::is_lvalue_reference_v<T>) {
    auto kept = std::make_shared<const Plain>(std::forward<T>(value));
    ConstBuffer buffer = wrap_tensor(*kept);
    buffer.memory.owner = std::move(kept);
    return buffer;
  } else if constexpr (detail::kIsElement<Plain>) {
    return wrap_tensor(std::addressof(value), 1);
  } else if constexpr (detail::kIsRange<Plain>) {
    return wrap_tensor(std::data(value), std::size(value));
  } else {
    static_assert(detail::kNever<T>,
                  "pgutils: wrap_tensor takes numbers in contiguous memory (std::vector<bool> has "
                  "none: use std::vector<char>); include <pgutils/torch.h> for an at::Tensor");
    return Buffer();
  }
}

// A parameter that takes whatever wrap_tensor does, or `{}` for none.
struct Input {
  Input() = default;
  template <class T, class = std::enable_if_t<!std::is_same_v<std::decay_t<T>, Input>>>
  Input(T&& value) : buffer(wrap_tensor(std::forward<T>(value))), given(true) {}

  ConstBuffer buffer;
  bool given = false;
};

// The same, for memory that is written.
struct Output {
  Output() = default;
  template <class T, class = std::enable_if_t<!std::is_same_v<std::decay_t<T>, Output>>>
  Output(T&& value) : buffer(wrap_tensor(std::forward<T>(value))), given(true) {
    static_assert(std::is_same_v<decltype(wrap_tensor(std::forward<T>(value))), Buffer>,
                  "pgutils: an output must not be const or a temporary");
  }

  ConstBuffer buffer;
  bool given = false;
};

namespace detail {

// A list of Input or Output as the table takes it, with null for one that is not given.
template <class Parameter>
class Buffers {
 public:
  explicit Buffers(std::vector<Parameter> parameters) : parameters_(std::move(parameters)) {
    plain_.reserve(parameters_.size());
    for (const Parameter& each : parameters_) {
      plain_.push_back(each.buffer.memory.describe());
      pointers_.push_back(each.given ? &plain_.back() : nullptr);
    }
  }
  Buffers(const Buffers&) = delete;

  const abi::Buffer* const* data() const { return pointers_.data(); }
  std::size_t size() const { return pointers_.size(); }

 private:
  std::vector<Parameter> parameters_;
  std::vector<abi::Buffer> plain_;
  std::vector<const abi::Buffer*> pointers_;
};

}  // namespace detail

// A parameter that takes one length for each rank: a vector of any integer type, a std::cref of
// one, or a list in braces. `{}` gives none.
struct Sizes {
  Sizes() = default;
  Sizes(std::initializer_list<std::int64_t> lengths) : of(lengths), given(true) {}
  template <class Int, class Allocator>
  Sizes(const std::vector<Int, Allocator>& lengths)
      : of(lengths.begin(), lengths.end()), given(true) {
    static_assert(std::is_integral_v<Int>, "pgutils: sizes are integers");
  }
  template <class Vector>
  Sizes(std::reference_wrapper<Vector> lengths) : Sizes(lengths.get()) {}

  std::vector<std::int64_t> of;
  bool given = false;
};

}  // namespace pgutils
