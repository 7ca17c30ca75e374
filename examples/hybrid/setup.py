"""pgutils adds one include folder, and nothing to link."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

try:
    import pgutils
except ModuleNotFoundError:
    raise SystemExit("install pgutils first, and give pip --no-build-isolation") from None

runtime = Pybind11Extension(
    "hybrid_runtime", ["runtime.cpp"], include_dirs=[pgutils.get_include()], cxx_std=17
)
setup(ext_modules=[runtime], py_modules=[])
