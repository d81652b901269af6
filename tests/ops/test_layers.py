"""The modules, and the entry points of the original extensions."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apex_compat import ops
from apex_compat.ops import dcn_v2_ext, dcn_v2_func, depthwise_ext

from .reference import Deform, Depthwise, assert_agree, expected, leaves, results

DEFORM = Deform(kernel=(3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
GEOMETRY = (3, 2, 2, 1, 1, 2, 1, 2, 2)
DEPTHWISE = Depthwise(kernel=(1, 3, 2), stride=(2, 1, 1), padding=(0, 1, 2), dilation=(1, 1, 2))


def shapes(layer):
    return {key: tuple(value.shape) for key, value in layer.state_dict().items()}


def test_dcn_has_the_original_keys_and_draws():
    layer = ops.DCN(4, 6, (3, 2), 1, 1, deformable_groups=2)
    assert shapes(layer) == {
        "weight": (6, 4, 3, 2),
        "bias": (6,),
        "conv_offset_mask.weight": (36, 4, 3, 2),
        "conv_offset_mask.bias": (36,),
    }
    torch.manual_seed(0)
    bound = 1 / math.sqrt(4 * 6)
    assert torch.equal(layer.weight, torch.empty(6, 4, 3, 2).uniform_(-bound, bound))
    assert not any(parameter.any() for parameter in list(layer.parameters())[1:])
    assert (layer.stride, layer.padding, layer.dilation) == ((1, 1),) * 3


def test_depthwise_has_the_original_keys_and_draws():
    layer = ops.DepthwiseConv3d(4, 8, (1, 3, 2), groups=4)
    assert shapes(layer) == {"weight": (8, 1, 1, 3, 2), "bias": (8,)}
    torch.manual_seed(0)
    bound = 1 / math.sqrt(4 * 6)
    assert torch.equal(layer.weight, torch.empty(8, 1, 1, 3, 2).uniform_(-bound, bound))
    assert not layer.bias.any()
    assert (layer.stride, layer.padding, layer.with_bias) == ((1, 1, 1), (0, 0, 0), True)


def test_dcn_reads_offset_pairs_and_then_the_mask_at_any_dilation(device):
    layer = ops.DCN(4, 3, DEFORM.kernel, *DEFORM.window, 2).double()
    nn.init.normal_(layer.conv_offset_mask.weight, std=0.3)
    x = torch.randn(2, 4, 5, 6, dtype=torch.double)
    maps = F.conv2d(x, layer.conv_offset_mask.weight, None, *DEFORM.window)
    wanted = DEFORM.reference(x, maps[:, :24], maps[:, 24:].sigmoid(), layer.weight, layer.bias)
    torch.testing.assert_close(layer.to(device)(x.to(device)).cpu(), wanted)


def test_dcnv2_and_the_function_of_pytorch_0_4_take_the_offset_from_the_caller(device):
    tensors = leaves(DEFORM.tensors(), device)
    layer = ops.DCNv2(4, 3, DEFORM.kernel, *DEFORM.window, 2).to(device)
    layer.load_state_dict({"weight": tensors[3], "bias": tensors[4]})
    wanted = expected(DEFORM, tensors)
    assert_agree([layer(*tensors[:3])], wanted[:1], torch.float)
    assert_agree(
        results(dcn_v2_func.DCNv2Function(*DEFORM.window, 2), tensors), wanted, torch.float
    )


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_depthwise_runs_without_a_bias(device, batch):
    layer = ops.DepthwiseConv3d(3, 6, DEPTHWISE.kernel, *DEPTHWISE.window, 3, bias=False).to(device)
    x = torch.randn(*batch, 3, 3, 4, 5, device=device)
    wanted = DEPTHWISE.reference(x.double(), layer.weight.double())
    assert list(layer.state_dict()) == ["weight"]
    assert_agree([layer(x), DEPTHWISE.ours(x, layer.weight, torch.empty(0))], [wanted] * 2, x.dtype)


def test_layers_survive_copying_and_pickling():
    layers = ops.DCN(2, 2, 3, 1, 1), ops.DepthwiseConv3d(2, 2, 1, groups=2)
    model, x = nn.Sequential(*layers), torch.randn(2, 2, 4, 4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
        assert "deformable_groups=1" in repr(twin)


def test_the_dcn_extension_keeps_its_orders_and_ignores_autocast(device):
    tensors = input, offset, mask, weight, bias = leaves(DEFORM.tensors(), device)
    arguments = (input, weight, bias, offset, mask)
    with torch.autocast(device):
        output = dcn_v2_ext.dcn_v2_forward(*arguments, *GEOMETRY)
        gradients = dcn_v2_ext.dcn_v2_backward(*arguments, output, *GEOMETRY)
    assert not any(result.requires_grad for result in (output, *gradients))
    wanted = results(DEFORM.reference, leaves(tensors, "cpu", torch.double), output)
    assert_agree([output, *gradients], wanted, torch.float)
    assert torch.equal(torch.ops.custom.dcn_v2(*arguments, *GEOMETRY), output)


def test_the_dcn_extension_checks_what_it_is_told():
    input, offset, mask, weight, bias = DEFORM.tensors()
    arguments = (input, weight, bias, offset, mask)
    with pytest.raises(RuntimeError, match=r"weight .* must have shape \[3, 4, 3, 3\]"):
        dcn_v2_ext.dcn_v2_forward(*arguments, 3, 3, *GEOMETRY[2:])
    with pytest.raises(RuntimeError, match=r"grad_output .* must have shape \[2, 3, 3, 8\]"):
        dcn_v2_ext.dcn_v2_backward(*arguments, input, *GEOMETRY)
    with pytest.raises(TypeError, match="8 numbers follow the tensors, but 9 must"):
        dcn_v2_ext.dcn_v2_forward(*arguments, *GEOMETRY[1:])


@pytest.mark.parametrize("mask", [(True, True, True), (False, False, True), (True, False, False)])
@pytest.mark.parametrize("sample", [0, slice(None)], ids=["unbatched", "batched"])
def test_the_depthwise_extension_takes_half_beside_fp32(device, sample, mask):
    input, weight, bias = (tensor.to(device) for tensor in DEPTHWISE.tensors())
    input, geometry = input[sample].half(), (DEPTHWISE.kernel, *DEPTHWISE.window)
    output = depthwise_ext.conv_depthwise3d_cuda(input, weight, geometry[0], bias, *geometry[1:])
    found = depthwise_ext.conv_depthwise3d_backward_cuda(output, input, weight, *geometry, mask)
    assert tuple(gradient is not None for gradient in found) == mask
    wanted = results(
        DEPTHWISE.reference, leaves([input, weight, bias], "cpu", torch.double), output
    )
    for ours, theirs in zip([output, *found], wanted, strict=True):
        if ours is not None:
            assert_agree([ours], [theirs], torch.half)
