"""The cost model's error on measured NCCL times, beside that of torch's estimator.

    python benchmarks/cost_error.py FILE

FILE is anything that `pgutils tune --from` reads. Exits with 1 if the built-in profiles miss
their target on it, or if the fitter does worse than the target for sizes that it has not seen.
"""

import argparse
import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from torch._inductor import comm_analysis

from pgutils.cost import _gpus, estimate
from pgutils.cost._curve import fit
from pgutils.cost._samples import Given, Sample
from pgutils.cost._tables import read

# Median and 90th percentile of the relative error, in percent.
TARGET = (3.0, 15.0)
TARGET_LEFT_OUT = (4.9, 24.0)

PCIE_PROFILES = ("l40s", "rtx_pro_6000_server")


def ours(sample: Sample, hardware: str) -> float:
    ranks_per_host = -(-sample.ranks // sample.hosts) if sample.hosts else None
    return estimate(
        sample.collective,
        sample.nbytes,
        sample.ranks,
        hardware=hardware,
        algorithm="nccl",
        ranks_per_host=ranks_per_host,
    ).microseconds


@contextlib.contextmanager
def torch_sees(device: str) -> Iterator[None]:
    """torch prices the machine that it runs on. This tells it the measured GPU and link."""
    kin = _gpus.kin(device)
    answers = {
        "get_gpu_type": lambda: comm_analysis.NVIDIA_GPU_TYPE[kin.generation.name],
        "_has_nvlink": lambda: kin.profile not in PCIE_PROFILES,
    }
    no_gpu = SimpleNamespace(is_available=lambda: False)  # It then takes a host to hold eight.
    with (
        mock.patch.multiple(comm_analysis, create=True, **answers),
        mock.patch.object(comm_analysis.torch, "cuda", no_gpu),
    ):
        yield


def torchs(sample: Sample) -> float:
    # Given the largest buffer, which is what its formula expects. Inductor itself passes the input.
    coll = comm_analysis.NCCL_COLL[sample.collective.upper()]
    with torch_sees(sample.device):
        return 1000 * comm_analysis.estimate_nccl_collective_runtime_impl(
            sample.nbytes, sample.ranks, coll
        )


def left_out(samples: list[Sample]) -> Iterator[tuple[Sample, float]]:
    """Each inner size of each curve, predicted by a fit to the other sizes."""
    curves = defaultdict(list)
    for sample in samples:
        curves[sample._replace(nbytes=0, microseconds=0)].append(sample)
    for curve in curves.values():
        inner = sorted({sample.nbytes for sample in curve})[1:-1]
        for sample in curve:
            if sample.nbytes in inner:
                rest = [(s.nbytes, s.microseconds) for s in curve if s.nbytes != sample.nbytes]
                yield sample, fit(rest)(sample.nbytes)


def percentiles(predictions: list[tuple[Sample, float]]) -> np.ndarray:
    errors = [abs(time / sample.microseconds - 1) for sample, time in predictions]
    return 100 * np.percentile(errors, [50, 90])


def report(label: str, predictions: list[tuple[Sample, float]], target=None) -> bool:
    if not predictions:
        return True
    own = percentiles(predictions)
    peer = percentiles([(sample, torchs(sample)) for sample, _ in predictions])
    met = target is None or all(own <= target)
    verdict = "" if target is None else f"  {target[0]} / {target[1]}: {'met' if met else 'MISSED'}"
    print(
        f"{label:<34}{len(predictions):>6}{own[0]:>9.2f} /{own[1]:>6.2f}"
        f"{peer[0]:>9.1f} /{peer[1]:>6.1f}{verdict}"
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    samples = read(parser.parse_args().file, Given()).samples

    print("Relative error in percent: median / 90th percentile")
    print(f"{'':<34}{'points':>6}{'pgutils':>17}{'torch':>17}  target")
    met = report("built-in profiles", [(s, ours(s, s.device)) for s in samples], TARGET)
    met &= report("one inner size left out", list(left_out(samples)), TARGET_LEFT_OUT)
    relatives = [(s, ours(s, "b200_sxm")) for s in samples if "GB200" in s.device]
    met &= report("GB200 from its relative, the B200", relatives, TARGET)
    print(
        "The built-in profiles were fitted to NVIDIA's file: on it, the first row is no forecast."
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
