"""pgutils inside other tools. Each module imports its tool, so none is imported here."""

from .. import _lazy

__getattr__ = _lazy.submodules(__name__, "inductor", "tensorrt")
