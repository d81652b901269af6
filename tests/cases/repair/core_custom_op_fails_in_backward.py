"""A third-party op casts its weight in forward but saves the fp32 original, and its backward
kernel wants one dtype throughout. Right: it trains unedited at O1, with fp32-accurate gradients.
"""

import torch
from torch import nn

from apex_compat import amp


def backward_kernel(grad, x, weight):
    if weight.dtype != grad.dtype or x.dtype != grad.dtype:
        raise RuntimeError("expected scalar type Half but found Float")
    return grad * weight, (grad * x).sum((0, 2, 3, 4), keepdim=True)


class ChannelScale(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight.to(x.dtype)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return backward_kernel(grad, *ctx.saved_tensors)


channel_scale = ChannelScale.apply


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv3d(2, 4, 1)
        self.weight = nn.Parameter(torch.rand(1, 4, 1, 1, 1) + 0.5)

    def forward(self, x):
        return channel_scale(self.conv(x), self.weight)


reference, model = Net(), Net()
x = torch.randn(2, 2, 3, 3, 3)
reference(x).square().mean().backward()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1", loss_scale=128.0, verbosity=0)
for _ in range(2):
    optimizer.zero_grad()
    with amp.scale_loss(model(x).float().square().mean(), optimizer) as scaled:
        scaled.backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert (got.grad - want.grad).norm() < 5e-3 * want.grad.norm()
