"""A C++ thread schedules requests across the ranks, while Python keeps the GIL busy.

pip install --no-build-isolation ./examples/hybrid
TLLM_DISABLE_MPI=1 torchrun --standalone --nproc-per-node 2 examples/hybrid/run.py
mpiexec -n 2 python examples/hybrid/run.py
"""

import hybrid_runtime

import pgutils


def requests_of(rank: int) -> list[int]:
    """Each rank has more than the one before, so the lists of a step are ragged."""
    return [100_000 * rank + n for n in range(1, 100 * (rank + 1) + 1)]


def collatz_steps(n: int) -> int:
    steps = 0
    while n > 1:
        n, steps = (3 * n + 1 if n % 2 else n // 2), steps + 1
    return steps


def main() -> None:
    world = pgutils.init()
    scheduler = hybrid_runtime.Scheduler(requests_of(world.rank))
    # Python works out the same answers meanwhile, and then spins.
    expected = {n: collatz_steps(n) for rank in range(world.size) for n in requests_of(rank)}
    while not scheduler.done():
        pass
    answers = scheduler.result()
    world.barrier()
    if world.rank == 0:
        if answers != expected:
            raise SystemExit("the scheduler's answers are wrong")
        backend = "MPI" if hybrid_runtime.use_mpi() else "c10d"
        print(f"{world.size} ranks on {backend} answered {len(answers)} requests, all correctly")


if __name__ == "__main__":
    main()
