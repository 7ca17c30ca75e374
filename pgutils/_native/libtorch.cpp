#include "libtorch.h"

#include <dlfcn.h>

namespace pgcore::libtorch {

namespace {

// An at::Tensor is one pointer, and is the first field of its Python object.
using Handle = const std::uintptr_t*;
Handle handle_of(PyObject* tensor) { return reinterpret_cast<Handle>(tensor + 1); }

// A mangled name spells the parameters, so a function that changes is no longer found.
struct Functions {
  void (*to_dlpack)(Handle, dlpack::Tensor*);
  bool (*is_neg)(Handle);
  bool (*is_conj)(Handle);
} g_functions;
PyTypeObject* g_tensor_type = nullptr;  // never released; null while the short way is off

template <class Function>
bool find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

bool connect(PyObject* sample, std::uintptr_t implementation) {
  disconnect();
  void* const loaded = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  if (!loaded) return false;
  Functions found;
  const bool usable =
      *handle_of(sample) == implementation &&
      find(loaded, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor", found.to_dlpack) &&
      find(loaded, "_ZN2at6native6is_negERKNS_6TensorE", found.is_neg) &&
      find(loaded, "_ZN2at6native7is_conjERKNS_6TensorE", found.is_conj);
  dlclose(loaded);  // torch keeps it loaded
  if (!usable) return false;
  g_functions = found;
  g_tensor_type = Py_TYPE(sample);
  Py_INCREF(g_tensor_type);
  return true;
}

void disconnect() { g_tensor_type = nullptr; }

bool describe(PyObject* tensor, View& view) noexcept {
  if (!g_tensor_type || !PyObject_TypeCheck(tensor, g_tensor_type)) return false;
  const Handle handle = handle_of(tensor);
  if (!*handle) return false;
  try {
    dlpack::Tensor described;
    g_functions.to_dlpack(handle, &described);
    dlpack::describe(described, view);
    return !g_functions.is_neg(handle) && !(is_complex(view.dtype) && g_functions.is_conj(handle));
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace pgcore::libtorch
