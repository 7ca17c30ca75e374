import json
import subprocess
import sys
import warnings
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgutils import ConfigError, cost
from pgutils.cost import _hardware, _machine, _profile, estimate
from pgutils.cost._curve import Curve, fit
from pgutils.cost._profile import COLLECTIVES, Entry, Key, Profile

H100 = "NVIDIA H100 80GB HBM3"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def nccl(collective, nbytes, ranks, hardware=H100, **options):
    return estimate(collective, nbytes, ranks, hardware=hardware, algorithm="nccl", **options)


def profile(points, device=H100, ranks=8, hosts=1, source="fitted", machine=""):
    curves = {Key("all_reduce", "nccl", ranks, hosts): Entry(Curve.through(points), source)}
    return Profile("mine", device, 8, curves, machine)


def test_fit_recovers_a_latency_and_a_bandwidth():
    curve = fit((n, 5 + n / 1000) for n in (1000, 4000, 16_000, 64_000, 256_000))
    assert curve.points == [(1000, 6.0), (256_000, 261.0)]
    assert [curve(n) for n in (0, 10_000, 1_000_000)] == pytest.approx([6, 15, 1005])


@pytest.mark.parametrize("factor", [3, 0.1])
@pytest.mark.parametrize("at", range(2, 7))
def test_fit_drops_an_outlier(at, factor):
    points = [(1000 * n, 50.0 + n) for n in range(1, 9)]
    points[at] = (points[at][0], points[at][1] * factor)
    assert fit(points).points == [(1000, 51.0), (8000, 58.0)]


def test_fit_drops_a_slow_first_call_and_takes_the_median_of_repeats():
    assert fit([(1, 90), (2, 5), (3, 7), (3, 70), (3, 6)]).points == [(2, 5), (3, 7)]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 1 << 40), st.floats(1e-3, 1e9)), min_size=1, max_size=20))
def test_any_fit_rises(samples):
    curve = fit(samples)
    sizes = sorted({0, 1 << 50, *(n + step for n, _ in samples for step in (-1, 0, 1))})
    assert all(0 < curve(a) <= curve(b) for a, b in pairwise(sizes))


def test_built_in_profile_gives_published_times():
    # NCCL 2.29.2 on eight H100s.
    for nbytes, published in {KIB: 15.6, 256 * KIB: 19.1, 4 * MIB: 50.5, 64 * MIB: 325}.items():
        assert nccl("all_reduce", nbytes, 8) == (pytest.approx(published, 0.02), "nccl", "fitted")


@pytest.mark.parametrize("path", sorted(_hardware.BUILT_IN.glob("*.json")), ids=lambda p: p.stem)
def test_built_in_profile_is_found_by_name_device_and_path(path):
    loaded = _profile.load(path)
    assert "aiconfigurator" in loaded.credit
    for (collective, _, ranks, _), (curve, _) in loaded.curves.items():
        for hardware in (path.stem, loaded.device, path, str(path)):
            expected = (pytest.approx(curve(3 * MIB)), "nccl", "fitted")
            assert nccl(collective, 3 * MIB, ranks, hardware) == expected


@pytest.mark.parametrize(
    ("device", "relative"),
    [
        ("NVIDIA H200", "h100_sxm"),
        ("NVIDIA GH200 480GB", "h100_sxm"),
        ("NVIDIA B300 SXM6 AC", "b200_sxm"),
        ("NVIDIA GB300", "gb200"),
        ("NVIDIA A100-SXM4-40GB", "a100_sxm"),
        ("NVIDIA L40", "l40s"),
    ],
)
def test_relatives(device, relative):
    expected = nccl("all_gather", MIB, 4, relative)._replace(source="family")
    assert nccl("all_gather", MIB, 4, device) == expected


@pytest.mark.parametrize("device", ["Acme X1", "NVIDIA H100 PCIe", "Tesla V100-SXM2-32GB", ""])
def test_unknown_hardware_warns_every_time(device):
    for _ in range(2):
        with pytest.warns(UserWarning, match="pgutils tune"):
            assert nccl("all_reduce", MIB, 8, device).source == "analytic"


