import pytest
import torch
from torch.testing import assert_close

from apex_compat.fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32

HALF, BFLOAT, FLOAT = torch.half, torch.bfloat16, torch.float


@pytest.mark.parametrize("leading", [(), (0,), (7,), (5, 3)])
@pytest.mark.parametrize(
    "dtypes",
    [
        (HALF, HALF, FLOAT),
        (BFLOAT, BFLOAT, FLOAT),
        (HALF, FLOAT, FLOAT),
        (HALF, BFLOAT, FLOAT),
        (FLOAT,) * 3,
        (HALF,) * 3,
        (BFLOAT,) * 3,
    ],
    ids=str,
)
def test_the_total_grows_by_the_product(device, leading, dtypes):
    torch.manual_seed(0)
    input = torch.randn(*leading, 8).to(device, dtypes[0])[..., ::2].requires_grad_()
    grad = torch.randn(*leading, 6).to(device, dtypes[1])
    buffer = torch.randn(30).to(device, dtypes[2])
    wanted = buffer.double()
    wanted[3:27] += (
        (grad.double()[..., None] * input.detach().double()[..., None, :]).view(-1, 24).sum(0)
    )
    add = wgrad_gemm_accum_fp32 if buffer.dtype is FLOAT else wgrad_gemm_accum_fp16
    with torch.autocast(device, BFLOAT):
        assert add(input, grad, buffer[3:27].view(6, 4)) is None
    assert_close(buffer, wanted.to(buffer.dtype))
    assert not buffer.requires_grad


def test_a_product_beyond_the_range_of_half_is_kept(device):
    values, total = torch.full((3, 1), 255.0, device=device).half(), torch.ones(1, 1, device=device)
    wgrad_gemm_accum_fp32(values, values, total)
    assert total.item() == 3 * 255**2 + 1


@pytest.mark.parametrize(
    ("add", "rows", "total", "says"),
    [
        (wgrad_gemm_accum_fp32, 3, torch.ones(4, 6), r"must have shape \[6, 4\]"),
        (wgrad_gemm_accum_fp32, 2, torch.ones(6, 4), "as many rows"),
        (wgrad_gemm_accum_fp32, 3, torch.ones(6, 4).half(), "total is torch.float16"),
        (wgrad_gemm_accum_fp16, 3, torch.ones(6, 4), "total is torch.float32"),
    ],
)
def test_a_wrong_argument_leaves_the_total(add, rows, total, says):
    with pytest.raises(ValueError, match=says):
        add(torch.ones(rows, 4), torch.ones(3, 6), total)
    assert (total == 1).all()
