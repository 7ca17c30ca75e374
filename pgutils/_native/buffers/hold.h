// Keeping a tensor's memory alive under a call. A reference to the tensor does not: `x.data = y`
// gives it another storage, and `resize_` gives its storage other memory.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>

namespace pgcore::libtorch {

// Names torch.Tensor, and looks for the fields that a Hold uses in `sample`, a new CPU tensor whose
// TensorImpl, StorageImpl and memory are at these addresses, or 0. If they are not where expected
// then, as for any memory that torch's CPU allocator did not give, a Hold keeps the storage only.
// If they are, it has `Fields` look for the rest.
void prepare_holds(PyObject* tensor_type, PyObject* sample, std::uintptr_t implementation,
                   std::uintptr_t storage, std::uintptr_t data);

// Its methods and its destructor need the GIL.
class Hold {
 public:
  Hold() = default;
  Hold(const Hold&) = delete;
  ~Hold() { release(); }

  // Does nothing unless `owner` is a tensor. At most once before each release().
  void take(PyObject* owner) noexcept;
  void release() noexcept {
    if (memory_ || storage_) let_go();
  }
  // In place of release(): the memory is never freed.
  void keep_for_good() noexcept;
  // Whether torch has freed the memory meanwhile, so that it lives for this call alone.
  bool is_last_user() const;

 private:
  friend struct HeldMemory;
  void let_go() noexcept;

  PyObject* storage_ = nullptr;
  void* memory_ = nullptr;
  Hold *next_ = nullptr, **link_ = nullptr;  // among the holds on memory that torch still owns
  std::shared_ptr<void> freed_;              // otherwise, shared by the holds on this memory
};

// One for each item of a list.
class Holds {
 public:
  void take(PyObject* owners) {
    holds_ = std::make_unique<Hold[]>(PyList_GET_SIZE(owners));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(owners); ++i)
      holds_[i].take(PyList_GET_ITEM(owners, i));
  }

 private:
  std::unique_ptr<Hold[]> holds_;
};

}  // namespace pgcore::libtorch
