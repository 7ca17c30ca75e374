"""What the routes make of the links between GPUs, with a stand-in for the driver's answers."""

import uuid
from types import SimpleNamespace

import pytest

from pgutils import _thresholds
from pgutils._cli.doctor.machine import _links
from pgutils._cuda import gpus, links
from pgutils._cuda.links import Link
from pgutils._cuda.steps import Unavailable

ALONE = SimpleNamespace(gather=lambda value: [value])


def name(number):
    return bytes([number]) * 16


class Nvml:
    """GPUs 1 and 2 have an NVLink bridge, and share a switch with 3. GPU 4 is on another socket."""

    def nvmlDeviceGetHandleByUUID(self, text, handle):
        handle.contents.value = uuid.UUID(text.decode().removeprefix("GPU-")).bytes[0]
        return 0 if handle.contents.value <= 4 else 6

    def nvmlDeviceGetP2PStatus(self, first, second, capability, status):
        status.contents.value = 0 if {first.value, second.value} == {1, 2} else 5
        return 0

    def nvmlDeviceGetTopologyCommonAncestor(self, first, second, level):
        level.contents.value = 50 if 4 in (first.value, second.value) else 10
        return 0


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(links, "_nvml", Nvml)
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.delenv("NCCL_P2P_LEVEL", raising=False)


def worst(*numbers):
    return gpus.worst_link(ALONE, [SimpleNamespace(uuid=name(number)) for number in numbers])


def test_a_group_has_its_worst_link():
    found = [worst(1, 1), worst(1, 2), worst(1, 9), worst(1, 2, 3)]
    assert found == [Link.SAME_GPU, Link.NVLINK, Link.UNKNOWN, Link.PCIE_SWITCH]


def test_kernels_cross_a_host_bridge_only_if_told_to(monkeypatch):
    with pytest.raises(Unavailable, match="ranks 0 and 2 are joined by a host bridge"):
        worst(1, 2, 4)
    monkeypatch.setenv("NCCL_P2P_LEVEL", "SYS")
    assert worst(1, 2, 4) is Link.HOST_BRIDGE


def test_nccls_switch_turns_peer_access_off(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with pytest.raises(Unavailable, match="NCCL_P2P_DISABLE"):
        worst(1, 2)
    assert worst(1, 1) is Link.SAME_GPU


def test_doctor_shows_the_slowest_link():
    assert _links([name(1), name(2)]).status == "ok"
    finding = _links([name(1), name(2), name(4)])
    assert finding.status == "warning" and "host bridge" in finding.detail


def test_pcie_lowers_the_default_thresholds_only():
    default, tuned = _thresholds.for_gpus(8, False), _thresholds.CudaThresholds(1, 2, 3)
    assert gpus.for_link(default, Link.NVLINK, 8) == default
    assert gpus.for_link(default, Link.PCIE_SWITCH, 8) == (32 << 10, 32 << 10, 8 << 20)
    assert gpus.for_link(tuned, Link.PCIE_SWITCH, 8) == tuned


def test_three_waiting_launches_leave_room_on_a_gpu_of_ones_own():
    own = [gpus.Gpu(name(number), "H100", 90, 132, False, False, 1) for number in range(8)]
    assert 3 * gpus.share_of_multiprocessors(own) < 132
