"""The extensions whose callers allocate the results."""

import re

import pytest
import torch

from apex_compat import _kernels, ops
from apex_compat.ops import deform_conv_cuda, deform_conv_ext, deform_pool_cuda, maskrcnn_ext

from .reference import Grouped, assert_agree, expected, leaves, results
from .test_pooling import ROIS, by_loops, tensors_for

# The dtype of the activations, and that of the weights.
MIXES = pytest.mark.parametrize(
    ("dtype", "of_weights"),
    [(torch.half, torch.float), (torch.bfloat16,) * 2, (torch.float,) * 2, (torch.double,) * 2],
    ids=str,
)
SPARE = torch.empty(0)


def lopsided(**options):
    """No two axes agree, so that a swap of height and width shows."""
    return Grouped(
        (7, 9), (3, 2), (1, 2), (2, 0), (1, 3), groups=2, per_group=3, weight_groups=3, **options
    )


def numbers(case, order):
    pairs = (case.kernel, *case.window)
    return *(n for pair in pairs for n in pair[::order]), case.weight_groups, case.groups


def arranged(case, device, dtype, of_weights):
    tensors = case.tensors()
    count = 2 + case.masked
    return leaves(tensors[:count], device, dtype) + leaves(tensors[count:], device, of_weights)


def output_and_grad(case, input, weight):
    shape = (case.batch, len(weight), *case.output_size)
    grad = torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return input.new_full(shape, torch.nan), grad.to(input)


def test_the_older_names_and_those_of_maskrcnn_are_the_same_functions():
    for name in deform_conv_cuda.__all__:
        newer = name.replace("_cuda", "")
        assert getattr(deform_conv_cuda, name) is getattr(deform_conv_ext, newer)
        assert getattr(maskrcnn_ext, newer) is getattr(deform_conv_ext, newer)
    for name in deform_pool_cuda.__all__:
        assert getattr(maskrcnn_ext, name.replace("_cuda", "")) is getattr(deform_pool_cuda, name)


@MIXES
def test_the_plain_functions_put_width_first(device, dtype, of_weights):
    case = lopsided(bias=False)
    input, offset, weight = tensors = arranged(case, device, dtype, of_weights)
    output, grad = output_and_grad(case, input, weight)
    d_input, d_offset, d_weight = (
        torch.zeros_like(input),
        torch.zeros_like(offset),
        torch.ones_like(weight),
    )
    geometry, ext = numbers(case, -1), deform_conv_ext
    with torch.autocast(device, torch.bfloat16):
        returned = [
            ext.deform_conv_forward(input, weight, offset, output, SPARE, SPARE, *geometry, 2),
            ext.deform_conv_backward_input(
                input, offset, grad, d_input, d_offset, weight, SPARE, *geometry, 2
            ),
            ext.deform_conv_backward_parameters(
                input, offset, grad, d_weight, SPARE, SPARE, *geometry, 0.5, 2
            ),
        ]
    *wanted, of_weight = expected(case, tensors)
    assert returned == [1, 1, 1] and not output.requires_grad
    assert_agree([output, d_input, d_offset, d_weight], [*wanted, 1 + of_weight / 2], dtype)


@MIXES
@pytest.mark.parametrize("bias", [False, True])
def test_the_modulated_functions_put_height_first(device, dtype, of_weights, bias):
    case = lopsided(masked=True, bias=bias)
    tensors = arranged(case, device, dtype, of_weights)
    input, offset, mask, weight, values = [*tensors, tensors[0].new_full([1], torch.nan)][:5]
    output, grad = output_and_grad(case, input, weight)
    d_input, d_offset, d_mask = map(torch.zeros_like, (input, offset, mask))
    d_weight, d_bias = torch.ones_like(weight), torch.ones_like(values)
    given, geometry = (input, weight, values, SPARE, offset, mask), (*numbers(case, 1), bias)
    deform_conv_ext.modulated_deform_conv_forward(*given, output, SPARE, *geometry)
    deform_conv_ext.modulated_deform_conv_backward(
        *given, SPARE, d_input, d_weight, d_bias, d_offset, d_mask, grad, *geometry
    )
    wanted = expected(case, tensors)
    sums = [1 + wanted[4], 1 + wanted[5] if bias else torch.ones(1)]
    assert_agree([output, d_input, d_offset, d_mask, d_weight, d_bias], wanted[:4] + sums, dtype)


def test_an_empty_batch_adds_nothing(device):
    case = lopsided(bias=False, batch=0)
    input, offset, weight = arranged(case, device, torch.half, torch.float)
    (output, grad), d_weight = output_and_grad(case, input, weight), torch.ones_like(weight)
    geometry = numbers(case, -1)
    deform_conv_ext.deform_conv_forward(input, weight, offset, output, SPARE, SPARE, *geometry, 0)
    deform_conv_ext.deform_conv_backward_parameters(
        input, offset, grad, d_weight, SPARE, SPARE, *geometry, 1, 0
    )
    assert (d_weight == 1).all()


