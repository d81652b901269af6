"""Values on every backend. test_cuda_sources.py runs this file again under the sanitizers."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex_compat._kernels.deform import convolution
from apex_compat._kernels.depthwise import correlation, launch
from tests.emulator.backend import emulated

from .reference import (
    DTYPES,
    LAYOUTS,
    Deform,
    Depthwise,
    Grouped,
    assert_agree,
    assert_matches,
    deterministic,
    expected,
    geometries,
    leaves,
    results,
)

CASES = pytest.mark.parametrize(
    "case",
    [Deform(), Grouped(groups=1, per_group=4), Depthwise()],
    ids=["deform", "grouped", "depthwise"],
)


def arranged(case, device, data):
    """The case's tensors, each in a layout of its own and in the input's dtype or in fp32."""
    torch.manual_seed(0)
    dtype = data.draw(st.sampled_from(DTYPES))
    others = st.sampled_from([dtype, torch.promote_types(dtype, torch.float32)])
    return [
        data.draw(st.sampled_from(LAYOUTS))(
            tensor.to(device, data.draw(others) if index else dtype)
        ).requires_grad_()
        for index, tensor in enumerate(case.tensors())
    ]


@settings(max_examples=40)
@given(
    geometry=geometries(spare=(4, 5)),
    groups=st.integers(1, 3),
    per_group=st.sampled_from([1, 3, 4, 8, 19, 24]),
    outputs=st.integers(1, 5),
    reach=st.sampled_from([0, 0.5, 4]),
    pixels=st.sampled_from([7, 1000]),
    in_order=st.booleans(),
    data=st.data(),
)
@pytest.mark.slow
def test_deform_matches_torchvision_on_any_geometry(
    kernel_device, geometry, groups, per_group, outputs, reach, pixels, in_order, data
):
    case = Deform(*geometry, groups, per_group, outputs, reach)
    budget = dict.fromkeys(["cpu", "gpu"], pixels * 4 * groups * per_group * math.prod(case.kernel))
    with deterministic(in_order), mock.patch.dict(convolution.COLUMN_BYTES, budget):
        assert_matches(case, arranged(case, kernel_device, data))


@settings(max_examples=25)
@given(
    geometry=geometries(spare=(3, 3)),
    groups=st.sampled_from([(1, 1), (1, 2), (1, 5), (2, 2), (2, 4), (4, 2), (2, 3), (3, 2)]),
    width=st.sampled_from([1, 2, 3, 4, 8, 12, 16]),
    masked=st.booleans(),
    pixels=st.sampled_from([7, 1000]),
    in_order=st.booleans(),
    data=st.data(),
)
def test_weight_groups_match_torchvision_with_and_without_a_mask(
    kernel_device, geometry, groups, width, masked, pixels, in_order, data
):
    channels = width * math.lcm(*groups)
    case = Grouped(*geometry, groups[0], channels // groups[0], 2, 1.5, groups[1], masked)
    budget = dict.fromkeys(["cpu", "gpu"], pixels * 4 * channels * math.prod(case.kernel))
    with deterministic(in_order), mock.patch.dict(convolution.COLUMN_BYTES, budget):
        assert_matches(case, arranged(case, kernel_device, data))


@settings(max_examples=40)
@given(
    geometry=geometries(spare=(2, 10, 18)),
    channels=st.sampled_from([1, 2, 3, 8, 11]),
    multiplier=st.sampled_from([1, 1, 2, 3]),
    points=st.sampled_from([1, 6144]),
    data=st.data(),
)
@pytest.mark.slow
def test_depthwise_matches_conv3d_on_any_geometry(
    kernel_device, geometry, channels, multiplier, points, data
):
    case = Depthwise(*geometry, channels, multiplier)
    with (
        deterministic(),
        mock.patch.object(correlation, "BOX_POINTS", points),
        mock.patch.object(launch, "ENOUGH_BLOCKS", points),
    ):
        assert_matches(case, arranged(case, kernel_device, data))


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "case",
    [
        Deform(size=(3, 3), groups=1, per_group=136),
        Depthwise(size=(1, 70, 9), batch=1),
        Depthwise(size=(2, 3, 400), batch=1, channels=2, multiplier=1),
        Depthwise(size=(2, 2, 3), channels=37),
        Depthwise(
            size=(1, 9, 4),
            kernel=(1, 7, 4),
            stride=(1, 2, 1),
            dilation=(1, 2, 1),
            padding=(0, 6, 1),
        ),
        Depthwise(stride=(1, 1, 2**28)),
        Depthwise(size=(2, 9, 3), channels=140, multiplier=1, stride=(1, 2, 1)),
    ],
    ids=[
        "many channels",
        "tall",
        "long",
        "over a warp",
        "sliding with a stride",
        "huge stride",
        "channels in fours",
    ],
)
def test_shapes_that_take_several_passes(native_device, case, layout):
    tensors = [layout(t.to(native_device, torch.half)).requires_grad_() for t in case.tensors()]
    with deterministic():
        assert_matches(case, tensors)


@pytest.mark.parametrize(("channels", "offset", "width"), [(8, 0, 4), (8, 1, 1), (6, 0, 1)])
def test_depthwise_takes_channels_in_fours_where_they_are_aligned(channels, offset, width):
    case = Depthwise(channels=channels, multiplier=1)
    x, *filters = (tensor.half() for tensor in case.tensors())
    last = x.movedim(1, -1)
    x = x.new_empty(x.numel() + offset)[offset:].view(last.shape).copy_(last).movedim(-1, 1)
    with emulated() as backend:
        case.ours(x, *filters)  # its first-use check takes every width
        with mock.patch.object(backend, "launch", wraps=backend.launch) as launches:
            case.ours(x, *filters)
        assert [call.args[2] for call in launches.call_args_list] == [(torch.half, width)]
        assert_matches(case, [tensor.requires_grad_() for tensor in (x, *filters)])


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[::2] + DTYPES[3:], ids=str)
def test_a_wild_offset_samples_nothing(kernel_device, dtype, in_order):
    case = Deform(per_group=8)
    tensors = leaves(case.tensors(), kernel_device, dtype)
    sizes = torch.tensor([math.inf, 6e4, 2**30 - 64, 2**30, 2**31, 2**32, 2**63, 3e38, math.nan])
    values = torch.cat([sizes, -sizes])[torch.randint(18, tensors[1].shape)].to(tensors[1])
    is_wild = (torch.rand(values.shape) < 0.3).to(kernel_device)
    wild, tame = (torch.where(is_wild, far, tensors[1]) for far in (values, 100))
    with deterministic(in_order):
        got = results(case.ours, [tensors[0], wild, *tensors[2:]])
    assert_agree(got, expected(case, [tensors[0], tame, *tensors[2:]]), dtype)


def test_samples_that_all_land_in_one_cell_add_up(native_device):
    case = Deform(size=(9, 9), kernel=(1, 1), padding=(0, 0), groups=1)
    tensors = case.tensors()
    tensors[1][:] = 7.25 - torch.stack(torch.meshgrid(*[torch.arange(9)] * 2, indexing="ij"))
    for in_order in (False, True):
        with deterministic(in_order):
            assert_matches(case, leaves(tensors, native_device))


@pytest.mark.parametrize("case", [Deform(reach=0.3), Depthwise()], ids=["deform", "depthwise"])
def test_an_infinite_pixel_reaches_only_the_outputs_that_read_it(kernel_device, case):
    tensors = case.tensors()
    tensors[0].view(-1)[0] = math.inf
    with deterministic():
        finite = case.ours(*leaves(tensors, kernel_device)).isfinite().cpu()
    assert not finite[0, 0].flatten()[0]
    assert finite[..., 3:].all()
    assert finite[1].all()


@CASES
def test_each_gradient_can_be_had_alone(kernel_device, case):
    tensors = [tensor.to(kernel_device) for tensor in case.tensors()]
    for tensor in tensors:
        with deterministic():
            assert_matches(case, [t.detach().requires_grad_(t is tensor) for t in tensors])


@CASES
def test_an_expanded_gradient_is_read_through_its_strides(kernel_device, case):
    tensors, ones = case.tensors(), torch.ones(case.ours(*case.tensors()).shape)
    ours = leaves(tensors, kernel_device)
    with deterministic():
        got = torch.autograd.grad(case.ours(*ours).sum(), ours)
    assert_agree(got, results(case.reference, leaves(tensors, torch.double), ones)[1:], torch.float)


@pytest.mark.parametrize("kind", [Deform, Grouped, Depthwise])
def test_an_empty_batch_gives_an_empty_output_and_zero_gradients(kernel_device, kind):
    case = kind(batch=0)
    tensors = leaves(case.tensors(), kernel_device, torch.half)
    output, *gradients = results(case.ours, tensors)
    assert output.shape == (0, len(tensors[-1]), *case.output_size)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))