def test_a_pcie_card_is_not_priced_as_nvlink():
    with pytest.warns(UserWarning):
        pcie = nccl("all_reduce", GIB, 8, "NVIDIA H100 PCIe")
    assert pcie.microseconds > 5 * nccl("all_reduce", GIB, 8).microseconds


@pytest.mark.parametrize("hardware", [H100, "gb200", "l40s", "Acme X1", "cpu"])
@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.filterwarnings("ignore:unknown hardware")
def test_estimates_never_fall_as_the_size_grows(hardware, collective):
    sizes = sorted({max(0, (1 << power) + step) for power in range(38) for step in (-1, 0, 1)})
    for ranks, per_host in [(2, 8), (3, 8), (8, 8), (9, 8), (16, 16), (2, 1), (72, 72), (8192, 8)]:
        for algorithm in (None,) if hardware == "cpu" else (None, "nccl"):
            options = {"hardware": hardware, "algorithm": algorithm, "ranks_per_host": per_host}
            times = [estimate(collective, n, ranks, **options).microseconds for n in sizes]
            assert times[0] > 0 and times == sorted(times) and times[-1] > 1e4


def test_rank_counts_between_fitted_ones():
    four, six, eight = (nccl("all_reduce", MIB, ranks) for ranks in (4, 6, 8))
    assert six == (pytest.approx((four[0] + eight[0]) / 2), "nccl", "fitted")


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_more_hosts_cost_more_and_are_labelled(collective):
    for nbytes in (KIB, MIB, GIB):
        estimates = [nccl(collective, nbytes, ranks) for ranks in (8, 16, 64, 512, 4096)]
        assert all(a.microseconds < b.microseconds for a, b in pairwise(estimates))
        assert [each.source for each in estimates] == ["fitted"] + 4 * ["analytic"]


def test_small_allreduce_is_a_tree_and_allgather_a_ring():
    def growth(collective):
        return nccl(collective, KIB, 4096).microseconds / nccl(collective, KIB, 512).microseconds

    assert growth("all_reduce") < 1.5
    assert growth("all_gather") == pytest.approx(8, rel=0.05)


def test_one_adapter_limits_a_host_with_one_rank():
    # Each of two ranks sends a whole buffer, at 400 Gb/s.
    assert nccl("all_reduce", GIB, 2, ranks_per_host=1)[0] == pytest.approx(GIB / 50e3, rel=0.05)


def test_the_route_that_we_would_take():
    routes = [estimate("all_reduce", n, 8, hardware=H100).algorithm for n in (KIB, 2 * MIB, GIB)]
    assert routes == ["oneshot", "twoshot", "nccl"]
    assert estimate("all_reduce", KIB, 8, hardware=H100).source == "analytic"
    assert estimate("all_reduce", KIB, 16, hardware=H100) == nccl("all_reduce", KIB, 16)


