// For pybind11 modules: errors keep their class in Python, and functions take and return groups.
#pragma once

#include <pgutils/pgutils.h>
#include <pybind11/pybind11.h>

namespace pgutils {

// import_api(), and the translation of pgutils::Error for the functions of this module.
PGUTILS_LOCAL inline void import_api(const pybind11::module_&) {
  import_api();
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error&) {
      set_python_error();
    }
  });
}

}  // namespace pgutils

namespace PYBIND11_NAMESPACE {
namespace detail {

// A parameter takes what Group::from_python does. None is a null pointer, both ways.
template <>
class type_caster<std::shared_ptr<pgutils::Group>> {
 public:
  PYBIND11_TYPE_CASTER(std::shared_ptr<pgutils::Group>, const_name("pgutils.Group"));

  bool load(handle source, bool) {
    try {
      value = pgutils::AnyGroup(source.ptr()).group;
      return true;
    } catch (const pgutils::TypeError&) {
      return false;
    }
  }

  static handle cast(const std::shared_ptr<pgutils::Group>& group, return_value_policy, handle) {
    return group ? handle(group->to_python()) : none().release();
  }
};

}  // namespace detail
}  // namespace PYBIND11_NAMESPACE
