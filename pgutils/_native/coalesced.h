// The inner loop of coalesced.pxi.
#pragma once

#include "buffers/fields.h"
#include "call/coalesced.h"

namespace pgcore::python {

// Adds the items of `list` from `index` on, and stops `index` at the first that is not a tensor of
// one of these two types that `Fields` can describe, or that is rejected.
inline void add_known_tensors(Coalesced& buffers, PyObject* list, Py_ssize_t& index, ReduceOp op,
                              PyObject* tensor_type, PyObject* parameter_type) {
  using libtorch::g_fields;
  const Py_ssize_t count = PyList_GET_SIZE(list);
  PyObject** const items = PySequence_Fast_ITEMS(list);
  const auto tensor_at = [&](Py_ssize_t at) -> const libtorch::Tensor* {
    if (at >= count) return nullptr;
    const auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(items[at]));
    if (type != tensor_type && type != parameter_type) return nullptr;
    return libtorch::implementation_of(items[at]);
  };
  if (!g_fields.found()) return;
  View view;
  view.kind = Kind::Tensor;
  view.writable = true;
  for (const libtorch::Tensor* tensor; (tensor = tensor_at(index)); ++index) {
    // A tensor's fields lie up to three pointers away, and a hundred tensors outgrow the L1 cache.
    if (const auto* later = tensor_at(index + 4)) g_fields.prefetch(*later);
    if (const auto* next = tensor_at(index + 2)) __builtin_prefetch(next->storage);
    if (!g_fields.describe(*tensor, view)) return;
    buffers.add(view, op);
  }
}

}  // namespace pgcore::python
