import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils import cpp_extension

from apex_compat import amp
from tests.training import Runs, batch, flat_grads, relative_error, wrap

pytestmark = pytest.mark.filterwarnings("ignore:apex_compat")
LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])
REFUSAL = "expected scalar type Float but found Half"


def index(h):
    return torch.tensor([0, 2, 1, 1, 0, 2], device=h.device)


def fp32(h, *shape):
    return torch.ones(shape, device=h.device)


def assign(target, place, source):
    target[place] = source
    return target


OPS = {
    "mixed matmul": lambda h: h @ fp32(h, 4, 2),
    "lerp": lambda h: torch.lerp(h, fp32(h, 6, 4), 0.5),
    "index_add_ into fp32": lambda h: fp32(h, 3, 4).index_add_(0, index(h), h),
    "index_add_ into half": lambda h: h.clone().index_add_(0, index(h), fp32(h, 6, 4)),
    "masked write into fp32": lambda h: assign(fp32(h, 6, 4), h > 0, h[h > 0]),
    "indexed write into a half view": lambda h: assign((h * 2)[1:], index(h)[:2], fp32(h, 2, 4)),
    "scatter_": lambda h: fp32(h, 6, 4).scatter_(1, index(h)[:, None], h[:, :1]),
    "addmm_": lambda h: fp32(h, 4, 4).addmm_(h.T, h),
    "no half kernel": lambda h: torch.linalg.det(h[:2, :2] * 4),
    "large constant": lambda h: h.masked_fill(h > 0, -1e9),
    "large constant in place": lambda h: h.clone().masked_fill_(h > 0.5, -1e9).softmax(1),
    "large new tensor": lambda h: torch.full((6, 4), 1e6, dtype=h.dtype, device=h.device) + h,
    "binary_cross_entropy": lambda h: F.binary_cross_entropy(h.sigmoid(), fp32(h, 6, 4)),
}


@LEVELS
@pytest.mark.parametrize("op", OPS)
def test_an_op_that_refuses_matches_fp32_on_every_call(level, op, device):
    def run(model):
        out = model(batch(device))
        weights = torch.linspace(0, 1, out.numel(), device=device).view(out.shape)
        return out, torch.autograd.grad((out * weights).sum(), model.weight)[0].float()

    expected = run(Runs(OPS[op]).to(device))
    model = wrap(Runs(OPS[op]).to(device), level)
    for _ in range(3):
        assert_close(run(model), expected, atol=1e-2, rtol=1e-2)


def test_a_write_is_repaired_in_inference_mode():
    model = wrap(Runs(lambda h: (h.index_add_(0, index(h), fp32(h, 6, 4)), h)[1]), "O2")
    with torch.inference_mode():
        assert_close(model(batch())[:3], batch()[:3] + 2, atol=5e-3, rtol=0)


def test_a_repair_is_reported_once_and_only_its_module_stays_watched():
    watched = []

    def look(h):
        watched.append(torch.overrides.has_torch_function((h,)))
        return h

    model = wrap(nn.Sequential(Runs(look), Runs(OPS["lerp"])), "O1")
    with pytest.warns(UserWarning, match=r"lerp in Sequential\.1 \(Runs\).*\.float\(\)") as caught:
        for training in (True, True, False, False):
            model.train(training)(batch())
    assert (len(caught), len(amp.report().repairs)) == (1, 1)
    assert watched == [True, False, True, False]


def late_branch():
    model = wrap(Runs(lambda h: h), "O2")
    model(batch())
    model.function = OPS["mixed matmul"]
    return model


def test_a_branch_first_taken_later_raises_with_the_module_and_the_fix():
    with pytest.raises(RuntimeError, match=r"(?s)dtype.*in Runs.*=always.*keep_fp32"):
        late_branch()(batch())