def test_this_machine(monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert estimate("all_reduce", MIB, 4) == estimate("all_reduce", MIB, 4, hardware="cpu")
    with pytest.warns(UserWarning, match="no GPU was found"):
        assert nccl("all_reduce", MIB, 4, None).source == "analytic"
    assert cost.get_gpu_type() is cost.NVIDIA_GPU_TYPE.AMPERE
    monkeypatch.setattr(_machine, "gpu_name", lambda: "NVIDIA H200")
    assert nccl("all_reduce", MIB, 2, None) == nccl("all_reduce", MIB, 2, "NVIDIA H200")
    assert cost.get_gpu_type() is cost.NVIDIA_GPU_TYPE.HOPPER
    monkeypatch.setenv("PGUTILS_PROFILE", "gb200")
    assert nccl("all_reduce", MIB, 2, None) == nccl("all_reduce", MIB, 2, "gb200")
    assert cost.get_gpu_type() is cost.NVIDIA_GPU_TYPE.BLACKWELL
    monkeypatch.setenv("PGUTILS_PROFILE", "typo")
    with pytest.raises(ConfigError, match="PGUTILS_PROFILE='typo' names no profile"):
        estimate("all_reduce", MIB, 2)


def test_spellings_number_types_and_one_rank():
    for ours, theirs in zip(
        ("allreduce", "allgather", "reduce_scatter", "alltoall"), COLLECTIVES, strict=True
    ):
        assert nccl(ours, np.int64(10**6), np.int32(4)) == nccl(theirs, 1e6, 4)
        assert nccl(ours, GIB, 1).microseconds == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"nbytes": -1}, ValueError, "nbytes must be at least 0, not -1"),
        ({"nbytes": float("nan")}, ValueError, "nbytes must be a whole number"),
        ({"nbytes": 10**400}, ValueError, "nbytes must be below"),
        ({"nbytes": "4K"}, TypeError, "nbytes must be a whole number"),
        ({"ranks": 0}, ValueError, "ranks must be at least 1, not 0"),
        ({"ranks": True}, TypeError, "ranks must be a whole number"),
        ({"ranks_per_host": 0}, ValueError, "ranks_per_host must be at least 1"),
        ({"collective": "broadcast"}, ValueError, "'broadcast': use 'all_reduce'"),
        ({"collective": "broadcast", "ranks": 1}, ValueError, "'broadcast'"),
        ({"collective": None}, TypeError, "collective must be a name"),
        ({"algorithm": "ring"}, ValueError, "unknown algorithm 'ring'"),
        ({"algorithm": "nccl", "hardware": "cpu"}, ValueError, "NCCL does not run on CPUs"),
        ({"algorithm": "oneshot", "ranks": 16}, ValueError, "one host"),
        ({"algorithm": "twoshot", "collective": "alltoall"}, ValueError, "of all_reduce"),
        ({"hardware": 0}, TypeError, "hardware must be"),
        ({"hardware": "missing.json"}, ConfigError, "cannot read the profile .*missing.json"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"collective": "all_reduce", "nbytes": 8, "ranks": 2, "hardware": H100}
    with pytest.raises(error, match=message):
        estimate(**arguments | change)


def test_a_stored_profile_wins_and_is_read_again_when_it_changes():
    assert nccl("all_reduce", KIB, 8).microseconds < 20
    gather = nccl("all_gather", KIB, 8)
    for latency in (100.0, 200.0):
        _profile.save(profile([(KIB, latency), (GIB, 9000.0)]), _profile.stored_path(H100))
        assert nccl("all_reduce", KIB, 8) == (latency, "nccl", "fitted")
    assert nccl("all_gather", KIB, 8) == gather


def test_measured_means_on_this_machine(tmp_path):
    for machine, source in ((_machine.cpu_name(), "measured"), ("another", "fitted")):
        path = tmp_path / f"{source}.json"
        _profile.save(profile([(KIB, 9.0), (GIB, 900.0)], source="measured", machine=machine), path)
        assert nccl("all_reduce", KIB, 8, path) == (9.0, "nccl", source)


@pytest.mark.parametrize("measured", [(KIB, 4 * KIB), (GIB, 2 * GIB), (MIB,)])
def test_a_short_curve_borrows_the_rest_of_its_shape(tmp_path, measured):
    def twice(nbytes):
        return 2 * nccl("all_reduce", nbytes, 8).microseconds

    _profile.save(profile([(n, twice(n)) for n in measured]), tmp_path / "p.json")
    for nbytes in (KIB, MIB, GIB):
        assert nccl("all_reduce", nbytes, 8, tmp_path / "p.json")[0] == pytest.approx(twice(nbytes))


