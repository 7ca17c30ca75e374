"""Fast, checked collectives over torch.distributed and MPI, on CPU and GPU."""

from ._errors import BackendError, ConfigError, Error, MismatchError, PeerError, TimeoutError

__all__ = ["BackendError", "ConfigError", "Error", "MismatchError", "PeerError", "TimeoutError"]