def test_every_call_can_be_watched(monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_REPAIR", "always")
    assert_close(late_branch()(batch()), OPS["mixed matmul"](batch()), atol=5e-3, rtol=0)


def test_repair_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_REPAIR", "0")
    for function in (OPS["mixed matmul"], refusing()[0].apply):
        with pytest.raises(RuntimeError, match="APEX_COMPAT_REPAIR=0"):
            wrap(Runs(function), "O2")(batch())
    monkeypatch.setenv("APEX_COMPAT_REPAIR", "maybe")
    with pytest.raises(ValueError, match="'maybe'"):
        wrap(Runs(None), "O2")


def refusing(before=lambda x: None, error=None):
    """A Function that doubles fp32 tensors, and the dtypes that it was called with."""
    calls = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(x.dtype)
            before(x)
            if x.dtype != torch.float32:
                raise error or RuntimeError(REFUSAL)
            return x * 2

    return Double, calls


def test_a_function_is_remembered_and_unchanged_outside_the_model():
    function, calls = refusing()
    model = wrap(Runs(function.apply), "O2")
    for _ in range(2):
        assert torch.equal(model(batch()), batch().half().float() * 2)
    assert calls == [torch.float16, torch.float32, torch.float32]
    with pytest.raises(RuntimeError, match=f"^{REFUSAL}$"):
        function.apply(batch().half())


@pytest.mark.parametrize("effect", ["edit", "module"])
def test_a_function_that_left_a_trace_is_not_run_twice(effect):
    model = Runs(None)
    model.norm = nn.BatchNorm1d(4)
    function, calls = refusing(model.norm if effect == "module" else lambda x: x.add_(1))
    model.function = function.apply
    with pytest.raises(RuntimeError, match=rf"(?s){REFUSAL}.*Double\.forward.*keep_fp32"):
        wrap(model, "O2")(batch())
    assert calls == [torch.float16]


@pytest.mark.parametrize(
    "error", [torch.cuda.OutOfMemoryError("no room for a Half tensor"), RuntimeError("bad shape")]
)
def test_other_errors_pass_through_untouched(error):
    message, (function, calls) = str(error), refusing(error=error)
    with pytest.raises(RuntimeError) as caught:
        wrap(Runs(function.apply), "O2")(batch())
    assert (caught.value, str(error), len(calls)) == (error, message, 1)


@LEVELS
def test_functions_that_work_in_place_or_keep_tensors_on_ctx(level):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            assert x.dtype == torch.float32
            ctx.mark_dirty(x)
            ctx.factor = factor
            return x.mul_(factor)

        @staticmethod
        def backward(ctx, grad):
            assert grad.dtype == ctx.factor.dtype == torch.float32
            return grad * ctx.factor, None

    def forward(h):
        h = h.clone()
        Scale.apply(h, torch.tensor(3.0))
        return h

    model = wrap(Runs(forward), level)
    out = model(torch.ones(1, 4))
    out.sum().backward()
    assert out.eq(3).all()
    assert model.weight.grad.eq(3).all()


def test_a_function_with_setup_context():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(x):
            assert x.dtype == torch.float32
            return x * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            assert ctx.saved_tensors[0].dtype == torch.float32
            return 2 * grad * ctx.saved_tensors[0]

    model = wrap(Runs(Square.apply), "O2")
    model(torch.full((1, 4), 3.0)).sum().backward()
    assert model.weight.grad.eq(18).all()


@pytest.fixture(scope="module")
def multiply(tmp_path_factory):
    source = str(Path(__file__).with_name("float_only.cpp"))
    folder = str(tmp_path_factory.mktemp("extension"))
    cpp_extension.load("float_only", [source], build_directory=folder, is_python_module=False)
    return torch.ops.float_only.multiply


@LEVELS
@pytest.mark.parametrize("visible", [True, False])
@pytest.mark.slow
def test_a_really_compiled_fp32_extension(level, visible, multiply):
    def kernel(a, b):
        if visible:
            return multiply(a, b)
        with torch._C.DisableTorchFunction():  # as with pybind, no mode sees the call
            return multiply(a, b)

    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return kernel(a, b)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return kernel(grad, b), kernel(grad, a)

    with pytest.raises(RuntimeError, match="Half"):
        multiply(batch().half(), batch().half())
    reference = nn.Sequential(Runs(lambda h: Multiply.apply(h, h.tanh())), nn.Linear(4, 2))
    model = wrap(copy.deepcopy(reference), level)
    for net in (reference, model) * 2:
        net(batch()).square().sum().backward()
    assert relative_error(flat_grads(model.parameters()), flat_grads(reference.parameters())) < 5e-3
    assert amp.report().repairs[0].operation == ("multiply" if visible else "Multiply.forward")


@LEVELS
def test_statistics_that_a_function_updates_are_updated_once(level):
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            count.data.add_(1)
            assert x.dtype == torch.float32
            return x.clone()

    model = Runs(lambda h: Count.apply(h, model.count))
    model.register_buffer("count", torch.zeros(1))
    wrap(model, level)
    for _ in range(3):
        model(batch())
    assert model.count.item() == 3
