"""The hardware's limits, which no collective can beat: `python benchmarks/tables.py limits`."""

import json
import os
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

VERSION = 1


def measure(threads: int) -> dict[str, Any]:
    import torch

    from pgutils._cli.bench.placement import whole_cores_first
    from pgutils.cost._machine import cpu_name

    cpus = whole_cores_first(os.sched_getaffinity(0))[:threads]
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/limits", Path(__file__).with_suffix(".cpp")
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        subprocess.run(
            [*compiler, "-std=c++17", "-O2", "-pthread", source, "-o", program], check=True
        )
        found = json.loads(subprocess.check_output([program, *map(str, cpus)]))
    gpu = _gpu() if torch.cuda.is_available() else {}
    return {
        "format": "pgutils-limits",
        "version": VERSION,
        "cpu": cpu_name().removeprefix("cpu "),
        **found,
        **gpu,
    }


def _gpu() -> dict[str, Any]:
    import torch

    def seconds(call: Any, calls: int) -> float:
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        times = []
        for _ in range(7):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / calls)
        return statistics.median(times)

    source, target = torch.ones(2, 1 << 27, device="cuda")
    # A kernel: in a graph, `copy_` goes to the slower copy engine.
    copy = seconds(lambda: torch.neg(source, out=target), 10)
    return {
        "gpu": torch.cuda.get_device_name(),
        "empty_kernel_us": seconds(lambda: torch.cuda._sleep(0), 1000) * 1e6,
        "gpu_copy_gbs": 2 * source.nbytes / copy / 1e9,
    }


def rows(found: dict[str, Any]) -> list[list[str]]:
    lines = [["Limit", found["cpu"]]]
    if trips := found["round_trip_ns"]:
        spread = f"{statistics.median(trips):.0f} ns ({min(trips):.0f} to {max(trips):.0f})"
        lines.append(["A cache line's round trip between two cores", spread])
    for size, time in found.get("handover_us", {}).items():
        lines.append([f"Reading {int(size) >> 10} KiB that another core has written", f"{time} µs"])
    for cores, rate in found["copy_gbs"].items():
        lines.append([f"A copy on {cores} of the cores, reads plus writes", f"{rate} GB/s"])
    if "gpu" in found:
        lines.append(
            [f"An empty kernel in a graph, {found['gpu']}", f"{found['empty_kernel_us']:.2f} µs"]
        )
        lines.append(["A copy on that GPU, reads plus writes", f"{found['gpu_copy_gbs']:.0f} GB/s"])
    return lines
