import importlib
import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.normalization.reference import SHAPE, assert_follows_reference, operands, reference

norms = importlib.import_module("apex_compat.normalization.fused_layer_norm")

# name: (number of parameters, centered, whether the output has the weight's dtype)
FUNCTIONS = {
    "fused_layer_norm": (0, True, False),
    "fused_layer_norm_affine": (2, True, False),
    "mixed_dtype_fused_layer_norm_affine": (2, True, True),
    "fused_rms_norm": (0, False, False),
    "fused_rms_norm_affine": (1, False, False),
    "mixed_dtype_fused_rms_norm_affine": (1, False, True),
}
AUTOGRAD = {
    "FusedLayerNormFunction": (0, True, False),
    "FusedLayerNormAffineFunction": (2, True, False),
    "FusedLayerNormAffineMixedDtypesFunction": (2, True, True),
    "FusedRMSNormFunction": (0, False, False),
    "FusedRMSNormAffineFunction": (1, False, False),
    "FusedRMSNormAffineMixedDtypesFunction": (1, False, True),
}
DTYPES = [
    (torch.float64, torch.float64),
    (torch.float32, torch.float32),
    (torch.half, torch.half),
    (torch.bfloat16, torch.bfloat16),
    (torch.float32, torch.half),
    (torch.half, torch.float32),
]


@pytest.mark.parametrize("memory_efficient", [(), (True,)])
@pytest.mark.parametrize("name", FUNCTIONS | AUTOGRAD)
def test_values_gradients_and_dtypes(device, name, memory_efficient):
    count, centered, mixed = (FUNCTIONS | AUTOGRAD)[name]
    function = getattr(norms, name).apply if name in AUTOGRAD else getattr(norms, name)
    for dtype, weight_dtype in DTYPES:
        tensors = operands(count, device, dtype, weight_dtype)
        output = function(*tensors, SHAPE, 0.1, *memory_efficient)
        assert output.dtype == (weight_dtype if mixed else dtype)
        assert_follows_reference(output, tensors, centered=centered, eps=0.1)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_sets_the_dtype_without_overflowing_the_input(device, name, memory_efficient):
    count, centered, _ = FUNCTIONS[name]
    for dtype, scale in [(torch.half, 1000), (torch.float32, 1e6)]:
        x, *params = operands(count, device, dtype, torch.float32)
        tensors = [x * scale, *params]
        with torch.autocast(device, torch.half):
            output = getattr(norms, name)(*tensors, SHAPE, memory_efficient=memory_efficient)
        assert output.dtype == torch.half
        assert_follows_reference(output, tensors, centered=centered, eps=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_memory_efficient_saves_the_output_in_place_of_the_input(device, name):
    tensors = operands(FUNCTIONS[name][0], device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = getattr(norms, name)(*tensors, SHAPE, memory_efficient=True)
    assert [t.data_ptr() for t in saved if t.numel() == output.numel()] == [output.data_ptr()]


def test_memory_efficient_gradients_are_finite_where_the_weight_is_zero(device):
    x, weight, bias = operands(2, device)
    norms.fused_layer_norm_affine(x, weight * 0, bias, SHAPE, 1e-5, True).sum().backward()
    assert weight.grad.isfinite().all()
    assert not x.grad.any()


@pytest.mark.parametrize("name", AUTOGRAD)
def test_an_empty_batch_has_zero_parameter_gradients(device, name):
    x, *params = operands(AUTOGRAD[name][0], device)
    getattr(norms, name).apply(x[:0], *params, SHAPE, 1e-5).sum().backward()
    assert not any(tensor.grad.any() for tensor in (x, *params))


def test_the_older_call_forms_give_the_same_values(device):
    x, weight, bias = tensors = operands(2, device)
    built = pickle.loads(pickle.dumps(norms.FusedLayerNormAffineFunction(SHAPE, eps=0.1)))
    for output in (built(*tensors), norms.fused_layer_norm_affine(x, SHAPE, weight, bias, 0.1)):
        assert_follows_reference(output, tensors, centered=True, eps=0.1)
    assert_follows_reference(norms.FusedLayerNormFunction(SHAPE)(x), [x], centered=True, eps=1e-6)


def test_a_script_may_wrap_forward_and_backward_in_a_subclass(device):
    base = norms.FusedLayerNormAffineFunction

    class InFloat(base):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device, cast_inputs=torch.float32)
        def forward(*args):
            return base.forward(*args)

        @staticmethod
        @torch.amp.custom_bwd(device_type=device)
        def backward(*args):
            return base.backward(*args)

    tensors = operands(2, device, torch.half, torch.float32)
    with torch.autocast(device, torch.half):
        output = InFloat.apply(*tensors, SHAPE, 0.1)
    assert output.dtype == torch.float32
    assert_follows_reference(output, tensors, centered=True, eps=0.1)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "expected"),
    [
        (torch.float32, torch.half, torch.half),
        (torch.half, torch.float32, torch.float32),
        (torch.half, None, torch.float32),
        (torch.float64, torch.float64, torch.float64),
    ],
)
def test_manual_rms_norm_is_narrow_only_for_a_narrow_weight(device, dtype, weight_dtype, expected):
    x, weight = operands(1, device, dtype, weight_dtype)
    weight = weight if weight_dtype else None
    output = norms.manual_rms_norm(x, SHAPE, weight, 0.1)
    assert_close(output, reference(x.double(), weight, centered=False, eps=0.1).to(expected))
