import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from apex_compat import amp
from apex_compat._scope import op_table
from tests.training import Runs, batch, wrap


def wide(h):
    return h.float()


def rows(h):
    return torch.zeros(h.shape, dtype=torch.long, device=h.device)


UNARY = """acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh tan sum prod
    norm mean tanh sigmoid relu sqrt""".split()

OPS = {
    **{name: getattr(torch, name) for name in UNARY},
    "**": lambda h: h**2,
    "rpow": lambda h: 2**h,
    "pow": lambda h: h.pow(h),
    "sum(dim)": lambda h: h.sum(1),
    "sum(dtype)": lambda h: h.sum(dtype=torch.float16),
    "cumsum": lambda h: h.cumsum(0),
    "cumprod": lambda h: h.cumprod(0),
    "logsumexp": lambda h: h.logsumexp(0),
    "log_softmax": lambda h: F.log_softmax(h, 0),
    "softplus": F.softplus,
    "normalize": F.normalize,
    "dist": lambda h: torch.dist(h, h),
    "pdist": F.pdist,
    "renorm": lambda h: h.renorm(2, 0, 1),
    "cosine_similarity": lambda h: F.cosine_similarity(h, h),
    "mse_loss": lambda h: F.mse_loss(h, h),
    "mv": lambda h: torch.mv(wide(h), wide(h).sum(0)),
    "addr": lambda h: torch.addr(wide(h), wide(h).sum(1), wide(h).sum(0)),
    "einsum": lambda h: torch.einsum("ij,kj->ik", wide(h), h),
    "multi_dot": lambda h: torch.linalg.multi_dot([wide(h), h.T, h]),
    "addcmul": lambda h: torch.addcmul(h, wide(h), h),
    "addcmul in half": lambda h: torch.addcmul(h, h, h),
    "atan2": lambda h: torch.atan2(h, wide(h)),
    "dot": lambda h: torch.dot(h.flatten(), wide(h).flatten()),
    "tensordot": lambda h: torch.tensordot(h, wide(h)),
    "scatter_add": lambda h: wide(h).scatter_add(0, rows(h), h),
}
ONLY_IN_APEX = {"std": torch.std, "var": lambda h: h.var(0)}


def dtype_under_cudas_own_rules(op):
    with FakeTensorMode():
        h = torch.ones(6, 4, dtype=torch.float16, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            return op(h).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="older fake tensors may need a real GPU")
@pytest.mark.parametrize("name", OPS)
def test_the_cpu_sees_the_dtypes_that_cuda_would(name):
    expected = dtype_under_cudas_own_rules(OPS[name])
    assert wrap(Runs(lambda h: OPS[name](h).dtype), "O1")(batch()) == expected
    assert amp.report().repairs == ()


@pytest.mark.parametrize("name", ONLY_IN_APEX)
def test_what_only_apex_kept_in_fp32(name, device):
    op, x = ONLY_IN_APEX[name], batch(device).half().float() * 1024
    assert torch.equal(wrap(Runs(op).to(device), "O1")(x), op(x))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older releases lack a few of the ops")
def test_every_name_in_the_table_is_an_op():
    names = op_table.HALF + op_table.FP32 + op_table.WIDEST
    for rules in (op_table.RULES, op_table.RULES_WITHOUT_AUTOCAST):
        names += [name for row in rules.values() for name in row]
    gone_in_2_16 = {"cholesky", "qr"}
    assert {name for name in names if not op_table._overloads(name)} <= gone_in_2_16


LEFT_TO_AUTOCAST = {
    "gelu": F.gelu,
    "softmax": lambda h: h.softmax(0),
    "layer_norm": lambda h: F.layer_norm(h, [4]),
    "upsampling": lambda h: F.interpolate(h[None, None], scale_factor=2, mode="bilinear"),
}


@pytest.mark.parametrize("name", LEFT_TO_AUTOCAST)
def test_an_op_whose_half_result_is_right_is_left_to_autocast(name, device):
    model = Runs(LEFT_TO_AUTOCAST[name]).to(device)
    with torch.autocast(device, torch.float16):
        expected = model(batch(device))
    assert torch.equal(wrap(model, "O1")(batch(device)), expected.float())


def test_fp64_stays_fp64():
    assert wrap(Runs(lambda h: h.double().exp().sum().dtype), "O1")(batch()) == torch.float64


OTHER_WORK = """
import hashlib, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x.T
    @staticmethod
    def backward(ctx, grad):
        return (grad + grad.T).float() @ ctx.saved_tensors[0].float()

def digest():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.Softmax(1))
    values = []
    for dtype in (None, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            h = checkpoint(lambda x: net(x).exp(), torch.randn(5, 4), use_reentrant=False)
            outs = [Product.apply(h), h.sum(), h.std(), h**2, h.cumsum(0), h.mv(h[0])]
        grads = torch.autograd.grad(sum(out.float().sum() for out in outs), list(net.parameters()))
        values += [(t.dtype, t.tolist()) for t in (*outs, *grads)]
    return hashlib.sha256(repr(values).encode()).hexdigest()
"""


@pytest.mark.slow
def test_other_models_and_a_users_own_autocast_keep_their_bits():
    script = OTHER_WORK + textwrap.dedent("""
        import sys
        before = digest()
        assert "apex_compat" not in sys.modules
        from apex_compat import amp

        class Net(nn.Linear):
            def forward(self, x):
                return Product.apply(checkpoint(super().forward, x, use_reentrant=False).exp())

        for level in ("O2", "O1"):
            model = Net(4, 4)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            amp.initialize(model, optimizer, opt_level=level, verbosity=0)
            with amp.scale_loss(model(torch.ones(2, 4)).mean(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
        print(before, digest())
    """)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    before, after = run.stdout.split()
    assert before == after


@pytest.mark.parametrize("inside", [False, True])
def test_torch_compile_passes_through_the_table(inside):
    def function(x):
        return F.layer_norm(x.exp(), [4]).softmax(1), torch.einsum(
            "ij,kj->ik", x.float(), x.float()
        )

    torch.compiler.reset()
    model, x = wrap(Runs(function), "O1"), batch().half()
    target = model if inside else function
    with torch.autocast("cpu", torch.float16):
        got, expected = torch.compile(target, backend="aot_eager")(x), target(x)
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)
