"""Starting Python on the virtual GPU, and several ranks on it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from tests.parallel.conftest import on_ranks, ranks  # noqa: F401
from tests.virtual_gpu import build

ROOT = Path(__file__).parents[2]


def launch(*arguments, cwd=ROOT, **variables):
    plain = {k: v for k, v in os.environ.items() if k not in ("VGPU_BUILD", "LD_PRELOAD")}
    plain |= {"PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-m", "tests.virtual_gpu", *arguments]
    return subprocess.run(command, cwd=cwd, env=plain, capture_output=True, text=True)


@pytest.mark.gpu
def test_a_child_gets_the_gpus_and_keeps_its_own_package_called_tests(tmp_path):
    (tmp_path / "tests.py").write_text("OWN = True")
    (tmp_path / "child.py").write_text(
        "import torch, tests\nprint(tests.OWN, torch.ones(2, device='cuda:1').sum().item())"
    )
    parent = "import subprocess, sys; sys.exit(3 + subprocess.call([sys.executable, sys.argv[1]]))"
    done = launch("-c", parent, tmp_path / "child.py")
    assert (done.returncode, done.stdout, done.stderr) == (3, "True 2.0\n", "")


INSTANT_STEP = """
import torch
from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from tests.training import backward, start
from tests.virtual_gpu import counts

model, optimizer = start(torch.nn.Linear(4, 4).cuda(), make=FusedAdam)
backward(model(torch.ones(2, 4).cuda()).sum(), optimizer)
optimizer.step()
backends = {kernel.backend for kernel in amp.report().kernels}
print(torch.ones(1, device="cuda").item(), counts().launches > 5, *backends)
"""


@pytest.mark.gpu
def test_instant_mode_launches_our_kernels_and_computes_nothing():
    done = launch("-c", INSTANT_STEP, VGPU_INSTANT="1")
    assert done.stdout == "0.0 True CUDA by NVRTC (sm_86)\n", done.stderr


def test_where_it_cannot_run_it_says_why():
    refused, fallen_back = (
        launch(*flag, "-c", "print(1)", PATH="") for flag in ([], ["--optional"])
    )
    assert (refused.returncode, refused.stdout, fallen_back.stdout) == (1, "", "1\n")
    assert "cannot run here: it needs" in refused.stderr


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_its_absence_skips_a_test_and_fails_it_in_ci(ci, outcome, request, monkeypatch):
    from tests.conftest import pytest_runtest_setup

    def refuse():
        raise build.Unavailable("it needs a reason.")

    monkeypatch.setattr(build, "torch_folder", refuse)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(request.node, "get_closest_marker", lambda name: name == "gpu" or None)
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="it needs a reason") as raised:
        pytest_runtest_setup(request.node)
    assert raised.type is outcome


def collectives(rank, size):
    assert dist.get_backend() == "nccl"
    for dtype in (torch.float16, torch.bfloat16, torch.int64):
        mine = (torch.arange(200_000) % 7 + rank).to(dtype)  # more than is sent at a time
        total, largest, first = mine.clone(), mine.clone(), mine.clone()
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.broadcast(first, 0)
        assert_close([total, largest, first], [2 * (mine - rank) + 1, mine - rank + 1, mine - rank])
    both, part = torch.empty(2), torch.empty(1)
    dist.all_gather_into_tensor(both, torch.tensor([rank + 1.0]))
    dist.reduce_scatter_tensor(part, both * (rank + 1), dist.ReduceOp.AVG)
    assert (both.tolist(), part.item()) == ([1.0, 2.0], 1.5 * (rank + 1))
    got = torch.empty_like(mine)
    swap = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert_close(got, mine + 1 - 2 * rank)


def subgroups(rank, size):
    """torch 2.16 makes these by splitting the default group's communicator."""
    last, both = dist.new_group([1]), dist.new_group()
    gathered, total = torch.empty(2), torch.tensor([rank + 1.0])
    dist.all_gather_into_tensor(gathered, total, both)
    if rank == 1:
        dist.all_reduce(total, group=last)
    assert (gathered.tolist(), total.item()) == ([1.0, 2.0], rank + 1)


def synchronised_norm(rank, size):
    whole = torch.randn(6, 3, 4, requires_grad=True)
    rows = slice(0, 2) if rank == 0 else slice(2, 6)
    mine, ours, single = (
        whole[rows].detach().requires_grad_(),
        nn.SyncBatchNorm(3),
        nn.BatchNorm1d(3),
    )
    got, expected = ours(mine), single(whole)
    got.sin().sum().backward()
    expected.sin().sum().backward()
    dist.all_reduce(ours.weight.grad)
    assert_close([got, mine.grad], [expected[rows], whole.grad[rows]])
    assert_close([ours.weight.grad, ours.running_var], [single.weight.grad, single.running_var])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("check", [collectives, subgroups, synchronised_norm])
def test_torchs_nccl_process_group_runs(check, on_ranks):  # noqa: F811
    on_ranks(2, check)
