"""Recomputation must give the gradients of the same model without it."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_compat import amp
from tests.training import backward, batch, flat_grads, relative_error, start, wrap

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat")
LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(x), grad)
        return None, x.grad


class OnlyFloat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.dtype == torch.float32
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        assert x.dtype == grad.dtype == torch.float32
        return grad * x.cos()


RECOMPUTERS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "by hand": Recompute.apply,
}
LEAVES = ["linear", "matmul", "softmax", "norm", "island", "paused", "function", "repaired"]
PLANS = st.recursive(
    st.sampled_from(LEAVES),
    lambda plans: st.tuples(
        st.sampled_from(list(RECOMPUTERS)), st.lists(plans, min_size=1, max_size=3)
    ),
    max_leaves=7,
)


class Drawn(nn.Module):
    """Runs a plan, whose blocks are bare functions, so that no wrapper sets their state."""

    def __init__(self, plan):
        super().__init__()
        torch.manual_seed(0)
        self.plan, self.recompute = plan, True
        self.stem = nn.Linear(4, 4)
        self.parts = nn.ModuleDict()
        self.add_parts(plan, "0")

    def add_parts(self, plan, path):
        for i, item in enumerate(plan):
            if isinstance(item, tuple):
                self.add_parts(item[1], f"{path}_{i}")
            else:
                self.parts[f"{path}_{i}"] = nn.LayerNorm(4) if item == "norm" else nn.Linear(4, 4)

    def run(self, plan, path, x):
        for i, item in enumerate(plan):
            if isinstance(item, tuple):
                block = functools.partial(self.run, item[1], f"{path}_{i}")
                x = RECOMPUTERS[item[0]](block, x) if self.recompute else block(x)
            else:
                x = self.leaf(item, self.parts[f"{path}_{i}"], x)
        return x

    @staticmethod
    def leaf(kind, part, x):
        if kind in ("island", "paused"):
            off = (
                torch.autocast(x.device.type, enabled=False)
                if kind == "island"
                else amp.disable_casts()
            )
            with off:
                return part(x.float())
        return {
            "matmul": lambda: x @ part.weight,
            "softmax": lambda: part(x).softmax(1),
            "function": lambda: OnlyFloat.apply(part(x)),
            "repaired": lambda: torch.lerp(part(x), torch.ones(4, device=x.device), 0.25),
        }.get(kind, lambda: part(x))()

    def forward(self, x):
        return self.run(self.plan, "0", self.stem(x))


def gradients(plan, level, recompute, scaled=True, device="cpu"):
    model, optimizer = start(Drawn(plan).to(device), level)
    model.recompute, passes = recompute, []
    for _ in range(3):  # the first is watched, the second learns, and the third takes the fast path
        optimizer.zero_grad()
        loss = model(batch(device)).square().sum()
        backward(loss, optimizer) if scaled else loss.backward()
        passes.append(flat_grads(amp.master_params(optimizer)))
    return passes


@LEVELS
@settings(max_examples=60)
@given(plan=st.lists(PLANS, min_size=1, max_size=3), scaled=st.booleans())
@pytest.mark.slow
def test_recomputation_changes_no_bit_of_any_gradient(level, plan, scaled):
    with_it, without = (gradients(plan, level, flag, scaled) for flag in (True, False))
    assert_close(with_it, without, atol=0, rtol=0)


@LEVELS
@pytest.mark.parametrize("outer", RECOMPUTERS)
@pytest.mark.parametrize("inner", RECOMPUTERS)
def test_every_kind_of_leaf_in_every_nesting(level, outer, inner, device):
    plan = [(outer, [*LEAVES, (inner, LEAVES)])]
    with_it, without = (gradients(plan, level, flag, device=device) for flag in (True, False))
    assert_close(with_it, without, atol=0, rtol=0)


class Shared(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.shared, self.recompute = nn.Linear(4, 4), nn.Linear(4, 4), recompute

    def forward(self, x):
        x = self.recompute(self.shared, self.stem(x)).tanh()
        with torch.autocast("cpu", enabled=False):
            return self.recompute(self.shared, x.float())


@pytest.mark.parametrize("how", RECOMPUTERS)
def test_a_module_shared_by_an_island_and_a_half_region(how):
    results = []
    for recompute in (RECOMPUTERS[how], lambda function, x: function(x)):
        model = wrap(Shared(recompute), "O1")
        model(batch()).square().sum().backward()
        results.append(flat_grads(model.parameters()))
    assert torch.equal(*results)


@LEVELS
def test_double_backward_follows_fp32(level):
    def penalty_gradients(model):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return flat_grads(model.parameters())

    plan = [("non-reentrant", ["linear", "function", "island"]), "matmul"]
    got = penalty_gradients(wrap(Drawn(plan), level))
    assert relative_error(got, penalty_gradients(Drawn(plan))) < 1e-2


def test_a_module_recomputed_from_a_tensor_hook_keeps_its_state():
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.fast, self.exact, self.seen = nn.Linear(4, 4), nn.Linear(4, 4), []

        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                out = self.exact(x)
            out.register_hook(lambda _: self.seen.extend([self.fast(x).dtype, self.exact(x).dtype]))
            return self.fast(out)

    model = wrap(Hooked(), "O1")
    model(batch()).sum().backward()
    assert model.seen == [torch.float16, torch.float32]


def test_a_library_that_turns_autocast_off_to_recompute_is_overruled():
    """revlib does this to CUDA's autocast, which no test on a CPU would notice."""

    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(4, 4), []

        def unpack(self, saved):
            with torch.autocast("cpu", enabled=False):
                self.seen.append(self.layer(batch()).dtype)
            return saved

        def forward(self, x):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, self.unpack):
                return self.layer(x)

    model = wrap(Careless(), "O1")
    for _ in range(3):
        model(batch()).sum().backward()
    assert model.seen == [torch.float16] * 3


