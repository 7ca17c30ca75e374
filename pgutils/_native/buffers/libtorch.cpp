#include "buffers/libtorch.h"

#include <dlfcn.h>

#include "buffers/fields.h"

namespace pgcore::libtorch {

namespace {

// A mangled name spells the parameters, so a function that changes is no longer found. The C
// function is part of torch's stable interface.
struct Functions {
  void (*to_dlpack)(Handle, dlpack::Tensor*);
  void (*to_dlpack_2_14)(Handle, dlpack::Tensor*, bool read_only);
  bool (*is_neg)(Handle);
  bool (*is_conj)(Handle);
  std::int32_t (*storage_offset)(Handle, std::int64_t*);
  std::int32_t (*scalar_type)(Handle, std::int32_t*);
} g_functions;
bool g_connected = false;

template <class Function>
bool find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

bool find_to_dlpack(void* library) {
  if (find(library, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor", g_functions.to_dlpack)) {
    return true;
  }
  g_functions.to_dlpack = [](Handle tensor, dlpack::Tensor* described) {
    g_functions.to_dlpack_2_14(tensor, described, false);
  };
  return find(library, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb",
              g_functions.to_dlpack_2_14);
}

bool is_only_an_offset(Handle handle, const View& view) {
  // No tensor starts 16 TiB into its storage, and most memory lies higher, which spares the call.
  if (std::uintptr_t(view.data) >> 44) return false;
  std::int64_t offset;
  return g_functions.storage_offset(handle, &offset) != 0 || lacks_memory(view, offset);
}

// torch exports its integers of under 8 bits as those of 8, which are its first two scalar types.
bool is_narrower(Handle handle, DType dtype) {
  if (dtype != DType::Int8 && dtype != DType::UInt8) return false;
  std::int32_t type;
  return g_functions.scalar_type(handle, &type) != 0 || type > 1;
}

[[gnu::noinline]] bool ask_libtorch(PyObject* tensor, View& view) noexcept {
  const Handle handle = handle_of(tensor);
  try {
    dlpack::Tensor described;
    g_functions.to_dlpack(handle, &described);
    dlpack::describe(described, view);
    if (is_only_an_offset(handle, view) || is_narrower(handle, view.dtype) ||
        g_functions.is_neg(handle) || (is_complex(view.dtype) && g_functions.is_conj(handle))) {
      return false;
    }
  } catch (const std::exception&) {
    return false;
  }
  g_fields.learn(*implementation_of(tensor), view);
  return true;
}

}  // namespace

bool connect(PyObject* sample, std::uintptr_t implementation) {
  disconnect();
  void* const loaded = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  if (!loaded) return false;
  g_connected = *handle_of(sample) == implementation && find_to_dlpack(loaded) &&
                find(loaded, "_ZN2at6native6is_negERKNS_6TensorE", g_functions.is_neg) &&
                find(loaded, "_ZN2at6native7is_conjERKNS_6TensorE", g_functions.is_conj) &&
                find(loaded, "aoti_torch_get_storage_offset", g_functions.storage_offset) &&
                find(loaded, "aoti_torch_get_dtype", g_functions.scalar_type);
  dlclose(loaded);  // torch keeps it loaded
  return g_connected;
}

void disconnect() {
  g_connected = false;
  g_fields.forget();
}

bool describe(PyObject* tensor, View& view) noexcept {
  if (!g_connected || !*handle_of(tensor)) return false;
  return g_fields.describe(*implementation_of(tensor), view) || ask_libtorch(tensor, view);
}

}  // namespace pgcore::libtorch
