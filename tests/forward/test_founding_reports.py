"""The five reports that define the project, each written with apex and with torch.cuda.amp."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import apex_compat
from apex_compat import amp
from tests.training import backward, flat_grads, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat", "ignore:.*is deprecated")


def extension(function, *tensors, dtype=None):
    """Calls a function as an extension would: unseen by modes and autocast, on one dtype."""
    for tensor in tensors:
        if tensor.dtype != (dtype or tensors[0].dtype):
            raise RuntimeError("expected scalar type Float but found Half")
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return function(*tensors)


def reversible():
    revlib = pytest.importorskip("revlib")
    blocks = [nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh()) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, 4, 1), revlib.ReversibleSequential(*blocks))
    return model, list(model.parameters())


class Planned(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.edges = {index: {"module": layer} for index, layer in enumerate(layers)}

    def forward(self, x):
        for edge in self.edges.values():
            x = checkpoint(edge["module"], x, use_reentrant=True)
        return x


def planned():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 1))
    return Planned(layers), list(layers.parameters())


class SavesFloatWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return extension(torch.mul, x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx, grad):
        return extension(scale_backward, grad, *ctx.saved_tensors)


class FloatOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return extension(torch.mul, x, weight, dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return extension(scale_backward, grad, *ctx.saved_tensors, dtype=torch.float32)


def scale_backward(grad, x, weight):
    return grad * weight, (grad * x).sum((0, 2, 3), keepdim=True)


class Scale(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.rand(1, 4, 1, 1) + 0.5)

    def forward(self, x):
        return self.function.apply(x, self.weight)


def around(function):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Scale(function), nn.Conv2d(4, 2, 1))
    return model, list(model.parameters())


class ConvGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv2d(3, 1, 1), nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.conv(x)[:, 0], torch.zeros(1, len(x), 4, device=x.device))[0]


REPORTS = {
    "reversible network": reversible,
    "checkpoint planner": planned,
    "fp32 weight in backward": lambda: around(SavesFloatWeight),
    "fp32 kernels only": lambda: around(FloatOnly),
    "convolution into GRU": lambda: (model := ConvGRU(), list(model.parameters())),
}


def gradients(report, written_with, device):
    """Those of three steps of training."""
    torch.manual_seed(0)
    x = torch.randn(4, 3, 4, 4).to(device).requires_grad_()
    with torch.device(device):
        model, params = REPORTS[report]()
    optimizer, steps = torch.optim.SGD(params, lr=0.05), []
    if written_with in ("O1", "O2"):
        amp.initialize(model, optimizer, opt_level=written_with, loss_scale=128, verbosity=0)
    native = written_with == "torch.amp"
    scaler = torch.amp.GradScaler(device, init_scale=128.0, enabled=native)
    for _ in range(3):
        optimizer.zero_grad()
        if device == "cuda":
            autocast = torch.cuda.amp.autocast(native)
        else:
            autocast = torch.autocast("cpu", torch.float16, native)
        with autocast:
            loss = (model(x).float() - 1).square().mean()
        if written_with in ("O1", "O2"):
            backward(loss, optimizer)
        else:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
        steps.append(flat_grads(amp.master_params(optimizer)))
        scaler.step(optimizer)
        scaler.update()
    return torch.cat(steps)


@pytest.mark.parametrize("written_with", ["O1", "O2", "torch.amp"])
@pytest.mark.parametrize("report", REPORTS)
def test_it_trains_with_the_gradients_of_fp32(report, written_with, device):
    expected = gradients(report, "fp32", device)
    with apex_compat.protect():
        got = gradients(report, written_with, device)
    assert 0 < relative_error(got, expected) < 5e-3


@pytest.mark.parametrize(
    "report", ["reversible network", "fp32 weight in backward", "fp32 kernels only"]
)
@pytest.mark.gpu
def test_without_protection_torch_amp_fails(report):
    with pytest.raises(RuntimeError, match="Half"):
        gradients(report, "torch.amp", "cuda")
