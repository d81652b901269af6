"""Ranks under amp train as one fp32 process does on the whole batch, and agree bit for bit."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from apex_compat.parallel import DistributedDataParallel, convert_syncbn_model

pytestmark = pytest.mark.slow

COUNTS = (5, 1, 3)
OURS = functools.partial(DistributedDataParallel, message_size=20)
TORCHS = functools.partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# A large eps keeps Adam from magnifying the rounding of gradients that are nearly zero.
FUSED_ADAM = functools.partial(FusedAdam, lr=0.01, eps=0.1)
# Of the change in the weights. At O3 the weights themselves round in every step.
TOLERANCE = {"O0": 1e-5, "O1": 0.01, "O2": 0.01, "O3": 0.05, "O4": 0.05, "O5": 0.05}


class Net(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first = nn.Linear(4, 6, bias=False)
        self.norm = nn.BatchNorm1d(6)
        self.shared = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = self.norm(self.first(x))
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True) if self.reentrant else self.shared(x)
        return x


@contextlib.contextmanager
def unsynchronised(wrapper):
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.disable_allreduce()
        yield
        wrapper.enable_allreduce()
    else:
        with wrapper.no_sync():
            yield


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def train(rank, size, level, wrap, make_optimizer, passes=("sync",), overflow=None):
    """Each step has these backward ``passes``. Rank 1 overflows at ``overflow = (step, pass)``."""
    # torch's wrapper refuses a parameter that two reentrant checkpoints share.
    reference = Net(reentrant=wrap is OURS)
    for param in reference.parameters():
        param.data = param.data.bfloat16().half().float()  # The same start at every level.
    start = flat(reference.parameters())
    reference_optimizer = make_optimizer(reference.parameters())
    model = convert_syncbn_model(copy.deepcopy(reference))
    model, optimizer = amp.initialize(
        model, make_optimizer(model.parameters()), opt_level=level, max_loss_scale=256, verbosity=0
    )
    wrapper = wrap(model)
    mine, total = slice(sum(COUNTS[:rank]), sum(COUNTS[: rank + 1])), sum(COUNTS[:size])

    for step in range(4):
        optimizer.zero_grad()
        reference_optimizer.zero_grad()
        for index, kind in enumerate(passes):
            x, target = torch.randn(total, 4), torch.randn(total, 6)
            ((reference(x) - target).square().sum() / total).backward()
            with unsynchronised(wrapper) if "local" in kind else contextlib.nullcontext():
                loss = (wrapper(x[mine]) - target[mine]).square().sum() * size / total
                if rank == 1 and (step, index) == overflow:
                    loss = loss + model.shared[0].bias.sum().mul(0).abs().sqrt()  # A NaN gradient.
                with amp.scale_loss(loss, optimizer, delay_unscale="delay" in kind) as scaled:
                    scaled.backward()
        optimizer.step()
        if overflow is None or step != overflow[0]:
            reference_optimizer.step()

    for tensors in (model.state_dict().values(), amp.master_params(optimizer)):
        own = flat(tensors)
        of_rank_0 = own.clone()
        dist.broadcast(of_rank_0, 0)
        assert_close(own, of_rank_0, rtol=0, atol=0)
    assert model.unused.weight.grad is None
    expected = flat(reference.parameters())
    error = (flat(model.parameters()) - expected).norm() / (expected - start).norm()
    # The half weights are roundings of their masters.
    rounding = torch.finfo(model.first.weight.dtype).eps * start.norm() / (expected - start).norm()
    assert error < TOLERANCE[level] + rounding / 2, error
    assert_close(model.norm.running_var.float(), reference.norm.running_var, rtol=0.03, atol=0)
    if level in ("O1", "O2"):
        scale = amp.state_dict()["loss_scaler0"]["loss_scale"]
        scales = [torch.empty(()) for _ in range(size)]
        dist.all_gather(scales, torch.tensor(scale))
        assert set(flat(scales).tolist()) == {scale}, scales
        assert (scale == 256) == (overflow is None), scale


@pytest.mark.parametrize("make_optimizer", [SGD, FUSED_ADAM], ids=["sgd", "fused_adam"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("size", [2, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all(on_ranks, size, level, make_optimizer):
    on_ranks(size, train, level, OURS, make_optimizer, ("sync",), (1, 0))


@pytest.mark.parametrize(
    "passes", [("sync",), ("sync", "sync"), ("local", "local", "sync"), ("local, delay", "sync")]
)
@pytest.mark.parametrize("level", TOLERANCE)
@pytest.mark.parametrize("wrap", [OURS, TORCHS], ids=["ours", "torch"])
def test_every_level_accumulates_and_averages(on_ranks, wrap, level, passes):
    on_ranks(2, train, level, wrap, SGD, passes)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wrap", [OURS, TORCHS], ids=["ours", "torch"])
def test_an_overflow_in_an_unsynchronised_pass_reaches_every_rank(on_ranks, wrap, level):
    on_ranks(2, train, level, wrap, SGD, ("local", "sync"), (1, 0))


def start_apart(rank, size, wrap):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, rank + 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=8, verbosity=0)
    wrapper = wrap(model)
    with amp.scale_loss(wrapper(torch.ones(1, 1)).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert model.weight.item() == 2


@pytest.mark.parametrize("wrap", [OURS, TORCHS], ids=["ours", "torch"])
def test_the_broadcast_after_initialize_reaches_the_masters(on_ranks, wrap):
    on_ranks(2, start_apart, wrap)
