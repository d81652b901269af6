"""A two-rank training step under our DistributedDataParallel against torch's.

The ranks use NCCL when there are two GPUs, and otherwise gloo over the loopback interface.
"""

import copy
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from apex_compat.parallel import DistributedDataParallel
from benchmarks.timing import argument_parser, describe, interleave

RANKS = 2
# (width, layers, calls per round): communication decides, and host overhead decides.
MODELS = [(560, 80, 1), (8, 80, 5)]


def training_step(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def compare(width, layers, calls, device):
    torch.manual_seed(0)
    # LayerNorm keeps the gradients of so deep a stack away from slow subnormal numbers.
    blocks = ((nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    wrappers = {
        "overlapped": DistributedDataParallel(copy.deepcopy(model)),
        "delayed": DistributedDataParallel(copy.deepcopy(model), delay_allreduce=True),
        "torch DDP": nn.parallel.DistributedDataParallel(model),
    }
    x = torch.randn(16, width, device=device)
    steps = {name: training_step(wrapper, x) for name, wrapper in wrappers.items()}
    timings = interleave(steps, device, calls=calls)
    if dist.get_rank() == 0:
        params = list(model.parameters())
        print(f"{sum(param.numel() for param in params):,} parameters in {len(params)} tensors")
        for name in ("overlapped", "delayed"):
            print(" ", timings.compare(name, "torch DDP"))


def run(rank, device, store):
    backend = "nccl" if device.type == "cuda" and torch.cuda.device_count() >= RANKS else "gloo"
    if backend == "nccl":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=RANKS)
    if rank == 0:
        print(f"{describe(device)}; {RANKS} ranks on {backend}")
    for model in MODELS:
        compare(*model, device)
    dist.barrier()
    dist.destroy_process_group()


def main():
    device = argument_parser(__doc__).parse_args().device
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(run, args=(device, store), nprocs=RANKS)


if __name__ == "__main__":
    main()
