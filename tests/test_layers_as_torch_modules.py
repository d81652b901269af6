"""Every layer can be copied, pickled, traced and compiled, and keeps its values and gradients."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_compat.contrib.group_norm import GroupNorm
from apex_compat.contrib.layer_norm import FastLayerNorm
from apex_compat.fused_dense import FusedDense, FusedDenseGeluDense
from apex_compat.mlp import MLP
from apex_compat.normalization import (
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from apex_compat.parallel import SyncBatchNorm
from apex_compat.reparameterization import apply_weight_norm
from tests import torchscript

SCRIPTABLE = {
    "layer_norm": lambda: FusedLayerNorm(4),
    "layer_norm_without_weights": lambda: FusedLayerNorm(4, elementwise_affine=False),
    "layer_norm_memory_efficient": lambda: MixedFusedLayerNorm(4, memory_efficient=True),
    "rms_norm": lambda: FusedRMSNorm(4),
    "rms_norm_without_weights": lambda: FusedRMSNorm(4, elementwise_affine=False),
    "rms_norm_memory_efficient": lambda: MixedFusedRMSNorm(4, memory_efficient=True),
    "fast_layer_norm": lambda: FastLayerNorm(4),
    "group_norm": lambda: GroupNorm(1, 4, act="silu"),
    "dense": lambda: FusedDense(4, 2, bias=False),
    "dense_gelu_dense": lambda: FusedDenseGeluDense(4, 3, 2),
}
LAYERS = SCRIPTABLE | {
    "mlp": lambda: MLP([4, 3, 2], activation="sigmoid"),
    "sync_batch_norm": lambda: SyncBatchNorm(4, channel_last=True),
    "weight_norm": lambda: apply_weight_norm(nn.Linear(4, 2)),
    "weight_norm_on_root": lambda: apply_weight_norm(
        nn.Sequential(nn.Linear(4, 2)), hook_child=False
    ),
}
CONVERSIONS = {
    "deepcopy": lambda layer, x: copy.deepcopy(layer),
    "pickle": lambda layer, x: pickle.loads(pickle.dumps(layer)),
    "trace": torchscript.trace,
    "compile": lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True),
}


def results(layer, x):
    output = layer(x)
    return output, torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])


def check(make, convert, device):
    torch.manual_seed(0)
    torch.compiler.reset()
    layer = make().to(device)
    x = torch.randn(5, 4, device=device, requires_grad=True)
    expected = results(layer, x)
    assert_close(results(convert(layer, torch.randn(3, 4, device=device)), x), expected)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning:apex_compat.*")
@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_converted_layer_gives_the_same_results(device, name, conversion):
    check(LAYERS[name], CONVERSIONS[conversion], device)


@pytest.mark.parametrize("name", SCRIPTABLE)
def test_a_scripted_layer_gives_the_same_results(device, name):
    check(SCRIPTABLE[name], lambda layer, x: torchscript.script(layer), device)
