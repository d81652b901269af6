"""A revlib network rebuilds its activations inside backward (needs `pip install revlib`).

Right: in every memory mode the recomputed convolutions run in fp16, as they did in forward,
and the gradients match an fp32 run.
"""

import revlib
import torch
from torch import nn

from apex_compat import amp


def build(mode):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv3d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(4)]
    body = revlib.ReversibleSequential(*blocks, memory_mode=mode)
    return nn.Sequential(nn.Conv3d(2, 8, 1), body, nn.Conv3d(8, 1, 1)), blocks


def flat_grads(params):
    return torch.cat([p.grad.float().flatten() for p in params])


torch.manual_seed(1)
x = torch.randn(2, 2, 4, 4, 4)
reference, _ = build(revlib.MemoryModes.no_savings)
reference(x).square().mean().backward()
expected = flat_grads(reference.parameters())

for level in ("O2", "O1"):
    for mode in revlib.MemoryModes:
        model, blocks = build(mode)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer = amp.initialize(
            model, optimizer, opt_level=level, loss_scale=128.0, verbosity=0
        )
        seen = []
        blocks[1][0].register_forward_hook(lambda _m, _i, out, seen=seen: seen.append(out.dtype))
        with amp.scale_loss(model(x).float().square().mean(), optimizer) as scaled:
            scaled.backward()
        calls = 1 if mode is revlib.MemoryModes.no_savings else 2
        assert seen == [torch.float16] * calls, (level, mode, seen)
        error = (flat_grads(amp.master_params(optimizer)) - expected).norm() / expected.norm()
        assert error < 5e-3, (level, mode, error)
