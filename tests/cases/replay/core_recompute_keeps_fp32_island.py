"""A hand-written checkpoint recomputes a block that has a bare matmul and an fp32 island.

Right: at O1 each op is recomputed in the dtype it had in forward, so gradients equal those of
the same model without checkpointing, bit for bit.
"""

import torch
from torch import nn

from apex_compat import amp


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn = fn
        ctx.save_for_backward(x)
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            out = ctx.fn(x)
        out.backward(grad)
        return None, x.grad


recompute = Recompute.apply  # bound at import time, as libraries do


class Net(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.fast, self.exact = (nn.Linear(8, 8) for _ in range(3))
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)
        self.checkpointed = checkpointed
        self.seen = []

    def block(self, x):
        fast = self.fast(x)
        mixed = fast @ self.mix
        with torch.autocast(x.device.type, enabled=False):
            exact = self.exact(mixed.float())
        self.seen.append((fast.dtype, mixed.dtype, exact.dtype))
        return exact

    def forward(self, x):
        x = self.stem(x)
        return recompute(self.block, x) if self.checkpointed else self.block(x)


def gradients(checkpointed):
    model = Net(checkpointed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level="O1", loss_scale=128.0, verbosity=0
    )
    with amp.scale_loss(
        model(torch.linspace(-1, 1, 32).view(4, 8)).square().mean(), optimizer
    ) as scaled:
        scaled.backward()
    return model.seen, dict(model.named_parameters())


_, plain = gradients(False)
seen, recomputed = gradients(True)
assert seen == [(torch.float16, torch.float16, torch.float32)] * 2, seen
for name, param in plain.items():
    if name.startswith("exact"):  # fp32 products must not be rounded through fp16 in backward
        assert not torch.equal(
            recomputed[name].grad, (recomputed[name].grad * 128).half().float() / 128
        ), name
    assert torch.equal(param.grad, recomputed[name].grad), name
