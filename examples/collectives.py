"""Runs unchanged under torchrun, mpiexec and plain python:

torchrun --nproc-per-node 4 examples/collectives.py
mpiexec -n 4 python examples/collectives.py
python examples/collectives.py
"""

import time

import torch

import pgutils

world = pgutils.init()
rank, size = world.rank, world.size

x = torch.full((4,), rank + 1, dtype=torch.bfloat16)
world.allreduce(x)

tokens, sizes = world.allgatherv(torch.arange(rank + 1))

world.send_object(f"hello from rank {rank}", dst=(rank + 1) % size)
greeting = world.recv_object().data

calls, activations = 2000, torch.zeros(1024)
start = time.perf_counter()
for _ in range(calls):
    world.allreduce(activations)
microseconds = (time.perf_counter() - start) / calls * 1e6

if rank == 0:
    print(f"a world of {size}, on backend {world.backend}")
    print(f"  all-reduce: {x.tolist()}")
    print(f"  ragged gather: {tokens.tolist()}, sizes {sizes}")
    print(f"  message: {greeting}")
    print(f"  {microseconds:.1f} us for {world.explain('allreduce', activations)}")
