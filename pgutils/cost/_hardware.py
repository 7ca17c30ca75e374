"""From the `hardware` that a caller names to the profiles that describe it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from .. import _config
from .._errors import ConfigError
from . import _gpus, _machine
from ._profile import CPU, Profile, load, slug, stored_path

BUILT_IN = Path(__file__).with_name("profiles")


@dataclass(frozen=True)
class Hardware:
    """A device, and the user's own profile for it if there is one. `device` is "" for no GPU."""

    device: str
    own: Profile | None = None
    path: Path | None = None

    @property
    def kin(self) -> _gpus.Kin:
        return _gpus.kin(self.device)

    @property
    def ranks_per_host(self) -> int | None:
        """How many ranks a host is taken to hold. For CPUs, any number."""
        if self.device == CPU:
            return None
        return (self.own or self.kin).ranks_per_host


@functools.cache
def built_in(name: str) -> Profile:
    return load(BUILT_IN / f"{name}.json")


def own_name(device: str) -> str:
    """The name under which `pgutils tune` stores this machine's profile of a device."""
    return slug(_machine.cpu_name() if device == CPU else device)


def find(hardware: str | None, *, gpu: bool) -> Hardware:
    """What `hardware` names. None is this machine's GPU or, unless `gpu`, failing that its CPU."""
    if hardware is not None:
        return _named(hardware)
    chosen = _chosen()
    if chosen is not None and not (gpu and chosen.device == CPU):
        return chosen
    return _device(_machine.gpu_name() or ("" if gpu else CPU))


def of_group(device: str) -> Hardware:
    """The hardware of a group's calls on CPU or on the GPU of that name."""
    chosen = _chosen()
    if chosen is not None and (chosen.device == CPU) == (device == CPU):
        return chosen
    return _device(device)


def _chosen() -> Hardware | None:
    name = _config.profile()
    if name is None:
        return None
    found = _named(name)
    if found.own is None and found.device != CPU and found.kin is _gpus.UNKNOWN:
        raise ConfigError(
            f"PGUTILS_PROFILE={name!r} names no profile: set it to a profile's path, "
            f"or to one of {', '.join(names())}"
        )
    return found


def names() -> list[str]:
    folders = (BUILT_IN, _config.profile_dir())
    return sorted({path.stem for folder in folders for path in folder.glob("*.json")})


def _named(name: str) -> Hardware:
    if os.sep in name or name.lower().endswith(".json") or os.path.isfile(name):
        return _from_file(Path(os.path.expanduser(name)).absolute())
    if slug(name) == CPU:
        return _device(CPU)
    if not os.path.exists(stored_path(name)) and os.path.exists(BUILT_IN / f"{slug(name)}.json"):
        return Hardware(built_in(slug(name)).device)
    return _device(name)


def _device(device: str) -> Hardware:
    path = stored_path(own_name(device))
    return _from_file(path) if device and os.path.exists(path) else Hardware(device)


def _from_file(path: Path) -> Hardware:
    profile = load(path)
    return Hardware(profile.device, profile, path)
