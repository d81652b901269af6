"""Short runs whose checkpoints every later release must open.

``format_1.pt.xz`` was written by the first release, commit 40525a0, under torch 2.4. To add a later
format, run this file with that release first on ``PYTHONPATH``, and give it a new file's name.
"""

import copy
import functools
import io
import lzma
import sys
from pathlib import Path

import torch
from torch import nn

from apex_compat import amp, optimizers

LEVELS = ("O0", "O1", "O2", "O3", "O4", "O5")
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, momentum=0.5),
    "Adam": functools.partial(torch.optim.Adam, eps=1e-2),
    "FusedAdam": functools.partial(optimizers.FusedAdam, eps=1e-2),
    "FusedSGD": functools.partial(optimizers.FusedSGD, momentum=0.5),
    "FusedAdagrad": functools.partial(optimizers.FusedAdagrad, eps=1e-2),
    "FusedLAMB": functools.partial(optimizers.FusedLAMB, eps=1e-2),
    "FusedMixedPrecisionLamb": functools.partial(optimizers.FusedMixedPrecisionLamb, eps=1e-2),
    "FusedNovoGrad": optimizers.FusedNovoGrad,
}


def build(level, name, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 1))
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.05)
    return amp.initialize(model, optimizer, opt_level=level, max_loss_scale=256, verbosity=0)


def train(model, optimizer):
    """Two steps. Returns what the optimizer then holds."""
    x = torch.arange(8.0).view(4, 2).sin()
    for _ in range(2):
        optimizer.zero_grad()
        with amp.scale_loss((model(x) - x[:, :1]).square().mean(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    return [param.detach().clone() for param in amp.master_params(optimizer)]


def record(level, name):
    model, optimizer = build(level, name, seed=0)
    held = train(model, optimizer)
    states = [model.state_dict(), optimizer.state_dict(), amp.state_dict()]
    stored = copy.deepcopy({"states": states, "objects": (model, optimizer), "held": held})
    return stored | {"later": train(model, optimizer)}


if __name__ == "__main__":
    file = io.BytesIO()
    torch.save(
        {(level, name): record(level, name) for level in LEVELS for name in OPTIMIZERS}, file
    )
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