@pytest.mark.parametrize(
    ("name", "change", "says"),
    [
        ("grad_mask", lambda t: t[:, 1:], "grad_mask has shape"),
        ("grad_mask", lambda t: t[:1].expand_as(t), "grad_mask is an expanded tensor"),
        ("grad_bias", lambda t: t.long(), "grad_bias is torch.int64"),
        ("grad_output", lambda t: t[..., 1:], "grad_output has shape"),
        ("output", lambda t: t[:1], "output has shape"),
        ("offset", lambda t: t[:, 2:], "offset has shape"),
        ("weight", lambda t: t.mT, "it ends in the kernel size"),
        ("weight", lambda t: t[:, :1], "divided by groups (3)"),
        ("weight", lambda t: t[1:], "must be a multiple of the weight groups (3)"),
    ],
)
def test_a_wrong_argument_runs_no_kernel_and_changes_nothing(name, change, says):
    case = lopsided(masked=True)
    t = dict(zip(["input", "offset", "mask", "weight", "bias"], case.tensors(), strict=True))
    t["output"] = torch.randn(2, 9, *case.output_size)
    t |= {f"grad_{key}": torch.randn_like(value) for key, value in t.items()}
    t[name] = change(t[name])
    before = {key: value.clone() for key, value in t.items()}
    given = [t["input"], t["weight"], t["bias"], SPARE, t["offset"], t["mask"]]
    grads = [t[f"grad_{key}"] for key in ("input", "weight", "bias", "offset", "mask", "output")]
    _kernels.reset_usage()
    with pytest.raises(ValueError, match=re.escape(says)):
        if name.startswith("grad"):
            deform_conv_ext.modulated_deform_conv_backward(
                *given, SPARE, *grads, *numbers(case, 1), True
            )
        else:
            deform_conv_ext.modulated_deform_conv_forward(
                *given, t["output"], SPARE, *numbers(case, 1), True
            )
    assert _kernels.usage() == []
    assert all(torch.equal(t[key], before[key]) for key in t)


def test_a_call_with_other_numbers_lists_the_right_ones():
    with pytest.raises(TypeError, match=r"9 numbers .* 11 must: kernel_w, kernel_h"):
        deform_conv_ext.deform_conv_forward(*[SPARE] * 6, *[1] * 9)


def test_the_function_without_a_mask_is_a_whole_operator():
    case = Grouped(size=(3, 3), groups=1, per_group=2, outputs=1, batch=1)
    input, offset, weight, bias = tensors = leaves(case.tensors(), torch.double)
    assert torch.autograd.gradgradcheck(case.ours, tensors, fast_mode=True)
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager")
    assert_agree(results(compiled, tensors), expected(case, tensors), torch.double)
    with pytest.raises(ValueError, match=r"offset's channels \(17\)"):
        ops.deform_conv2d(input, offset[:, 1:], weight, bias, padding=1)


@MIXES
@pytest.mark.parametrize("no_trans", [False, True])
def test_pooling_fills_the_callers_tensors(device, dtype, of_weights, no_trans):
    options = (0.5, 2, 2, no_trans, 2, 2, 2, 0.1)
    input, offset = tensors_for(2, cells=2)
    input, offset = input.to(dtype).double(), offset.to(of_weights).double()
    wanted, kept = by_loops(input, offset, *options)
    given = (
        input.to(device, dtype),
        ROIS.to(device),
        offset.to(device, of_weights)[: 0 if no_trans else None],
    )
    output, count, grad = torch.randn(3, *wanted.shape).to(device, dtype)
    d_input, d_offset = torch.zeros_like(given[0]), torch.zeros_like(given[2])
    scalars = (no_trans, 0.5, 2, 2, 2, 2, 2, 0.1)
    deform_pool_cuda.deform_psroi_pooling_cuda_forward(*given, output, count, *scalars)
    deform_pool_cuda.deform_psroi_pooling_cuda_backward(
        grad, *given, count, d_input, d_offset, *scalars
    )
    assert_agree([output, count], [wanted, kept], dtype)

    # The loops are linear in the input. Along the offset, they give a central difference.
    def score(input, offset):
        return (by_loops(input, offset, *options)[0] * grad.cpu().double()).sum()

    assert_agree(
        [d_input], torch.autograd.grad(score(input.requires_grad_(), offset), input), dtype
    )
    if not no_trans:
        step = 1e-6 * torch.randn_like(offset)
        change = (score(input, offset + step) - score(input, offset - step)).item() / 2
        assert (d_offset.cpu().double() * step).sum().item() == pytest.approx(change, rel=2e-2)


def test_pooling_takes_no_rois_and_refuses_a_wrong_count(device):
    input, offset = (tensor.to(device).half() for tensor in tensors_for(2))
    rois, scalars = ROIS.to(device), (False, 0.5, 2, 1, 2, 2, 2, 0.1)
    output, d_input = input.new_ones(5, 2, 2, 2), torch.zeros_like(input)
    with pytest.raises(ValueError, match="count has shape"):
        deform_pool_cuda.deform_psroi_pooling_cuda_forward(
            input, rois, offset, output, output[1:], *scalars
        )
    assert (output == 1).all()
    none, given = output[:0], (input, rois[:0], offset[:0])
    deform_pool_cuda.deform_psroi_pooling_cuda_forward(*given, none, none, *scalars)
    deform_pool_cuda.deform_psroi_pooling_cuda_backward(
        none, *given, none, d_input, offset[:0], *scalars
    )
    assert not d_input.any()
