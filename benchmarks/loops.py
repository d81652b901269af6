"""One training step, written for amp, for torch.amp, and with no mixed-precision upkeep at all."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from apex_compat import amp
from apex_compat.optimizers import FusedAdam

Step = Callable[[], None]
LR = 1e-5
#: Low enough that no contender skips a step.
SCALE = 64.0


class Recipe(NamedTuple):
    """How a script trains. torch.amp's peer of FusedAdam is ``AdamW(fused=True)``."""

    optimizer: str
    clip: bool
    materialize_master_grads: bool = True

    def __str__(self) -> str:
        option = ", materialize_master_grads=False" * (not self.materialize_master_grads)
        return self.optimizer + " and clipping" * self.clip + option

    def build(self, params: Iterable[Tensor], ours: bool) -> torch.optim.Optimizer:
        if self.optimizer == "SGD":
            return torch.optim.SGD(params, LR, momentum=0.9, weight_decay=1e-4)
        if self.optimizer == "AdamW":
            return torch.optim.AdamW(params, LR)
        if not ours:
            return torch.optim.AdamW(params, LR, fused=True)
        materialize = self.materialize_master_grads
        return FusedAdam(params, LR, weight_decay=0.01, materialize_master_grads=materialize)


def loss_of(output: Tensor) -> Tensor:
    squares = output.float().square()
    return squares.mean() if squares.numel() else squares.sum()


def our_step(model: nn.Module, x: Tensor, recipe: Recipe, level: str) -> Step:
    optimizer = recipe.build(model.parameters(), ours=True)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=SCALE, verbosity=0)

    def step() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(loss_of(model(x)), optimizer) as scaled:
            scaled.backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()

    return step


def peer_step(model: nn.Module, x: Tensor, recipe: Recipe) -> tuple[Step, torch.amp.GradScaler]:
    optimizer = recipe.build(model.parameters(), ours=False)
    scaler = torch.amp.GradScaler(x.device.type, init_scale=SCALE)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            output = model(x)
        scaler.scale(loss_of(output)).backward()
        if recipe.clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step, scaler


def bare_step(model: nn.Module, x: Tensor, recipe: Recipe) -> Step:
    """The limit for O2: a half model, and masters whose gradients are ready made.

    It has no wrappers, unscales nothing and copies nothing back, so it does not train.
    """
    params = list(model.parameters())
    masters = [param.detach().clone().requires_grad_() for param in params]
    for master in masters:
        master.grad = torch.ones_like(master)
    for module in model.half().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.float()
    optimizer = recipe.build(masters, ours=True)

    def step() -> None:
        for param in params:
            param.grad = None
        (loss_of(model(x.half())) * SCALE).backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()

    return step