@LEVELS
@pytest.mark.parametrize("mode", ["checkpoint", "autograd_graph", "autograd_function"])
def test_revlib(level, mode, device):
    revlib = pytest.importorskip("revlib")
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh()) for _ in range(4)]
    body = revlib.ReversibleSequential(*blocks, memory_mode=revlib.MemoryModes[mode])
    model = nn.Sequential(nn.Conv2d(1, 4, 1), body, nn.Conv2d(4, 1, 1)).to(device)
    x = batch(device)[None, None]
    compare_with_fp32(model, lambda m: m(x).square().mean(), level, blocks[1][0])


def compare_with_fp32(model, loss_of, level, probe):
    """Also checks that ``probe`` ran twice in fp16: in forward, and again in backward."""
    loss_of(model).backward()
    expected = flat_grads(model.parameters())
    model.zero_grad()
    model, optimizer = start(model, level)
    seen = []
    probe.register_forward_hook(lambda _m, _i, out: seen.append(out.dtype))
    backward(loss_of(model), optimizer)
    assert len(seen) >= 2
    assert set(seen) == {torch.float16}
    got = flat_grads(amp.master_params(optimizer))
    assert relative_error(got, expected) < 1e-2


@LEVELS
def test_memcnn(level):
    memcnn = pytest.importorskip("memcnn")
    torch.manual_seed(0)
    halves = [nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh()) for _ in range(4)]
    blocks = [
        memcnn.InvertibleModuleWrapper(memcnn.AdditiveCoupling(f, g), keep_input=False)
        for f, g in (halves[:2], halves[2:])
    ]
    model = nn.Sequential(nn.Conv2d(1, 4, 1), *blocks, nn.Conv2d(4, 1, 1))
    compare_with_fp32(model, lambda m: m(batch()[None, None]).square().mean(), level, halves[0][0])


@LEVELS
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.slow
def test_hugging_face_gradient_checkpointing(level, reentrant):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16,
        n_positions=8,
        n_embd=8,
        n_layer=2,
        n_head=2,
        use_cache=False,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids = torch.arange(16).view(2, 8)
    compare_with_fp32(
        model, lambda m: m(ids, labels=ids).loss, level, model.transformer.h[0].mlp.c_fc
    )
