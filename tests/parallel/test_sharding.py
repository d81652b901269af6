"""torch's FSDP, ZeroRedundancyOptimizer and checkpoints on two ranks, against one process."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from apex_compat import amp
from apex_compat.optimizers import FusedSGD
from tests.training import backward

pytestmark = pytest.mark.slow


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


def device_of(model):
    return next(model.parameters()).device


def fsdp(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options["device_id"] = device_of(model)
    model[2] = FullyShardedDataParallel(model[2], **options)
    return FullyShardedDataParallel(model, **options)


def fully_shard(model):
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import DeviceMesh

    mesh = DeviceMesh.from_group(dist.group.WORLD, device_of(model).type)
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def zero(params, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, torch.optim.SGD, **options)


#: How to wrap the model, and how to build its optimizer.
FORMS = {
    "fsdp": (fsdp, torch.optim.SGD),
    "fsdp with its own parameters": (lambda m: fsdp(m, use_orig_params=True), FusedSGD),
    "fully_shard": (fully_shard, torch.optim.SGD),
    "zero": (nn.parallel.DistributedDataParallel, zero),
}


@pytest.fixture(autouse=True)
def needs_a_recent_fully_shard(request):
    if "cpu-fully_shard" in request.node.name and torch.__version__ < "2.6":
        pytest.skip("before torch 2.6, fully_shard needs CUDA")


@contextlib.contextmanager
def unsynchronised(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def follow_one_process(rank, size, form, level, amp_first, passes):
    (wrap, make), model, reference = FORMS[form], network(), network()
    options = {"opt_level": level, "max_loss_scale": 256, "verbosity": 0}
    amp._amp_state.reset()
    model = wrap(amp.initialize(model, **options) if amp_first else model)
    optimizer = make(model.parameters(), lr=0.25, momentum=0.5)
    if not amp_first:
        amp.initialize(model, optimizer, **options)
    if level == "O1":  # so that the scale grows in the middle of a step
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 64.0, "unskipped": 1999}})
    plain, probe = torch.optim.SGD(reference.parameters(), lr=0.25, momentum=0.5), torch.randn(5, 4)
    start = reference(probe).detach()
    for step in range(4):
        optimizer.zero_grad()
        plain.zero_grad()
        overflows = level == "O1" and step == 2
        for index, kind in enumerate(passes):
            x = torch.randn(2 * size, 4)
            (reference(x) - 1).square().mean().backward()
            with unsynchronised(model) if kind == "local" else contextlib.nullcontext():
                out = model(x[2 * rank :][:2])
                if overflows and (rank, index) == (1, 0):
                    out = out + 1e4 * (out - out.detach()) * torch.tensor([1.0, 0.0])
                backward((out - 1).square().mean(), optimizer)
        optimizer.step()
        if not overflows:
            plain.step()
    with torch.no_grad():
        got, expected = model(probe), reference(probe)
    assert (got - expected).norm() < (0.01 if level == "O1" else 0.05) * (expected - start).norm()
    states = [None] * size
    dist.all_gather_object(states, amp.state_dict())
    assert states[0] == states[1]
    assert amp.report().skipped_steps == (level == "O1")


@pytest.mark.parametrize(
    "passes", [("sync",), ("sync", "sync"), ("local", "local", "sync", "local", "sync")]
)
@pytest.mark.parametrize(("level", "amp_first"), [("O1", True), ("O1", False), ("O4", True)])
@pytest.mark.parametrize("form", FORMS)
def test_two_ranks_train_as_one_process(on_ranks, form, level, amp_first, passes):
    on_ranks(2, follow_one_process, form, level, amp_first, passes)


def overflow_in_one_shard(rank, size, form):
    amp._amp_state.reset()
    model = FORMS[form][0](amp.initialize(network(), max_loss_scale=1024, verbosity=0))
    optimizer = FORMS[form][1](model.parameters(), lr=1.0)
    probe = torch.ones(1, 4)
    before = model(probe).detach()
    with amp.scale_loss(model(probe).mean(), optimizer) as scaled:
        scaled.backward()
        if rank == 1:
            grad = next(p.grad for p in reversed(list(model.parameters())) if p.grad is not None)
            getattr(grad, "to_local", lambda: grad)().fill_(torch.inf)
    optimizer.step()
    assert torch.equal(model(probe), before)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 512


@pytest.mark.parametrize("form", [form for form in FORMS if form != "zero"])
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(on_ranks, form):
    on_ranks(2, overflow_in_one_shard, form)


def refused(rank, size, form, amp_first):
    (wrap, make), model = FORMS[form], network()
    options = {"opt_level": "O2", "verbosity": 0}
    amp._amp_state.reset()
    if amp_first:
        model = wrap(amp.initialize(model, **options))
    elif form != "zero":
        model = wrap(model)
    optimizer, dtypes = make(model.parameters(), lr=1.0), [p.dtype for p in model.parameters()]
    with pytest.raises(RuntimeError, match=r'master weights.*opt_level="O1"'):
        if amp_first:
            backward(torch.ones((), requires_grad=True), optimizer)
        else:
            amp.initialize(model, optimizer, **options)
    assert [p.dtype for p in model.parameters()] == dtypes and "step" not in vars(optimizer)


@pytest.mark.parametrize("amp_first", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_masters_are_refused_with_the_level_to_use(on_ranks, form, amp_first):
    on_ranks(2, refused, form, amp_first)


def wrapped_first(rank, size):
    amp._amp_state.reset()
    wrapper = nn.parallel.DistributedDataParallel(network())
    with pytest.raises(RuntimeError, match="must come second"):
        amp.initialize(wrapper.module, opt_level="O2", verbosity=0)
    assert wrapper.module[0].weight.dtype == torch.float32


def test_a_wrapper_that_came_first_is_found_from_its_module(on_ranks):
    on_ranks(2, wrapped_first)


def resume(rank, size, level, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as helpers

    def build():
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        amp.initialize(model, optimizer, opt_level=level, loss_scale=128, verbosity=0)
        return nn.parallel.DistributedDataParallel(model), optimizer

    def fit(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            backward(model(torch.ones(2, 4) * (rank + 1)).square().mean(), optimizer)
            optimizer.step()
        return copy.deepcopy(list(amp.master_params(optimizer)))

    def states(model, optimizer):
        if level == "O1":
            return dict(zip("mo", helpers.get_state_dict(model, optimizer), strict=True))
        with pytest.raises(RuntimeError, match=r'opt_level="O1".*optimizer.state_dict\(\)'):
            helpers.get_state_dict(model, optimizer)
        return {"m": helpers.get_model_state_dict(model), "o": optimizer.state_dict()}

    amp._amp_state.reset()
    first, second = build(), build()
    fit(*first, 3)
    dcp.save(states(*first), checkpoint_id=folder)
    fit(*second, 1)
    loaded = states(*second)
    dcp.load(loaded, checkpoint_id=folder)
    if level == "O1":
        helpers.set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    else:
        helpers.set_model_state_dict(second[0], loaded["m"])
        second[1].load_state_dict(loaded["o"])
    assert_close(fit(*second, 2), fit(*first, 2), atol=0, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_distributed_checkpoint_resumes_exactly(on_ranks, level, tmp_path):
    on_ranks(2, resume, level, str(tmp_path / "checkpoint"))
