"""What an all-reduce can be asked to do, and how those requests are read."""

import dataclasses
import enum
from typing import Any, TypeVar

import torch

E = TypeVar("E", bound=enum.Enum)


class AllReduceStrategy(enum.IntEnum):
    """How an all-reduce moves its data. For CPU tensors, `NCCL` means the group's backend."""

    NCCL = 0
    ONESHOT = 1
    TWOSHOT = 2
    AUTO = 3
    UB = 4
    MNNVL = 5


class AllReduceConfig(enum.IntFlag):
    """`USE_MEMCPY` copies the input to where peers read it; with `PUSH_MODE`, each rank sends it.

    0 leaves the choice to pgutils.
    """

    USE_MEMCPY = 1
    PUSH_MODE = 2


class AllReduceFusionOp(enum.IntEnum):
    """What follows the sum within the same call."""

    NONE = 0
    RESIDUAL_RMS_NORM = 1


@dataclasses.dataclass(eq=False)
class AllReduceParams:
    """The operands of the fused call, which only `RESIDUAL_RMS_NORM` reads.

    `bias` and `norm_weight` have the length of the input's last dim, and `residual` has its shape.
    `scale` is one float32 element, and makes the normalised result float8 e4m3. Without
    `enable_allreduce`, a call returns its input.
    """

    fusion_op: AllReduceFusionOp = AllReduceFusionOp.NONE
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    norm_weight: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    eps: float = 1e-6
    enable_allreduce: bool = True

    def has_bias(self) -> bool:
        """Whether a bias is added to the sum."""
        return self.bias is not None

    def has_affine(self) -> bool:
        """Whether the norm has a weight."""
        return self.norm_weight is not None

    def has_scale(self) -> bool:
        """Whether the normalised result is scaled to float8."""
        return self.scale is not None


NO_FLAGS = AllReduceConfig(0)

# bias, residual, norm_weight, scale and eps, as the core takes them.
Fusion = tuple[Any, Any, Any, Any, float]


# torch 2.11 cannot trace `__members__`.
_MEMBERS: dict[str, dict[str, Any]] = {
    kind.__name__: dict(kind.__members__)
    for kind in (AllReduceStrategy, AllReduceConfig, AllReduceFusionOp)
}


def _by_name(kind: type[E], value: Any, argument: str) -> E:
    members = _MEMBERS[kind.__name__]
    name = value if type(value) is str else getattr(value, "name", None)
    if isinstance(name, str) and name.upper() in members:
        return members[name.upper()]
    advice = f"pass an {kind.__name__} or its name, one of {', '.join(members)}"
    if isinstance(name, str):
        raise ValueError(f"{argument} {name!r} is not known: {advice}")
    reason = ", since libraries number these differently" if isinstance(value, int) else ""
    raise TypeError(f"{argument}={value!r} is not accepted{reason}: {advice}")


def read_strategy(strategy: Any) -> AllReduceStrategy:
    if isinstance(strategy, AllReduceStrategy):
        return strategy
    return _by_name(AllReduceStrategy, strategy, "strategy")


def read_flags(config: Any) -> int:
    if isinstance(config, int):
        flags = int(config)
    else:
        flags = _by_name(AllReduceConfig, config, "config").value
    if not 0 <= flags <= 2:
        problem = "has both USE_MEMCPY and PUSH_MODE" if flags == 3 else f"{flags} is not known"
        raise ValueError(f"config {problem}: pass one flag of AllReduceConfig, or 0")
    return flags


def read_params(params: Any) -> tuple[bool, Fusion | None]:
    """Whether to reduce at all, and the operands if the call is fused."""
    if params is None:
        return True, None
    if not hasattr(params, "fusion_op"):
        raise TypeError(
            f"all_reduce_params must be an AllReduceParams or None, not {type(params).__name__}"
        )
    if not params.enable_allreduce:
        return False, None
    op = params.fusion_op
    if not isinstance(op, AllReduceFusionOp):
        op = _by_name(AllReduceFusionOp, op, "fusion_op")
    if op is AllReduceFusionOp.NONE:
        return True, None
    return True, (params.bias, params.residual, params.norm_weight, params.scale, params.eps)
