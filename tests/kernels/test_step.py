"""The kernels of a step, against values that torch's own operators give."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from apex_compat._kernels import reset_usage, step, usage
from apex_compat._kernels.lists import Call
from apex_compat._kernels.lists.table import tabulate

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def new_flag(device="cpu"):
    return torch.zeros(1, dtype=torch.int32, device=device)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_bits(a, b):
    integers = {2: torch.int16, 4: torch.int32}[a.itemsize]
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(
        a.nan_to_num(0).view(integers), b.nan_to_num(0).view(integers)
    )


@pytest.mark.parametrize("scale", [1000.0, 0.3, torch.tensor(3.0)])
def test_unscale_gives_apexs_bits(scale, kernel_device):
    pairs = list(itertools.product(DTYPES, repeat=2))
    grads = [(randn(1001) * 1000).to(kernel_device, dtype) for dtype, _ in pairs]
    olds = [randn(1001, seed=1).to(kernel_device, dtype) for _, dtype in pairs]
    grads[0][0], flag = -0.0, new_flag(kernel_device)
    plain = [grad.float() * (1 / float(scale)) for grad in grads]
    summed = [(new + old.float()).to(old.dtype) for new, old in zip(plain, olds, strict=True)]
    step.unscale(grads, olds, scale, flag, olds)
    assert all(map(same_bits, olds, summed))
    step.unscale(grads, grads, scale, flag)
    assert all(same_bits(grad, new.to(grad.dtype)) for grad, new in zip(grads, plain, strict=True))
    assert flag.item() == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_one_bad_value_anywhere_sets_the_flag(dtype, bad, kernel_device):
    for place in [None, 0, 15, 16383, 16384, 40002]:
        largest = torch.full((40003,), torch.finfo(dtype).max, dtype=dtype, device=kernel_device)
        if place is not None:
            largest[place] = bad
        flag = new_flag(kernel_device)
        step.check_finite([largest[:0], largest], flag)
        assert flag.item() == (place is not None)


def conversion_cases(dtype):
    """Every 16-bit value, every tie between two of them, and the floats on both sides of a tie."""
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = ((exact[:-1].double() + exact[1:].double()) / 2).float()
    near = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    return exact, torch.cat([exact.float(), ties, *near, torch.tensor([65519.99, 65520, 3.4e38])])


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_copy_converts_every_value_as_torch_does(dtype, native_device):
    narrow, wide = (values.to(native_device) for values in conversion_cases(dtype))
    targets = [torch.empty_like(narrow, dtype=torch.float32), torch.empty_like(wide, dtype=dtype)]
    step.copy([narrow, wide], targets)
    assert same_bits(targets[0], narrow.float())
    assert same_bits(targets[1], wide.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_fingerprint_sees_each_kind_of_edit(dtype, kernel_device):
    weights = randn(1024).to(dtype)
    nudged, opposite = weights.clone(), weights.clone()
    nudged.view(torch.int16)[1023] += 1
    opposite.view(torch.int16)[:2] += torch.tensor([1, -1], dtype=torch.int16)
    constants = [torch.full((2**16,), value, dtype=dtype) for value in (0, 1, 2)]
    versions = [weights, nudged, opposite, -weights, weights * 2, weights.flip(0), *constants]
    prints = step.fingerprint([t.to(kernel_device) for t in (*versions, weights.clone())]).tolist()
    assert len(set(prints)) == len(versions)
    assert prints[0] == prints[-1]


def test_only_edited_elements_of_edited_tensors_are_adopted(kernel_device):
    masters = [randn(50, seed=seed).to(kernel_device) for seed in range(3)]
    weights = [masters[0].half(), masters[1].half(), masters[2].bfloat16()]
    before = step.fingerprint(weights)
    masters[0] += 1
    weights[1][49] = weights[2][3] = 7
    expected = [master.clone() for master in masters]
    expected[1][49] = expected[2][3] = 7
    step.adopt_edits(weights, masters, before, step.fingerprint(weights))
    assert all(map(torch.equal, masters, expected))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([None, 1.0, torch.inf, torch.nan]))))
def test_the_scale_follows_its_rule(kernel_device, passes):
    state = torch.tensor([8.0, 0, 0, 0], device=kernel_device).view(torch.int32)
    scale, unskipped, bad = 8.0, 0, 0
    for overflow, loss in [(True, torch.inf)] * 5 + passes:
        bad = bad + 1 if overflow and loss not in (None, 1.0) else 0
        unskipped = 0 if overflow else unskipped + 1
        if overflow and bad <= 3:
            scale = max(scale / 2, 0.25)
        elif unskipped == 2:
            scale, unskipped = min(scale * 2, 2.0), 0
        loss = None if loss is None else torch.tensor([loss], device=kernel_device)
        flag = new_flag(kernel_device) + overflow
        step.update_scale(state, flag, loss, factor=2.0, window=2, min_scale=0.25, max_scale=2.0)
        assert state[:1].view(torch.float32).item() == scale
        assert state[1:].tolist() == [unskipped, bad, overflow]


def test_what_no_kernel_covers_takes_the_definition_and_says_why(native_device):
    dense = randn(2, 3, 4, 5).to(native_device)
    last = dense.to(memory_format=torch.channels_last)
    sparse = torch.sparse_coo_tensor(
        [[0, 0]], [1.0, 2.0], (3,), device=native_device, check_invariants=True
    )
    conjugate = (dense * 1j).conj()
    grads = [last, last, dense[..., ::2], dense.double(), conjugate, sparse]
    outs = [last.clone(), dense.clone(), dense[..., ::2].clone(), dense.double(), conjugate, sparse]
    expected = [grad.to_dense() * 0.25 for grad in grads]
    reset_usage()
    step.unscale(grads, outs, 4.0, new_flag(native_device))
    assert all(map(torch.equal, (out.to_dense() for out in outs), expected))
    reasons = {"strided tensors", "dtype torch.float64", "dtype torch.complex64"}
    assert {record.reason for record in usage()} == {None, "layout torch.sparse_coo", *reasons}


def test_fake_tensors_pass_through():
    with FakeTensorMode():
        weights, flag = [torch.ones(3, dtype=torch.float16)], new_flag()
        step.unscale(weights, weights, torch.ones(()), flag)
        assert step.fingerprint(weights).shape == (1,)


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.t,
        torch.clone,
        lambda d: d[:2],
        lambda d: d.view(torch.bfloat16),
        lambda d: d.float(),
    ],
)
def test_reassigned_data_is_noticed(change):
    memory = randn(4, 4).half()
    tensors = [torch.ones(1), memory.view(4, 4), torch.ones(1)]
    step.copy(tensors, [torch.empty(t.shape) for t in tensors])
    tensors[1].data = change(memory)
    targets = [torch.empty(t.shape) for t in tensors]
    step.copy(tensors, targets)
    assert torch.equal(targets[1], tensors[1].float())


def test_a_write_to_a_leaf_is_seen_by_autograd(kernel_device):
    weight = torch.ones(3, device=kernel_device, requires_grad=True)
    loss = weight.square().sum()
    step.copy([weight * 2], [weight])
    assert weight.grad_fn is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_flags_and_totals_on_another_device_are_merged():
    tensors, elsewhere = [torch.tensor([1.0, torch.inf])], torch.device("cpu", 0)
    table = tabulate([tensors], (1,))._replace(device=elsewhere)
    call = Call({}, overflow=new_flag(), totals=torch.tensor([[5], [0]], dtype=torch.int32))
    for kernel in (step.CHECK_FINITE, step.FINGERPRINT):
        kernel._launch(kernel.select(tensors[0].device), table, [tensors], call)
    assert call.overflow.item() == 1
    assert call.totals.view(-1).tolist() == [5, step.fingerprint(tensors).item()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: step.copy([a, a], [b]), "lists of one length"),
        (lambda a, b: step.copy([a, a], [b, b[:2]]), "index 1 must be of one size"),
        (lambda a, b: step.unscale([a], [b], 2.0, torch.zeros(1)), "overflow must be an int32"),
        (lambda a, b: step.unscale([a], [b], torch.ones(2), None), "must be one number"),
        (lambda a, b: step.adopt_edits([a], [b], new_flag(), new_flag()[:0]), "fingerprints"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(call, message):
    target = torch.zeros(3)
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3), target)
    assert not target.any()


def test_empty_lists_do_nothing():
    flag = new_flag()
    step.unscale([], [], 2.0, flag)
    assert flag.item() == 0
    assert step.fingerprint([]).shape == (0,)
