"""Trains one model with DDP, on gloo and on pgutils, and prints the time of a step on each:

torchrun --nproc-per-node 2 examples/ddp.py
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import pgutils

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--batch", type=int, default=32, help="rows on each rank")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start this with torchrun --nproc-per-node 2")
if args.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

# These two lines are all that a training script needs.
pgutils.register_backend()
dist.init_process_group("pgutils")


class Trainer:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        torch.manual_seed(0)
        layers = [m for _ in range(4) for m in (nn.Linear(args.width, args.width), nn.ReLU())]
        net = nn.Sequential(*layers, nn.Linear(args.width, 1)).to(args.device)
        self.model = nn.parallel.DistributedDataParallel(net, process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, x: torch.Tensor) -> None:
        dist.barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(x), 1 + x[:, :1])
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())  # which also waits for the GPU
        self.seconds.append(time.perf_counter() - start)


trainers = {"gloo": Trainer(dist.new_group(backend="gloo")), "pgutils": Trainer(None)}
torch.manual_seed(1 + dist.get_rank())
for _ in range(args.steps):
    batch = torch.randn(args.batch, args.width, device=args.device)
    for trainer in trainers.values():  # in turns, so that the machine's noise hits both
        trainer.step(batch)

theirs, ours = (nn.utils.parameters_to_vector(t.model.parameters()) for t in trainers.values())
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks on {args.device}, {len(ours):,} parameters")
    for name, trainer in trainers.items():
        milliseconds = statistics.median(trainer.seconds) * 1e3
        losses = f"loss {trainer.losses[0]:.4f} to {trainer.losses[-1]:.4f}"
        print(f"  {name:8}{milliseconds:7.2f} ms a step, {losses}")
    print(f"  the weights differ by at most {(ours - theirs).abs().max().item():.1e}")
dist.destroy_process_group()
