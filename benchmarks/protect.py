"""What ``protect`` adds to a healthy torch.amp step, after its first."""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import apex_compat
from benchmarks.models import MODELS, bert
from benchmarks.step import stack
from benchmarks.timing import argument_parser, describe


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))


class WithSwish(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = Swish.apply(layer(x))
        return x


class Checkpointed(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


CASES = {
    **MODELS,
    "BERT-shaped, checkpointed": (lambda: Checkpointed(*bert()), (2, 16, 128)),
    "80 x (Linear(8, 8), Tanh)": (lambda: stack(80, 8, torch.device("cpu")), (4, 8)),
    "the same, with a Function": (
        lambda: WithSwish(*stack(80, 8, torch.device("cpu"))[::2]),
        (4, 8),
    ),
}


def training_step(model: nn.Module, x: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    scaler = torch.amp.GradScaler(x.device.type, init_scale=1.0)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def typical(step: Callable[[], None], protected: bool) -> float:
    """The median of several steps, without the first ones, which are watched or run cold."""
    times = []
    with apex_compat.protect() if protected else contextlib.nullcontext():
        for _ in range(12):
            start = time.process_time()
            step()
            times.append(time.process_time() - start)
    return statistics.median(times[4:])


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    print(describe(device))
    for name, (make, shape) in CASES.items():
        if device.type == "cpu" and name == "ResNet-50":
            continue  # half convolutions would take all of the time
        step = training_step(make().to(device), torch.randn(shape, device=device))
        rounds = [(typical(step, False), typical(step, True)) for _ in range(25)]
        extra = statistics.median(protected / plain for plain, protected in rounds) - 1
        print(f"{name:<30}{statistics.median(rounds)[0] * 1e3:8.2f} ms {extra:+8.1%}")


if __name__ == "__main__":
    main()
