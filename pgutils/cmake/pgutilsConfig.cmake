# find_package(pgutils) defines pgutils::pgutils, the headers, and needs Python's headers for it.
# For <pgutils/torch.h> or <pgutils/pybind11.h>, link that library's own target as well.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
if(TARGET Python3::Module)
  set(_pgutils_python Python3::Module)
else()
  if(NOT TARGET Python::Module)
    find_dependency(Python 3.11 COMPONENTS Interpreter Development.Module)
  endif()
  set(_pgutils_python Python::Module)
endif()

get_filename_component(pgutils_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)

if(NOT TARGET pgutils::pgutils)
  add_library(pgutils::pgutils INTERFACE IMPORTED)
  set_target_properties(pgutils::pgutils PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${pgutils_INCLUDE_DIR}"
    INTERFACE_COMPILE_FEATURES cxx_std_17
    INTERFACE_LINK_LIBRARIES "${_pgutils_python};Threads::Threads;${CMAKE_DL_LIBS}")
endif()
unset(_pgutils_python)
