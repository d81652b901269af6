"""Repair and watching change nothing but the dtype of what refused."""

import copy
import random
import sys
import traceback

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import apex_compat
from apex_compat import amp
from apex_compat._scope import blocks, state
from tests.scope.test_repair import OPS, REFUSAL, refusing
from tests.scope.test_replay import Drawn
from tests.training import Runs, backward, batch, dynamic, mlp, wrap

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat", "ignore:.*nested tensors")


def test_a_retry_draws_the_numbers_that_one_call_would(device):
    def draws(model):
        torch.manual_seed(0), random.seed(0)
        model(batch(device))
        return torch.rand(1, device=device).item(), random.random()

    function, calls = refusing(lambda x: (torch.rand_like(x.float()), random.random()))
    expected = draws(Runs(function.apply).to(device))
    assert draws(wrap(Runs(function.apply).to(device), "O2")) == expected
    assert calls == [torch.float32, torch.float16, torch.float32]


WRITES = {
    "through .data": lambda bank: bank.data.mul_(0.5),
    "by index": lambda bank: bank.data.__setitem__(slice(None), bank * 0.5),
    "with out=": lambda bank: torch.mul(bank, 0.5, out=bank),
    "by rebinding": lambda bank: setattr(bank, "data", bank * 0.5),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("late", [False, True])
def test_a_function_that_has_written_to_a_lasting_tensor_is_not_run_twice(write, late):
    bank, model = torch.ones(2, 2), wrap(Runs(lambda h: h), "O2")
    for _ in range(late):
        model(batch())
    model.function = refusing(lambda x: WRITES[write](bank))[0].apply
    with pytest.raises(RuntimeError, match=f"(?s){REFUSAL}.*edited a tensor"):
        model(batch())
    assert bank.eq(0.5).all()


def test_writes_to_its_own_temporaries_do_not_stop_a_retry():
    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.chosen = torch.IntTensor(4).zero_().add_(1)
            out = x.new_ones(x.shape).mul_(2)
            assert x.dtype == torch.float32
            return out * ctx.chosen

    assert wrap(Runs(Pool.apply), "O2")(batch()).eq(2).all()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_first_call_takes_the_fast_path_that_the_second_takes(level, device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    plain = nn.TransformerEncoder(layer, 1).to(device).eval()
    model, x = wrap(copy.deepcopy(plain), level), torch.randn(2, 4, 8, device=device)
    padding = torch.arange(8, device=device).view(2, 4) > 5
    with torch.no_grad():
        calls = [net(x, src_key_padding_mask=padding) for net in (plain, model, model, plain)]
    assert torch.equal(calls[1], calls[2]) and torch.equal(calls[0], calls[3])


MISTAKES = {
    "a float as a size": lambda h: h.view(len(h) / 2),
    "a misspelt keyword": lambda h: h.sum(dims=0),
    "a half index": lambda h: h[h],
    "the mean of integers": lambda h: h.argmax().mean(),
    "integers times floats": lambda h: h.long() @ h.float().T,
    "a shape that cannot expand": lambda h: h.expand(2),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("late", [False, True])
def test_an_error_that_fp32_does_not_cure_passes_untouched(mistake, late):
    with pytest.raises(Exception) as plain:
        MISTAKES[mistake](batch().half())
    model = wrap(Runs(lambda h: h), "O2")
    for _ in range(late):
        model(batch())
    model.function = MISTAKES[mistake]
    with pytest.raises(plain.type) as caught:
        model(batch())
    assert (str(caught.value), caught.value.__context__) == (str(plain.value), None)
    last = traceback.extract_tb(caught.tb)[-1]
    assert last.filename == __file__ or "your op" in last.line


def test_an_in_place_op_that_would_overflow_is_refused_before_it_writes(device):
    kept = []
    model = wrap(Runs(lambda h: kept.append(h) or h.exp_()).to(device), "O1")
    assert_close(model(batch(device)), batch(device).exp(), atol=5e-3, rtol=0)
    with pytest.raises(NotImplementedError, match="use exp, which gives fp32"):
        model(batch(device) + 15)
    assert kept[-1].isfinite().all()


def test_looking_for_a_nan_adds_no_hook_and_allows_vmap():
    model, optimizer = dynamic(mlp())
    backward(model(batch() * torch.nan).sum(), optimizer)
    assert not nn.modules.module._global_forward_hooks
    assert_close(torch.vmap(model)(batch()), model(batch()), atol=2e-3, rtol=0)


def cast_state():
    blocks.leave_script()  # which is meant to outlast a call
    thread = state.local.state
    modes = torch.overrides._get_current_function_mode_stack()
    keys = str(torch._C._dispatch_tls_local_include_set())
    return thread.site, thread.region, thread.attempt, state.Autocast.current("cpu"), modes, keys


def interrupted_at(point, function):
    """Whether the function got as far as that line of ours."""
    lines = iter(range(point))

    def trace(frame, event, arg):
        if "/apex_compat/" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_keyboard_interrupt_at_any_line_leaves_no_cast_state(level):
    model = Drawn([("by hand", ["island", "function"]), "repaired"])
    amp.keep_fp32(model.stem)
    wrap(model, level)

    def step():
        model(batch()).sum().backward()

    for _ in range(3):
        step()
    before, point = cast_state(), 0
    while interrupted_at(point, step):
        assert cast_state() == before, point
        point += 7 if point > 300 else 1
    assert point > 300


def test_an_error_in_the_users_autocast_leaves_no_scope():
    before = cast_state()
    with apex_compat.protect():
        with pytest.raises(KeyboardInterrupt), torch.autocast("cpu", torch.float16):
            Runs(lambda h: (OPS["lerp"](h), signal_interrupt()))(batch())
        assert cast_state() == before


def signal_interrupt():
    raise KeyboardInterrupt


def test_a_function_that_has_read_and_then_cleared_a_tensor_is_not_run_twice():
    carry = torch.ones(2, 2)
    model = wrap(Runs(refusing(lambda x: (carry.clone(), carry.zero_()))[0].apply), "O2")
    with pytest.raises(RuntimeError, match="edited a tensor"):
        model(batch())
    model.function = refusing(lambda x: carry.zero_())[0].apply
    assert model(batch()).isfinite().all()


def test_torchs_randomised_functions_draw_once():
    model = wrap(Runs(lambda h: torch.svd_lowrank(h, q=2)[1]), "O2")
    torch.manual_seed(0), model(batch())
    drawn = torch.rand(1)
    torch.manual_seed(0), torch.svd_lowrank(batch(), q=2)
    assert torch.rand(1) == drawn


class Quantize(torch.autograd.Function):
    """It needs fp32, edits its codebook unseen, and asks its input whether it needs a gradient."""

    @staticmethod
    def forward(ctx, x, book):
        assert x.dtype == torch.float32
        book.data.mul_(0.5)
        ctx.save_for_backward(x, book)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        x, book = ctx.saved_tensors
        book.data.add_(1)
        return grad * 2 if x.requires_grad else None, None


def test_a_repaired_function_keeps_its_gradients_and_its_unseen_writes(device):
    book = torch.ones(2, 2, device=device).half()
    model = wrap(Runs(lambda h: Quantize.apply(h, book)).to(device), "O2")
    for _ in range(2):
        model(batch(device)).sum().backward()
    assert book.eq(1.75).all() and model.weight.grad.eq(4 * batch(device).half().sum(0)).all()


@pytest.mark.parametrize("printed", [False, True])
def test_an_error_that_only_prints_a_half_dtype_gets_no_advice(printed):
    def fail(h):
        if printed:
            raise ValueError(f"bad label in {h}")
        h.sigmoid().add_(1).sum().backward()

    with pytest.raises((ValueError, RuntimeError), match=r"float16|Half") as caught:
        wrap(Runs(fail), "O2")(batch())
    assert "apex_compat" not in str(caught.value)
