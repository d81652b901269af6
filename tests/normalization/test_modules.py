import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat.normalization import (
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from tests.normalization.reference import SHAPE, assert_follows_reference, operands

CLASSES = [FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm]


def check(layer, x, dtype):
    for param, value in zip(layer.parameters(), operands(2, x.device)[1:], strict=False):
        param.data.copy_(value)
    output = layer(x)
    assert output.dtype == dtype
    centered = isinstance(layer, FusedLayerNorm)
    assert_follows_reference(output, [x, *layer.parameters()], centered=centered, eps=layer.eps)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("cls", CLASSES)
def test_values_and_gradients_follow_the_formula(device, cls, memory_efficient):
    for dtype in (torch.float64, torch.float32, torch.half, torch.bfloat16):
        layer = cls(SHAPE, 0.1, memory_efficient=memory_efficient).to(device, dtype)
        check(layer, operands(0, device, dtype)[0], dtype)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(
    ("cls", "dtype", "weight_dtype", "on_cpu", "on_cuda"),
    [
        (FusedLayerNorm, torch.half, torch.float32, torch.half, torch.half),
        (FusedLayerNorm, torch.float32, torch.half, torch.float32, torch.float32),
        (FusedLayerNorm, torch.half, None, torch.half, torch.half),
        (MixedFusedLayerNorm, torch.float32, torch.half, torch.half, torch.half),
        (FusedRMSNorm, torch.half, torch.float32, torch.float32, torch.half),
        (FusedRMSNorm, torch.float32, torch.half, torch.half, torch.float32),
        (FusedRMSNorm, torch.half, None, torch.float32, torch.half),
        (MixedFusedRMSNorm, torch.float32, torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ],
)
def test_output_dtypes(device, cls, dtype, weight_dtype, on_cpu, on_cuda, memory_efficient):
    options = {} if weight_dtype else {"elementwise_affine": False}
    layer = cls(SHAPE, memory_efficient=memory_efficient, **options).to(device, weight_dtype)
    check(layer, operands(0, device, dtype)[0], on_cpu if device == "cpu" else on_cuda)


def test_keys_and_attributes_are_those_of_apex():
    layer = FusedLayerNorm(4)
    assert_close(layer.state_dict(), {"weight": torch.ones(4), "bias": torch.zeros(4)})
    assert_close(FusedRMSNorm(4).state_dict(), {"weight": torch.ones(4)})
    assert (layer.normalized_shape, layer.eps) == (torch.Size([4]), 1e-5)
    assert not isinstance(layer, nn.LayerNorm)
    assert not hasattr(FusedRMSNorm(4), "bias")
    assert FusedLayerNorm(4, elementwise_affine=False).bias is None


@pytest.mark.parametrize("cls", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_mixed_layers_always_have_a_weight(cls):
    with pytest.warns(UserWarning, match="elementwise_affine"):
        assert cls(4, elementwise_affine=True).weight.shape == (4,)
    with pytest.raises(RuntimeError, match="elementwise_affine=False"):
        cls(4, elementwise_affine=False)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("cls", CLASSES)
def test_a_wrong_trailing_shape_is_refused(device, cls, memory_efficient):
    with pytest.raises(RuntimeError, match="normalized_shape"):
        cls(4, memory_efficient=memory_efficient).to(device)(torch.ones(4, 1, device=device))


@pytest.mark.parametrize("cls", CLASSES)
def test_a_layer_pickled_before_memory_efficient_existed_loads(cls):
    layer = cls(SHAPE)
    old = copy.copy(layer)
    del old.memory_efficient
    x = operands(0, "cpu")[0]
    assert_close(pickle.loads(pickle.dumps(old))(x), layer(x))
