"""A third-party op (as DCNv2's extension is) has fp32 kernels only.

Right: it trains unedited at O2 and O1, its neighbours still compute in fp16, BatchNorm sees each
batch once, and the gradients match fp32.
"""

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from apex_compat import amp


def require_float(*tensors):
    if any(t.dtype != torch.float32 for t in tensors):
        raise RuntimeError("expected scalar type Float but found Half")


class Modulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask, weight):
        require_float(x, mask, weight)
        ctx.save_for_backward(x, mask, weight)
        return x * mask * weight

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, mask, weight = ctx.saved_tensors
        require_float(grad, x, mask, weight)
        return (
            grad * mask * weight,
            grad * x * weight,
            (grad * x * mask).sum((0, 2, 3), keepdim=True),
        )


modulate = Modulate.apply


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4))
        self.mask = nn.Conv2d(4, 4, 1)
        self.weight = nn.Parameter(torch.rand(1, 4, 1, 1) + 0.5)
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        out = self.head(modulate(x, self.mask(x).sigmoid(), self.weight))
        self.head_dtype = out.dtype
        return out


reference = Net()
x = torch.randn(4, 3, 5, 5)
reference(x).square().mean().backward()
expected = torch.cat([p.grad.flatten() for p in reference.parameters()])
for level in ("O2", "O1"):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=level, loss_scale=128.0, verbosity=0
    )
    with amp.scale_loss(model(x).float().square().mean(), optimizer) as scaled:
        scaled.backward()
    assert model.head_dtype == torch.float16, level
    assert model.stem[1].num_batches_tracked == 1, level
    grads = torch.cat([p.grad.flatten() for p in amp.master_params(optimizer)])
    assert (grads - expected).norm() < 5e-3 * expected.norm(), level
