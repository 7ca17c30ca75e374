"""Loading the built consumers inside a rank."""

import ctypes
import functools
import importlib.util
from pathlib import Path


class Consumer:
    """The consumer without torch. Its entry points are called with the GIL."""

    def __init__(self, path):
        self.library = ctypes.PyDLL(path)

    def call(self, name, *args):
        function = self.library[name]
        function.restype = ctypes.py_object
        return function(*(a.encode() if isinstance(a, str) else ctypes.py_object(a) for a in args))

    def run(self, scenario, group, *args, how="thread"):
        self.call("run", scenario, how, group, [int(arg) for arg in args])

    def start(self, scenario, group):
        self.call("start", scenario, group, [])


@functools.cache
def load(path):
    consumer = Consumer(path)
    consumer.call("load")
    return consumer


@functools.cache
def module(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
