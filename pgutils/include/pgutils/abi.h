// The binary interface between the extension and its consumers: a table of functions, and the plain
// structs that they take. Callers use <pgutils/pgutils.h>, which wraps it.
//
// So that a consumer built today loads with every later release:
// - The table, the structs and the enums only grow, at their ends, and each addition raises kMinor.
// - A struct starts with its size as its writer knows it, and is never part of another. The
//   extension reads the fields beyond that size as zero, so zero is every new field's default.
// - No exception, no library type and no ownership of heap memory crosses.
#pragma once

#include <Python.h>
#include <pgutils/types.h>

#include <cstdint>

namespace pgutils::abi {

inline constexpr char kCapsule[] = "pgutils._native.core._C_API";
inline constexpr std::uint32_t kMajor = 1;
inline constexpr std::uint32_t kMinor = 2;

struct Group;
struct Work;

enum class Standing : std::uint8_t { World, Local };

struct Error {
  std::uint32_t size;
  ErrorKind kind;
  const char* text;
  const std::int32_t* ranks;
  std::uint64_t rank_count;
};

// `shape` and `strides` are read before the function that takes the buffer returns.
struct Buffer {
  std::uint32_t size;
  DType dtype;
  bool writable;
  bool tensor;  // a Python rank that receives it with no `out` gets a tensor, not an array
  bool on_device;
  std::int32_t device;
  std::int32_t ndim;
  void* data;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements; null for row-major
  void* stream;
  const char* problem;  // if set, the call is refused with a Type error of this text
};

struct Call {
  std::uint32_t size;
  Collective what;
  ReduceOp op;
  Algorithm algorithm;
  bool flat;  // both buffers count as vectors, whatever their shapes
  std::int64_t root;
  std::int64_t dim;
  double timeout;             // seconds; the group's unless positive
  const Buffer* in;           // null for none
  const Buffer* out;          // null to have the result allocated; `in` for a call in place
  const std::int64_t* sizes;  // null if not given
  std::uint64_t size_count;
  const std::int64_t* send_sizes;
  std::uint64_t send_size_count;
};

struct Experts {
  std::uint32_t size;
  std::int64_t num_experts;
  std::int64_t max_tokens, capacity;  // 0 if not given
  std::int64_t align;
};

// These two belong to the extension, and last as long as the handle that they describe.
struct GroupInfo {
  std::uint32_t size;
  std::int32_t rank, rank_count, local_rank, local_count;
  const std::int32_t* job_ranks;
  const char* backend;
  const void* identity;  // the same for all handles of one group
};

struct Result {
  std::uint32_t size;
  DType dtype;
  const void* data;  // in host memory; null unless the extension allocated the result
  std::uint64_t count;
  const std::int64_t* sizes;
  std::uint64_t size_count;
  std::int64_t source, tag;  // of a receive
  std::int64_t rows;         // of a route, whose `data` are its offsets, and `sizes` its counts
};

// A function that can fail returns null or an error, which the caller passes to `free_error`. Any
// thread may call any function, with or without the GIL, unless its comment says otherwise.
struct Api {
  std::uint32_t size, major, minor;

  void (*free_error)(const Error*);
  // With the GIL. Sets the Python exception; one that is set already becomes its cause.
  void (*raise_error)(const Error*);
  // With the GIL. Clears the Python exception, and returns its counterpart.
  const Error* (*fetch_error)();

  // Set-up runs Python, and takes the GIL if the caller lacks it. Handles go to `release_group`.
  const Error* (*from_python)(PyObject* group, Group** handle);
  // `name` is that of a process group in c10d's registry.
  const Error* (*from_c10d)(const char* name, Group** handle);
  const Error* (*to_python)(Group*, PyObject** new_reference);
  const Error* (*init_pg)(Group* world, Group* local_or_null);
  // A null `color` gives a null handle.
  const Error* (*split)(Group*, const std::int64_t* color, std::int64_t key, Group** handle);
  const Error* (*close)(Group*);

  // Null while no job is joined.
  Group* (*standing)(Standing);
  void (*release_group)(Group*);
  const GroupInfo* (*info)(Group*);
  bool (*is_closed)(Group*);
  double (*timeout)(Group*);
  const Error* (*set_timeout)(Group*, double seconds);
  const Error* (*synchronize)(Group*);
  const Error* (*abort)(Group*, const char* reason);

  // These start a work, which uses its buffers until it is complete. Works go to `release_work`.
  const Error* (*collective)(Group*, const Call*, Work**);
  const Error* (*send)(Group*, const Buffer*, std::int64_t dst, std::int64_t tag, Work**);
  const Error* (*recv)(Group*, const Buffer* or_null, std::int64_t src, std::int64_t tag, Work**);

  bool (*is_completed)(Work*);
  // With a negative `timeout` the call's own deadline applies.
  const Error* (*wait)(Work*, double timeout);
  // Withdraws a receive that has matched nothing. True if it did.
  bool (*cancel)(Work*);
  // After a wait that succeeded.
  const Result* (*result)(Work*);
  // Returns once the work no longer uses its buffers.
  void (*release_work)(Work*);

  // Version 1.1.
  // Of the call, only `op` and `timeout` count.
  const Error* (*allreduce_coalesced)(Group*, const Call*, const Buffer* const* buffers,
                                      std::uint64_t count, Work**);
  // As `send` and `recv`. `timeout` is as in a Call.
  const Error* (*send_within)(Group*, const Buffer*, std::int64_t dst, std::int64_t tag,
                              double timeout, Work**);
  const Error* (*recv_within)(Group*, const Buffer* or_null, std::int64_t src, std::int64_t tag,
                              double timeout, Work**);
  // Unless this fails, `run(argument)` is called once, when the work has ended: here if it has, and
  // otherwise on a thread of the extension's. The work must not be released before that call.
  const Error* (*add_callback)(Work*, void (*run)(void*), void* argument);

  // Version 1.2. Of a Call, only `timeout` counts, and for a route `in`, the ids.
  const Error* (*local_experts)(Group*, const Experts*, std::int64_t* begin, std::int64_t* end);
  // Its work is complete at once. The calls along it need it only until they have started.
  const Error* (*route)(Group*, const Call*, const Experts*, Work**);
  // A single output may be null, to have the result allocated.
  const Error* (*dispatch)(Group*, const Call*, Work* route, const Buffer* const* inputs,
                           std::uint64_t input_count, const Buffer* const* outputs,
                           std::uint64_t output_count, Work**);
  // The inputs are the rows, and then the weights or null.
  decltype(dispatch) combine;
};

}  // namespace pgutils::abi
