import pytest
import torch
from torch import nn

from apex_compat.contrib.group_norm import GroupNorm
from tests.ops.reference import DTYPES, assert_agree, leaves, results


def definition(x, weight, bias, silu):
    groups = x.reshape(len(x), 2, -1)
    normal = (groups - groups.mean(2, True)) / (groups.var(2, False, True) + 1e-5).sqrt()
    y = normal.view(x.shape) * weight[:, None, None] + bias[:, None, None]
    return y * y.sigmoid() if silu else y


@pytest.mark.parametrize("act", [None, "", "SiLU", "swish"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients_in_the_inputs_dtype_and_format(device, dtype, act):
    torch.manual_seed(0)
    layer = GroupNorm(2, 6, act=act, device=device, dtype=dtype if act == "swish" else None)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.randn(6).bfloat16())
    layout = torch.channels_last if act else torch.contiguous_format
    x = (20 + torch.randn(2, 6, 3, 5)).to(device, dtype, memory_format=layout).requires_grad_()
    tensors = [x, *layer.parameters()]
    with torch.autocast(device, torch.bfloat16, enabled=act == "SiLU"):
        got = results(lambda x, *_: layer(x), tensors)
    assert got[0].dtype == dtype and got[0].is_contiguous(memory_format=layout)
    wanted = results(lambda *t: definition(*t, act), leaves(tensors, "cpu", torch.double))
    # The mean of 20 costs fp32 some digits, and the parameters are fp32 beside an fp64 input.
    assert_agree(got, wanted, dtype if dtype.itemsize == 2 else torch.half)


def test_its_state_is_that_of_torchs_layer():
    assert GroupNorm(2, 6).load_state_dict(nn.GroupNorm(2, 6).state_dict()) == ([], [])
    x, bare = torch.randn(2, 6, 3), GroupNorm(2, 6, affine=False)
    assert not bare.state_dict()
    torch.testing.assert_close(bare(x), nn.GroupNorm(2, 6, affine=False)(x))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: GroupNorm(4, 6), "must be a multiple"),
        (lambda: GroupNorm(2, 6, act="relu"), "act is 'relu'"),
        (lambda: GroupNorm(2, 6)(torch.zeros(2, 3, 3, 6)), r"must be \[batch, 6"),
        (lambda: GroupNorm(2, 6)(torch.zeros(2, 6).long()), "floating input"),
    ],
)
def test_a_wrong_argument_is_named(call, says):
    with pytest.raises(ValueError, match=says):
        call()
