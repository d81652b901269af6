"""20,000 steps with injected overflows. Fails if memory grows."""

import gc
import math
import resource
import sys

import torch
from torch import nn

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from benchmarks.timing import argument_parser, describe

STEPS, EVERY, OVERFLOW_EVERY = 20_000, 4_000, 97
ALLOWED_GROWTH = 2 * 2**20


def memory(device: torch.device) -> tuple[int, int]:
    """Peak bytes of the process and the device together, and the count of Python objects."""
    gc.collect()
    objects = len(gc.get_objects())  # first, since listing them takes memory too
    unit = 1 if sys.platform == "darwin" else 1024
    held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if device.type == "cuda":
        held += torch.cuda.max_memory_allocated(device)
    return held, objects


def soak(level: str, make: type[torch.optim.Optimizer], device: torch.device) -> int:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = make(model.to(device).parameters(), lr=1e-3)
    amp.initialize(model, optimizer, opt_level=level, min_loss_scale=64, verbosity=0)
    samples = []
    for step in range(1, STEPS + 1):
        x = torch.randn(16, 16, device=device)
        fault = 1e6 if step % OVERFLOW_EVERY == 0 else 1
        optimizer.zero_grad()
        loss = (model(x * fault) - x[:, :1]).square().mean()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        if step % EVERY == 0:
            held, objects = memory(device)
            samples.append(held)
            print(
                f"{level} {make.__name__:<10} step {step:6d}  loss {loss.item():.4f}  "
                f"{held / 2**20:7.1f} MiB  {objects} objects",
                flush=True,
            )
    if not math.isfinite(loss.item()):
        sys.exit("Training diverged.")
    return samples[-1] - samples[0]


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    print(describe(device))
    growth = max(soak("O2", FusedAdam, device), soak("O1", torch.optim.AdamW, device))
    print(f"{amp.report().skipped_steps} steps skipped; memory grew by {growth / 2**20:.1f} MiB")
    if growth > ALLOWED_GROWTH:
        sys.exit("Memory is not flat.")


if __name__ == "__main__":
    main()
