import itertools
import math

import pytest
import torch
from torch import nn

from apex_compat import ops
from apex_compat.ops import dcn_v2_ext, dcn_v2_func
from apex_compat.ops.dcn_v2 import TwoHeadDCNPooling

from .reference import assert_agree, leaves, results

# Inside, with halves to round, over two edges, backwards, and wholly outside.
ROIS = torch.tensor(
    [
        [0, 1, 2, 9, 8],
        [1, 0.5, 2.5, 6.5, 10.4],
        [1, -4.5, 3, 20, 7],
        [0, 8, 8, 3, 3],
        [1, 40, 40, 50, 50],
    ]
)


def by_loops(input, offset, scale, size, dim, no_trans, cells, parts, samples, std):
    """The pooled bins and their counts, one sample at a time."""
    height, width = input.shape[2:]
    output, count = (input.new_zeros(len(ROIS), dim, size, size) for _ in range(2))
    for r, c, i, j in itertools.product(*map(range, output.shape)):
        image, *box = (math.copysign(math.floor(abs(v) + 0.5), v) for v in ROIS[r].tolist())
        plane = input[int(image), (c * cells + i * cells // size) * cells + j * cells // size]
        axes = []
        for axis, index, limit in ((0, j, width), (1, i, height)):
            start = box[axis] * scale - 0.5
            length = max((box[axis + 2] + 1) * scale - 0.5 - start, 0.1)
            if not no_trans:
                pair = c // (dim // (offset.size(1) // 2))
                shift = offset[r, 2 * pair + axis, i * parts // size, j * parts // size]
                start += float(shift) * std * length
            places = [start + (index + a / samples) * length / size for a in range(samples)]
            axes.append([min(max(p, 0), limit - 1) for p in places if -0.5 <= p <= limit - 0.5])
        for x, y in itertools.product(*axes):
            across = [
                (1 - (torch.arange(n).double() - p).abs()).relu()
                for n, p in ((height, y), (width, x))
            ]
            output[r, c, i, j] += across[0] @ plane @ across[1]
            count[r, c, i, j] += 1
    return output / count.clamp(min=1), count


def tensors_for(dim, cells=1, parts=2, classes=1):
    input = torch.randn(2, dim * cells**2, 6, 7, dtype=torch.double)
    return input, torch.randn(len(ROIS), 2 * classes, parts, parts, dtype=torch.double)


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ((0.5, 3, 2, True, 1, 3, 2, 0.1), 1),
        ((0.5, 2, 2, False, 1, 2, 3, 0.2), 1),
        ((0.7, 3, 4, False, 1, 2, 2, 0.1), 2),
        ((0.5, 3, 2, False, 2, 3, 1, 0.1), 2),
    ],
    ids=["no offset", "offset", "classes and parts", "position sensitive"],
)
def test_pooling_follows_its_formula(device, options, classes):
    input, offset = tensors_for(options[2], *options[4:6], classes)
    wanted, _ = by_loops(input, offset, *options)
    for dtype in (torch.double, torch.half):
        tensors = input.to(device, dtype), ROIS.to(device), offset.to(device)
        assert ops.dcn_v2_pooling(*tensors, *options).dtype == dtype
        for layer in (ops.DCNv2Pooling, dcn_v2_func.DCNv2PoolingFunction):
            assert_agree([layer(*options)(*tensors)], [wanted], dtype)


def pool(input, offset):
    return ops.dcn_v2_pooling(input, ROIS.to(input.device), offset, 0.5, 2, 2, False, trans_std=0.2)


def test_gradcheck(device):
    assert torch.autograd.gradcheck(pool, leaves(tensors_for(2), device), fast_mode=True)


def test_compiles_as_one_graph(device):
    compiled, tensors = torch.compile(pool, fullgraph=True, backend="aot_eager"), tensors_for(2)
    tensors = leaves(tensors, device)
    torch.testing.assert_close(results(compiled, tensors), results(pool, tensors))


@pytest.mark.parametrize("wild", [math.nan, math.inf, -1e300])
def test_a_wild_offset_empties_its_bin(device, wild):
    input, offset = tensors_for(2)
    offset[0, 0, 1, 1] = wild
    output, *gradients = results(pool, leaves([input, offset], device))
    assert output[0].ne(0).flatten(1).tolist() == [[True, True, True, False]] * 2
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_the_extension_gives_counts_and_gradients(device):
    input, offset = tensors_for(2)
    wanted = by_loops(input, offset, 0.5, 2, 2, False, 1, 2, 4, 0.2)
    tensors, options = [t.to(device) for t in (input, ROIS, offset)], (0.5, 2, 1, 2, 2, 4, 0.2)
    output, count = dcn_v2_ext.dcn_v2_psroi_pooling_forward(*tensors, 0, *options)
    assert_agree([output, count], wanted, torch.double)
    with torch.no_grad():
        found = dcn_v2_ext.dcn_v2_psroi_pooling_backward(output, *tensors, count, 0, *options)
        tensors[2] = tensors[0].new()
        _, unused = dcn_v2_ext.dcn_v2_psroi_pooling_backward(output, *tensors, count, 1, *options)
    assert_agree(found, results(pool, leaves([input, offset]), output)[1:], torch.double)
    assert unused.shape == (0,)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        (ops.DCNPooling, {"offset_mask_fc": {0: (5, 8), 2: (5, 5), 4: (12, 5)}}),
        (
            TwoHeadDCNPooling,
            {"offset_fc": {0: (5, 8), 2: (5, 5), 4: (8, 5)}, "mask_fc": {0: (5, 8), 2: (4, 5)}},
        ),
    ],
)
def test_a_layer_with_heads_has_the_original_keys_and_uses_them(kind, weights):
    layer = kind(0.5, 2, 2, False, trans_std=0.2, deform_fc_dim=5).double()
    assert {k: v.shape for k, v in layer.state_dict().items() if k.endswith("weight")} == {
        f"{head}.{index}.weight": shape
        for head in weights
        for index, shape in weights[head].items()
    }
    input, offset = tensors_for(2)
    plain = pool(input, offset * 0)
    torch.testing.assert_close(layer(input, ROIS), plain / 2)
    assert layer(input, ROIS[:0]).shape == (0, 2, 2, 2)

    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    maps = torch.cat([head(plain.flatten(1)) for head in layer.children()], 1).view(-1, 3, 2, 2)
    mask = maps[:, 2:].sigmoid() if kind is ops.DCNPooling else maps[:, 2:]
    assert ((mask >= 0) & (mask <= 1)).all()
    torch.testing.assert_close(layer(input, ROIS), pool(input, maps[:, :2]) * mask)


def test_without_offsets_the_layer_has_no_parameters_and_no_mask():
    layer, (input, offset) = ops.DCNPooling(0.5, 2, 2, True), tensors_for(2)
    assert not layer.state_dict()
    torch.testing.assert_close(layer(input, ROIS), pool(input, offset * 0))


def test_a_checkpoint_of_pytorch_0_4_names_the_layer_that_loads_it():
    options = {"no_trans": False, "deform_fc_dim": 5}
    saved = TwoHeadDCNPooling(0.5, 2, 2, **options).state_dict()
    with pytest.raises(RuntimeError, match="TwoHeadDCNPooling"):
        ops.DCNPooling(0.5, 2, 2, **options).load_state_dict(saved, strict=False)
    assert not TwoHeadDCNPooling(0.5, 2, 2, **options).load_state_dict(saved).missing_keys
