"""Imports and includes point one way."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# From the bottom. A part may import from the lines above its own.
LAYERS = [
    "_errors _results _arguments _polling _thresholds _lazy _paths _files",
    "_config _launcher _registry",
    "_native _launch",
    "_fds _memfd _tensors _pgcheck",
    "_backends cost _pool",
    "_link _tuned _wrapping testing",
    "_setup _cuda",
    "_shared",
    "_group",
    "_runtime _helper",
    "_worker tp integrations _cpp",
    "__init__",
    "_bench",
    "_doctor",
    "_cli",
    "__main__",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}


def run_time_nodes(node):
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)):
            yield child
            yield from run_time_nodes(child)


def imported_parts(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in run_time_nodes(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            if top == "pgutils":
                yield part if part in LEVEL else "__init__"


def test_python_imports_point_down():
    upward = []
    for path in sorted(ROOT.glob("pgutils/**/*.py")):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        level = LEVEL[own]
        others = set(imported_parts(path)) - {own}
        upward += [f"{path.relative_to(ROOT)} imports {p}" for p in others if LEVEL[p] >= level]
    assert not upward, "\n".join(upward)


@pytest.mark.parametrize("folder", ["src", "kernels"])
def test_native_code_includes_no_framework(folder):
    sources = [
        path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")
    ]
    included = {
        name for path in sources for name in re.findall(r'#include [<"](.+)[>"]', path.read_text())
    }
    foreign = re.compile(
        r"Python|numpy/|torch/|ATen/|c10/|mpi\.h|nccl|cuda[\w.]*$|pgutils/(?!types)|_native"
    )
    assert included and not [name for name in included if foreign.match(name)]
