"""The manual's examples run, its links lead somewhere, and it names everything public."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

from pgutils._launch import launch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
MODULES = [
    "pgutils",
    "pgutils.cost",
    "pgutils.integrations.inductor",
    "pgutils.integrations.tensorrt",
    "pgutils.testing",
    "pgutils.tp",
    "pgutils.tp.mnnvl",
]


def examples(page):
    blocks = re.findall(
        r"(<!-- not run -->\n)?^```python\n(.*?)^```", page.read_text(), re.M | re.S
    )
    return [code for skipped, code in blocks if not skipped]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)))
    blocks = "".join(examples(page))
    ranks = 2 if "init" in blocks else 1
    backend = "c10d" if "init_process_group" in blocks else "mpi"
    assert launch([sys.executable, script], ranks, backend, {"PGUTILS_TIMEOUT": "120"}) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()]


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield name, value
        for cls in value.__mro__ if inspect.isclass(value) else ():
            if cls.__module__.startswith("pgutils"):
                for member, item in vars(cls).items():
                    if not member.startswith("_") and inspect.isroutine(item):
                        yield member, getattr(value, member)


@pytest.mark.parametrize("module", MODULES)
def test_public_names_have_a_docstring_and_a_place_in_the_manual(module):
    names = list(public_names(importlib.import_module(module)))
    assert names
    assert not [name for name, value in names if not inspect.getdoc(value)]
    inherited = {"extra_repr", "reset_parameters"}  # torch.nn.Module's own
    assert not {name for name, _ in names if not re.search(rf"\b{name}\b", MANUAL)} - inherited
