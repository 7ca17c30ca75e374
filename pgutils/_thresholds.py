"""The sizes at which the automatic choice of algorithm changes. All ranks use rank 0's."""


def host_oneshot_max(local_size: int) -> int:
    """The most bytes for which an all-reduce in shared memory is one-shot.

    One-shot saves a round, but each rank reads `local_size - 1` times the data, where two-shot
    reads less than twice. Two ranks read the same either way, until the extra reducing tells.
    """
    return 16384 if local_size <= 2 else 8192 // local_size
