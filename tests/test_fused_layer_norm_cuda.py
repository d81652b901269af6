import pytest
import torch
from torch.testing import assert_close

from apex_compat import fused_layer_norm_cuda as extension
from tests.normalization.reference import SHAPE, operands, reference

# (forward, backward, number of parameters)
PAIRS = [
    ("forward", "backward", 0),
    ("forward_affine", "backward_affine", 2),
    ("forward_affine_mixed_dtypes", "backward_affine", 2),
    ("rms_forward", "rms_backward", 0),
    ("rms_forward_affine", "rms_backward_affine", 1),
    ("rms_forward_affine_mixed_dtypes", "rms_backward_affine", 1),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.half])
@pytest.mark.parametrize(("forward", "backward", "count"), PAIRS)
def test_both_halves_follow_the_formula(device, forward, backward, count, dtype):
    centered = "rms" not in forward
    wide = torch.promote_types(dtype, torch.float32)
    x, *params = tensors = operands(count, device, wide if "mixed" in forward else dtype, dtype)
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = reference(*doubles, centered=centered, eps=0.1)

    y, *statistics = getattr(extension, forward)(x, SHAPE, *params, 0.1)
    assert not y.requires_grad
    assert_close(y, expected.to(dtype))
    rows = doubles[0].reshape(8, -1)
    var = rows.var(1, correction=0) if centered else rows.square().mean(1)
    wanted = [rows.mean(1)] * centered + [(var + 0.1).rsqrt()]
    assert_close(statistics, [statistic.to(wide) for statistic in wanted])

    dy = torch.randn_like(y)
    wanted = torch.autograd.grad(expected, doubles, dy.double())
    from_input = getattr(extension, backward)(dy, *statistics, x, SHAPE, *params, 0.1)
    no_mean = [None] * centered + statistics[-1:]
    from_output = getattr(extension, backward)(dy, *no_mean, y, SHAPE, *params, 0.1, True)
    tolerance = 8 * torch.finfo(dtype).eps
    for grads in (from_input, from_output):
        actual = [grad.double() for grad in (grads if count else [grads])]
        assert_close(actual, wanted, rtol=tolerance, atol=tolerance)
    assert from_input[0].dtype == x.dtype


def test_layer_norm_needs_its_mean_unless_memory_efficient():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="memory_efficient=True"):
        extension.backward(x, None, torch.ones(2), x, [3], 1e-5)
