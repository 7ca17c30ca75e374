// Finding the extension's table, and passing errors to and from Python.
#pragma once

#include <pgutils/error.h>

#include <atomic>
#include <new>

// Each shared object has its own table pointer, and its own copy of what reads it.
#define PGUTILS_LOCAL __attribute__((visibility("hidden")))

namespace pgutils {
namespace detail {

PGUTILS_LOCAL inline std::atomic<const abi::Api*> g_api{nullptr};

PGUTILS_LOCAL inline const abi::Api* api() {
  if (const abi::Api* table = g_api.load(std::memory_order_acquire)) return table;
  throw ConfigError(
      "this shared object has not called pgutils::import_api(): call it once, with the GIL, where "
      "the module is initialised");
}

// Clears the Python exception.
inline std::string take_python_text() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* const words = value ? PyObject_Str(value) : nullptr;
  const char* const utf8 = words ? PyUnicode_AsUTF8(words) : nullptr;
  const std::string text = utf8 ? utf8 : "no reason given";
  for (PyObject* object : {type, value, traceback, words}) Py_XDECREF(object);
  PyErr_Clear();
  return text;
}

}  // namespace detail

// Imports pgutils. Call it once in each shared object, with the GIL. Throws a ConfigError if the
// package is missing, or older than these headers.
PGUTILS_LOCAL inline void import_api() {
  if (!Py_IsInitialized() || !PyGILState_Check()) {
    throw ConfigError(
        "pgutils::import_api() needs the GIL: call it where the module is initialised");
  }
  // PyCapsule_Import would hide why an import failed.
  PyObject* const package = PyImport_ImportModule("pgutils");
  const void* const found = package ? PyCapsule_Import(abi::kCapsule, 0) : nullptr;
  Py_XDECREF(package);
  if (!found) throw ConfigError("pgutils cannot be imported: " + detail::take_python_text());
  const auto* const table = static_cast<const abi::Api*>(found);
  if (table->major != abi::kMajor || table->minor + 1 <= abi::kMinor ||
      table->size < sizeof(abi::Api)) {
    const auto version = [](unsigned first, unsigned second, std::size_t bytes) {
      return std::to_string(first) + "." + std::to_string(second) + " (a table of " +
             std::to_string(bytes) + " bytes)";
    };
    throw ConfigError("this module was built for version " +
                      version(abi::kMajor, abi::kMinor, sizeof(abi::Api)) +
                      " of the C++ interface of pgutils, but the installed package has " +
                      version(table->major, table->minor, table->size) +
                      ": upgrade pgutils, or rebuild the module");
  }
  detail::g_api.store(table, std::memory_order_release);
}

// In a catch block, with the GIL: sets the Python exception for the one in flight. An Error keeps
// its class, ranks and text, and its nested cause becomes `__cause__`.
PGUTILS_LOCAL inline void set_python_error() {
  try {
    throw;
  } catch (const Error& error) {
    const abi::Api* const table = detail::g_api.load(std::memory_order_acquire);
    if (!table) return PyErr_SetString(PyExc_ImportError, error.what());
    const auto* const nested = dynamic_cast<const std::nested_exception*>(&error);
    // An interrupt goes back as the very exception that the signal handler raised.
    if (nested && nested->nested_ptr() && error.kind() != ErrorKind::Interrupt) {
      try {
        nested->rethrow_nested();
      } catch (...) {
        set_python_error();
      }
    }
    const abi::Error plain{sizeof plain, error.kind(), error.what(), error.ranks().data(),
                           error.ranks().size()};
    table->raise_error(&plain);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "an unknown C++ exception");
  }
}

// With the GIL, and a Python exception set: clears it, and throws the Error of the same class,
// ranks and text. A class with no counterpart gives a BackendError.
[[noreturn]] PGUTILS_LOCAL inline void throw_python_error() {
  const abi::Api* const table = detail::api();
  detail::throw_error(table, table->fetch_error());
}

}  // namespace pgutils
