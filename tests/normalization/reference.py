"""The norms from their formulas, in fp64."""

import torch
from torch.testing import assert_close

SHAPE = (3, 5)


def reference(x, weight=None, bias=None, *, centered, eps, dims=(-2, -1)):
    x = x - x.mean(dims, keepdim=True) if centered else x
    y = x / (x.square().mean(dims, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def operands(count, device, dtype=torch.float32, weight_dtype=None):
    """A strided input and ``count`` parameters. Weights of both signs stay away from zero."""
    torch.manual_seed(0)
    x = (torch.randn(4, 2, *SHAPE) + 0.5).to(device, dtype).transpose(0, 1)
    params = [(torch.rand(SHAPE) + 0.5) * torch.randn(SHAPE).sign() for _ in range(count)]
    params = [param.to(device, weight_dtype or dtype) for param in params]
    return [tensor.requires_grad_() for tensor in (x, *params)]


def assert_follows_reference(output, tensors, **options):
    """Check ``output`` and its gradients, to the precision of the narrowest dtype involved."""
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = reference(*doubles, **options)
    grad = torch.randn_like(output)
    actual = [output, *torch.autograd.grad(output, tensors, grad)]
    wanted = [expected, *torch.autograd.grad(expected, doubles, grad.double())]
    tolerance = 8 * max(torch.finfo(tensor.dtype).eps for tensor in actual)
    assert_close([tensor.double() for tensor in actual], wanted, rtol=tolerance, atol=tolerance)
