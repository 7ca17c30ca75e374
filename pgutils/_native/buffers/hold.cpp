// A storage frees its memory through a function pointer, which c10 lets users replace
// (DataPtr::compare_exchange_deleter). Ours puts off the freeing of memory that a call holds. That
// method is inline, so the field is found by its place, after a check on a sample.
#include "buffers/hold.h"

#include <dlfcn.h>
#include <pthread.h>

#include <mutex>
#include <utility>

#include "buffers/fields.h"

namespace pgcore::libtorch {

namespace {

PyTypeObject* g_tensor_type = nullptr;
Deleter g_cpu_deleter = nullptr;  // that of torch's allocator, once a sample has passed
bool g_enabled = false;

}  // namespace

// The holds by address, in a hash table whose chains run through them, so none allocates.
struct HeldMemory {
  static constexpr int kBits = 14;
  static inline std::mutex mutex;
  static inline Hold* chains[1 << kBits];

  static Hold*& chain(void* memory) {
    return chains[reinterpret_cast<std::uintptr_t>(memory) * 0x9E3779B97F4A7C15 >> (64 - kBits)];
  }

  static void link(Hold& hold) {
    Hold*& first = chain(hold.memory_);
    hold.link_ = &first;
    hold.next_ = std::exchange(first, &hold);
    if (hold.next_) hold.next_->link_ = &hold.next_;
  }

  static void unlink(Hold& hold) {
    *hold.link_ = hold.next_;
    if (hold.next_) hold.next_->link_ = hold.link_;
    hold.link_ = nullptr;
  }

  // It stays a storage's deleter after the call. Any thread may run it, with or without the GIL.
  static void free_unless_held(void* memory) {
    std::shared_ptr<void> shared;
    {
      std::lock_guard lock(mutex);
      for (Hold* hold = chain(memory); hold; hold = hold->next_) {
        if (hold->memory_ != memory) continue;
        if (!shared) shared.reset(memory, g_cpu_deleter);
        hold->freed_ = shared;
        unlink(*hold);
      }
    }
    if (!shared) g_cpu_deleter(memory);
  }
};

void prepare_holds(PyObject* tensor_type, PyObject* sample, std::uintptr_t implementation,
                   std::uintptr_t storage, std::uintptr_t data) {
  g_tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type);
  g_enabled = false;
  if (!implementation || *handle_of(sample) != implementation) return;
  const Storage* const found = implementation_of(sample)->storage;
  Dl_info library;
  if (std::uintptr_t(found) != storage || std::uintptr_t(found->data) != data ||
      found->allocation != found->data ||
      !dladdr(reinterpret_cast<void*>(found->deleter), &library)) {
    return;
  }
  if (!g_cpu_deleter) {
    g_cpu_deleter = found->deleter;
    const auto unlock = [] { HeldMemory::mutex.unlock(); };
    pthread_atfork([] { HeldMemory::mutex.lock(); }, unlock, unlock);
  }
  g_enabled = true;
  if (View view; describe(sample, view)) {
    g_fields.find(*implementation_of(sample), view, g_cpu_deleter, HeldMemory::free_unless_held);
  }
}

void Hold::take(PyObject* owner) noexcept {
  if (!g_tensor_type || !PyObject_TypeCheck(owner, g_tensor_type)) return;
  if (Storage* const storage = g_enabled ? implementation_of(owner)->storage : nullptr) {
    if (storage->deleter == g_cpu_deleter) storage->deleter = HeldMemory::free_unless_held;
    if (storage->deleter == HeldMemory::free_unless_held) {
      if (!(memory_ = storage->allocation)) return;
      std::lock_guard lock(HeldMemory::mutex);
      return HeldMemory::link(*this);
    }
  }
  static PyObject* const name = PyUnicode_InternFromString("untyped_storage");
  storage_ = PyObject_CallMethodNoArgs(owner, name);
  if (!storage_) PyErr_Clear();  // a subclass that hides its storage
}

void Hold::keep_for_good() noexcept {
  Hold& heir = *new Hold;
  heir.storage_ = std::exchange(storage_, nullptr);
  std::lock_guard lock(HeldMemory::mutex);
  heir.memory_ = memory_;
  heir.freed_ = freed_;
  if (link_) HeldMemory::link(heir);
}

bool Hold::is_last_user() const {
  if (!memory_) return false;
  std::lock_guard lock(HeldMemory::mutex);
  return freed_ != nullptr;
}

void Hold::let_go() noexcept {
  if (storage_) {
    // As the interpreter exits it ends other threads by unwinding their stacks, without the GIL.
    if (Py_IsInitialized()) Py_CLEAR(storage_);
    return;
  }
  {
    std::lock_guard lock(HeldMemory::mutex);
    if (link_) HeldMemory::unlink(*this);
  }
  memory_ = nullptr;
  freed_.reset();
}

}  // namespace pgcore::libtorch
