"""FusedMixedPrecisionLamb.reduced_precision_dtype is a plain attribute in apex, whose own test
sets it."""

import torch

from apex_compat.optimizers import FusedMixedPrecisionLamb

weight = torch.nn.Parameter(torch.ones(4, dtype=torch.half))
opt = FusedMixedPrecisionLamb([weight], lr=1e-4)
opt.reduced_precision_dtype = torch.half
for _ in range(20):
    weight.grad = torch.ones_like(weight)
    opt.step()
assert (weight < 1).all()
