"""pgutils adds one include folder, and nothing to link."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

import pgutils

runtime = Pybind11Extension(
    "hybrid_runtime", ["runtime.cpp"], include_dirs=[pgutils.get_include()], cxx_std=17
)
setup(ext_modules=[runtime], py_modules=[])
