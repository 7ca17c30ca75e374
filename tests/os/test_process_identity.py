"""Ranks with one identity count as threads of one process, and would miss each other's death."""

import subprocess
import sys

# The children are made in one order and theirs in the other, so both lines of descent have the
# same sum of process ids.
COUSINS = """
import os
from pgutils._native import core

def child():
    wait, go = os.pipe()
    if pid := os.fork():
        return pid, go
    os.read(wait, 1)
    if os.fork():
        os.wait()
    print(core.this_process(), flush=True)
    os._exit(0)

for _ in range(5):
    for pid, go in reversed([child(), child()]):
        os.write(go, b".")
        os.waitpid(pid, 0)
print(core.this_process())
"""


def test_every_descendant_has_its_own():
    lines = subprocess.check_output([sys.executable, "-c", COUSINS], timeout=60).split()
    assert len(set(lines)) == len(lines) == 21
