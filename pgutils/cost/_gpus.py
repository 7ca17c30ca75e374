"""Which built-in profile stands for a GPU, and what is assumed about it."""

import enum
import re
from typing import NamedTuple


class NVIDIA_GPU_TYPE(enum.IntEnum):
    """GPU generations, numbered as in Inductor. Ada counts as Ampere, and Turing as Volta."""

    VOLTA = 0
    AMPERE = 1
    HOPPER = 2
    BLACKWELL = 3


class Kin(NamedTuple):
    profile: str
    source: str
    generation: NVIDIA_GPU_TYPE
    # GB/s into the network for each GPU: one adapter of 100 to 800 Gb/s.
    network: float
    # The speed of the link between GPUs, as a share of that of `profile`, from the data sheets.
    link: float = 1.0
    ranks_per_host: int = 8


_VOLTA, _AMPERE, _HOPPER, _BLACKWELL = NVIDIA_GPU_TYPE

# The first match wins. Patterns see the name in lower case, with one space between its words.
_KIN = {
    r"gb200": Kin("gb200", "fitted", _BLACKWELL, 50, ranks_per_host=4),
    r"gb300": Kin("gb200", "family", _BLACKWELL, 100, ranks_per_host=4),
    r"b200": Kin("b200_sxm", "fitted", _BLACKWELL, 50),
    r"b100": Kin("b200_sxm", "family", _BLACKWELL, 50),
    r"b300": Kin("b200_sxm", "family", _BLACKWELL, 100),
    r"rtx pro 6000 .*server": Kin("rtx_pro_6000_server", "fitted", _BLACKWELL, 25),
    r"rtx pro 6000": Kin("rtx_pro_6000_server", "family", _BLACKWELL, 25),
    r"rtx pro|rtx 50[5-9]0|gb10": Kin("rtx_pro_6000_server", "analytic", _BLACKWELL, 25),
    r"h[128]00 (pcie|nvl)": Kin("rtx_pro_6000_server", "analytic", _HOPPER, 25),
    r"h100( 80gb hbm3| sxm5?( 80gb)?)?$": Kin("h100_sxm", "fitted", _HOPPER, 50),
    r"h100|g?h200|h20": Kin("h100_sxm", "family", _HOPPER, 50),
    r"h800": Kin("h100_sxm", "analytic", _HOPPER, 50, 400 / 900),
    r"a[18]00 .*pcie": Kin("l40s", "analytic", _AMPERE, 12.5),
    r"a100( sxm4?( 80gb)?)?$": Kin("a100_sxm", "fitted", _AMPERE, 25),
    r"a100": Kin("a100_sxm", "family", _AMPERE, 25),
    r"a800": Kin("a100_sxm", "analytic", _AMPERE, 25, 400 / 600),
    r"l40s": Kin("l40s", "fitted", _AMPERE, 12.5),
    r"l40|l20": Kin("l40s", "family", _AMPERE, 12.5),
    r"v100s? pcie|t4|rtx 20\d0|quadro": Kin("l40s", "analytic", _VOLTA, 12.5, 0.5),
    r"v100": Kin("a100_sxm", "analytic", _VOLTA, 12.5, 300 / 600),
    r"l4|a10g?|a16|a30|a40|rtx": Kin("l40s", "analytic", _AMPERE, 12.5),
}

# Inductor, too, takes a GPU that it does not know for an A100.
UNKNOWN = Kin("a100_sxm", "analytic", _AMPERE, 25)


def kin(device: str) -> Kin:
    words = re.sub(r"[\W_]+", " ", device.lower()).strip()
    for pattern, found in _KIN.items():
        if re.search(rf"\b(?:{pattern})\b", words):
            return found
    return UNKNOWN
