import pytest
import torch

from apex_compat.contrib.layer_norm import FastLayerNorm
from apex_compat.contrib.layer_norm.layer_norm import FastLayerNormFN
from tests.normalization.reference import assert_follows_reference, operands


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_the_last_dimension_is_normalized_in_the_dtype_of_the_weight(
    device, dtype, memory_efficient
):
    x, weight, bias = operands(2, device)
    layer = FastLayerNorm(5, 0.1, memory_efficient).to(device, dtype)
    layer.load_state_dict({"weight": weight[0], "bias": bias[0]})
    tensors = [x, layer.weight, layer.bias]
    for output in (layer(x), FastLayerNormFN.apply(*tensors, layer.epsilon, memory_efficient)):
        assert output.dtype == dtype
        assert_follows_reference(output, tensors, centered=True, eps=0.1, dims=-1)


def test_autocast_sets_the_dtype(device):
    with torch.autocast(device, torch.bfloat16):
        output = FastLayerNorm(2).to(device)(torch.tensor([1.0, 3.0], device=device))
    assert (output.dtype, output.tolist()) == (torch.bfloat16, [-1, 1])