def test_a_curve_across_hosts_anchors_larger_jobs_only(tmp_path):
    path = tmp_path / "p.json"
    _profile.save(profile([(KIB, 80.0), (GIB, 90_000.0)], ranks=16, hosts=2), path)
    assert nccl("all_reduce", GIB, 16, path) == (90_000.0, "nccl", "fitted")
    assert nccl("all_reduce", GIB, 32, path)[0] == pytest.approx(90_000 * 31 / 30, rel=0.01)
    assert nccl("all_reduce", GIB, 8, path) == nccl("all_reduce", GIB, 8)


FORMAT_1 = """{"format": 1, "name": "n", "device": "d", "ranks_per_host": 8, "machine": "",
"credit": "", "curves": [{"collective": "all_reduce", "algorithm": "nccl", "ranks": 2, "hosts": 1,
"source": "fitted", "bytes": [1000, 3000], "microseconds": [10, 30.0]}]}"""


def test_format_1_stays_readable(tmp_path):
    (tmp_path / "p.json").write_text(FORMAT_1)
    assert nccl("all_reduce", 2000, 2, tmp_path / "p.json") == (20.0, "nccl", "fitted")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2.*upgrade pgutils"),
        ('"format": 1,', "", 'damaged.*"format" is missing'),
        ("]}]}", "", "damaged"),
        (FORMAT_1, "", "damaged"),
        (FORMAT_1, "[]", "damaged"),
        ("30.0", "3.0", "damaged.*rise"),
        ("30.0", "NaN", "damaged"),
        ("30.0", '"30"', "damaged"),
        ("1000, ", "", "damaged"),
        ("1000, ", "3000, ", "damaged"),
        ('"ranks": 2', '"ranks": 1', "damaged"),
        ('"ranks_per_host": 8', '"ranks_per_host": 0', "damaged"),
        ('"nccl"', '"ring"', "damaged.*ring"),
        ('"curves": [', '"curves": [7, ', "damaged"),
    ],
)
def test_a_damaged_or_newer_profile(tmp_path, old, new, message):
    (tmp_path / "p.json").write_text(FORMAT_1.replace(old, new))
    with pytest.raises(ConfigError, match=f"p.json.*{message}"):
        nccl("all_reduce", 8, 2, tmp_path / "p.json")


def test_a_failed_write_leaves_the_old_profile(tmp_path, monkeypatch):
    path = tmp_path / "folder" / "p.json"
    old = profile([(1, 1.0)])
    _profile.save(old, path)

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        _profile.save(profile([(1, 2.0)]), path)
    assert _profile.load(path) == old
    assert list(path.parent.iterdir()) == [path]


def test_estimating_imports_no_torch():
    code = (
        "import sys; from pgutils import cost; cost.get_gpu_type();"
        "cost.estimate('all_reduce', 8, 2); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_command_prints_a_table_and_json(cli):
    arguments = ["estimate", "allgather", "--ranks", 4, "--hardware", H100, "--algorithm", "nccl"]
    expected = nccl("all_gather", 1536 * KIB, 4)
    status, out, _ = cli(*arguments, "--sizes", "8,1.5M", "--json")
    assert status == 0
    assert json.loads(out)["estimates"][1] == {"bytes": 1536 * KIB, **expected._asdict()}
    row = cli(*arguments, "--sizes", "1.5MiB")[1].splitlines()[2].split()
    assert row[:2] + row[3:] == ["1,572,864", f"{expected.microseconds:.1f}", "nccl", "fitted"]


def test_command_warns_once_and_reports_bad_input(cli):
    status, out, err = cli("estimate", "--hardware", "Acme X1")
    assert (status, err.count("unknown hardware")) == (0, 1) and "not been validated" in out
    assert cli("estimate", "--ranks", 0) == (
        1,
        "",
        "pgutils estimate: ranks must be at least 1, not 0\n",
    )
    assert "'many' is not valid for bytes" in cli("estimate", "--sizes", "many")[2]


def test_command_plots_our_route_and_nccl(cli, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert cli("estimate", "--hardware", H100, "--plot", tmp_path / "p.svg")[0] == 0
    picture = (tmp_path / "p.svg").read_text()
    assert ">pgutils (analytic" in picture and ">nccl (fitted)" in picture
