import pytest
import torch

from apex_compat import amp_C
from apex_compat.multi_tensor_apply import MultiTensorApply, multi_tensor_applier
from tests.optimizers.reference import assert_near, values


def new_flag(device="cpu", value=0):
    return torch.full((1,), value, dtype=torch.int32, device=device)


def test_scale_converts_and_flags_only_bad_inputs(kernel_device):
    sources, outs = values(0, kernel_device), values(1, kernel_device, torch.float16)
    flag = new_flag(kernel_device)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [sources, outs], torch.tensor([4.0]))
    assert_near(outs, [4 * source for source in sources], 0)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [sources, outs], 1e9)
    assert outs[0].isinf().all()
    assert flag.item() == 0
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [outs, outs], 1.0)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [sources, sources], 1.0)
    assert flag.item() == 1


@pytest.mark.parametrize(("checked", "flags"), [(-1, [1, 1]), (0, [1, 0]), (1, [0, 1])])
def test_axpby_checks_the_chosen_argument(checked, flags, kernel_device):
    for bad, expected in enumerate(flags):
        lists, flag = [values(seed, kernel_device) for seed in range(3)], new_flag(kernel_device)
        lists[bad][1].fill_(torch.nan)
        amp_C.multi_tensor_axpby(0, flag, lists, 2.0, -3.0, checked)
        assert torch.equal(lists[2][0], 2 * lists[0][0] - 3 * lists[1][0])
        assert flag.item() == expected


@pytest.mark.parametrize("l2norm", [amp_C.multi_tensor_l2norm, amp_C.multi_tensor_l2norm_mp])
def test_l2norm_sums_halves_in_fp32(l2norm, kernel_device):
    tensors = [value * 60000 for value in values(0, kernel_device, torch.float16)]
    each, flag = torch.stack([t.double().norm() for t in tensors]), new_flag(kernel_device)
    total, norms = l2norm(0, flag, [tensors], True)
    torch.testing.assert_close((total, norms), (each.norm().view(1).float(), each.float()))
    assert l2norm(0, flag, [tensors], None)[1].shape == (0,)
    assert flag.item() == 0
    l2norm(0, flag, [[torch.full((3,), 1e30, device=kernel_device)]], False)
    assert flag.item() == 1


def test_the_scaling_norms(kernel_device):
    tensors, flag = values(0, kernel_device), new_flag(kernel_device)
    each = [tensor.norm() for tensor in tensors]
    assert_near(amp_C.multi_tensor_l2norm_scale(0, flag, [tensors] * 2, 4.0, True)[1], each)
    quarter = torch.tensor([0.25], device=kernel_device)
    assert_near(amp_C.multi_tensor_unscale_l2norm(0, flag, [tensors], quarter, True)[1], each)
    assert_near(tensors, [4 * value for value in values(0)], 0)


def test_elements_pair_up_in_memory_order_even_on_leaves():
    source = values(0)[2].to(memory_format=torch.channels_last)
    out = torch.zeros(4, 6, requires_grad=True)
    amp_C.multi_tensor_scale(0, new_flag(), [[source], [out]], 1.0)
    assert torch.equal(out.view(-1), source.permute(0, 2, 3, 1).reshape(-1))


def test_hysteresis_delays_the_fall_and_growth_stays_finite(device):
    scale = torch.tensor([2.0**126], device=device)
    trackers, history = (new_flag(device), new_flag(device, 2)), []
    for overflow in [1, 0, 0, 0, 0, 1, 1, 1]:
        found = torch.tensor([float(overflow)], device=device)
        assert amp_C.update_scale_hysteresis(scale, *trackers, found, 2.0, 0.5, 2, 2) is scale
        history.append(scale.item() / 2.0**126)
    assert history == [1, 1, 2, 2, 2, 2, 1, 0.5]


@pytest.mark.parametrize(
    ("flag", "lists", "message"),
    [
        (new_flag(), [values(0)], "got 1 lists"),
        (new_flag(), [[], []], "empty"),
        (new_flag(), [values(0), values(0)[::-1]], "Size mismatch"),
        (new_flag(), [values(0), values(0, "meta")], "one device"),
        (new_flag(), [[torch.ones(6)[::2]], [torch.ones(3)]], "not contiguous"),
        (new_flag(), [[torch.ones(3).int()], [torch.ones(3)]], "floating-point"),
        (torch.zeros(1), [values(0), values(1)], "flag must be"),
    ],
)
def test_bad_lists_are_refused(flag, lists, message):
    with pytest.raises(RuntimeError, match=message):
        amp_C.multi_tensor_scale(0, flag, lists, 1.0)


def test_the_applier_passes_its_chunk_size_unless_it_is_turned_off():
    applier = MultiTensorApply(5)
    assert applier(lambda *args: args, "flag", "lists", 1) == (5, "flag", "lists", 1)
    applier.available = False
    with pytest.raises(RuntimeError, match="available"):
        applier.check_avail()
