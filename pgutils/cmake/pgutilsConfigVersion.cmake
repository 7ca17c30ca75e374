# The CMake package has the version of the C++ interface, which abi.h states.

foreach(_part Major Minor)
  file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/../include/pgutils/abi.h" _line REGEX "k${_part} = ")
  string(REGEX REPLACE ".* = ([0-9]+).*" "\\1" _${_part} "${_line}")
endforeach()
set(PACKAGE_VERSION "${_Major}.${_Minor}")

if(NOT PACKAGE_FIND_VERSION
    OR (PACKAGE_FIND_VERSION_MAJOR EQUAL _Major
        AND NOT PACKAGE_VERSION VERSION_LESS PACKAGE_FIND_VERSION))
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
