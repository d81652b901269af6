"""The choice between our depthwise kernels and torch's, on a clock that the test controls."""

import collections

import pytest
import torch

from apex_compat import _kernels
from apex_compat._kernels import depthwise
from apex_compat._kernels.depthwise import race
from apex_compat._kernels.runtime.cpu import CpuBackend

from .reference import Depthwise, assert_matches, deterministic, leaves

CASE = Depthwise()


class Contest:
    """Makes the CPU pass for a GPU, where a call of each side takes the given time."""

    def __init__(self, monkeypatch):
        self.cost, self.now, self.calls = {}, 0, collections.Counter()
        for kernel in depthwise.FAMILY.kernels:
            kernel.choose(torch.device("cpu"))  # its first-use check must not count
            monkeypatch.setattr(kernel, "native", self._timed("ours", kernel.native))
            monkeypatch.setattr(kernel, "definition", self._timed("torch", kernel.definition))
        monkeypatch.setattr(race, "torch_won", {})
        monkeypatch.setattr(race, "_on_gpu", lambda tensor: True)
        monkeypatch.setattr(race, "_clock", lambda device: self.now)

    def _timed(self, side, function):
        def call(*args):
            self.calls[side] += 1
            if self.cost[side] is None:
                raise torch.cuda.OutOfMemoryError
            self.now += self.cost[side]
            return function(*args)

        return call

    def step(self, case=CASE, **cost):
        """Check a forward and a backward pass, and give the calls of each side."""
        self.cost = cost
        self.calls.clear()
        first, *rest = case.tensors()
        assert_matches(case, leaves([first.bfloat16(), *rest]))
        return dict(self.calls)


@pytest.fixture(autouse=True)
def benchmark_mode(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


@pytest.fixture
def contest(monkeypatch):
    return Contest(monkeypatch)


@pytest.mark.parametrize(("winner", "loser"), [("ours", "torch"), ("torch", "ours")])
def test_each_shape_is_timed_once_and_keeps_its_winner(contest, winner, loser):
    assert set(contest.step(**{winner: 1, loser: 2})) == {"ours", "torch"}
    assert contest.step(**{winner: 2, loser: 1}) == {winner: 3}
    contest.step(Depthwise(batch=1), **{winner: 2, loser: 1})
    assert contest.step(Depthwise(batch=1), **{winner: 2, loser: 1}) == {loser: 3}


def test_the_report_says_when_torch_won(contest):
    _kernels.reset_usage()
    contest.step(ours=2, torch=1)
    assert {use.reason for use in _kernels.usage()} == {
        "torch's own kernel is faster for this shape"
    }


def test_without_cudnn_benchmark_nothing_is_timed_and_no_winner_counts(contest, monkeypatch):
    contest.step(ours=2, torch=1)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    assert contest.step(ours=2, torch=1) == {"ours": 3}
    assert contest.step(Depthwise(batch=1), ours=2, torch=1) == {"ours": 3}


def test_deterministic_algorithms_always_take_ours(contest):
    contest.step(ours=2, torch=1)
    with deterministic():
        assert contest.step(ours=2, torch=1) == {"ours": 3}


def test_so_does_the_older_flag_of_cudnn(contest, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert contest.step(ours=2, torch=1) == {"ours": 3}


def test_a_kernel_of_torch_that_fails_loses(contest):
    contest.step(ours=2, torch=None)
    assert contest.step(ours=2, torch=1) == {"ours": 3}


def test_nothing_is_timed_during_a_graph_capture(contest, monkeypatch):
    monkeypatch.setattr(CpuBackend, "capturing", lambda self: True)
    assert contest.step(ours=2, torch=1) == {"ours": 3}
    assert not race.torch_won


def test_only_so_many_shapes_are_remembered(contest, monkeypatch):
    monkeypatch.setattr(race, "_MOST_SHAPES", 2)
    contest.step(ours=1, torch=2)
    assert len(race.torch_won) == 2


@pytest.mark.gpu
def test_a_real_race_gives_the_right_values(monkeypatch):
    monkeypatch.setattr(race, "torch_won", {})
    assert_matches(CASE, leaves(CASE.tensors(), "cuda", torch.half))
    assert len(race.torch_won) == 3
