"""Where a C++ build finds the installed headers."""

from pathlib import Path


def get_include() -> str:
    """The folder to add to the include path for `<pgutils/pgutils.h>`."""
    return str(Path(__file__).resolve().parent / "include")


def get_cmake_dir() -> str:
    """The folder to pass to CMake as `pgutils_DIR`, for `find_package(pgutils)`."""
    return str(Path(__file__).resolve().parent / "cmake")
