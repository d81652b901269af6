"""Steps that only the device knows to be skipped, with flags that arrive late as on a GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex_compat._update.guard import StepGuard
from apex_compat._update.readback import Readback
from apex_compat.optimizers import FusedAdam, _base, _counts

from . import reference as ref
from .test_rules import MAIN, cases


class Stream:
    """Stands in for Readback. A value arrives once ``lag`` later steps have been queued."""

    def __init__(self, lag):
        self.lag, self.now, self.waits = lag, 0, 0

    def __call__(self, source):
        stream, due = self, self.now + self.lag

        class Late(Readback):
            def ready(self):
                return stream.now >= due

            def values(self):
                stream.waits += not self.ready()
                return super().values()

        return Late(source)


def guarded_step(optimizer, params, seed, skip):
    ref.give_gradients(params, seed, torch.nan if skip else 1)
    optimizer.amp_guard = StepGuard(torch.tensor([skip], dtype=torch.int32), {})
    optimizer.step()


@cases(MAIN)
@settings(max_examples=8)
@given(skips=st.lists(st.booleans(), min_size=8, max_size=8), lag=st.integers(1, 9))
def test_late_flags_change_no_result_and_cause_no_wait(cls, rule, options, skips, lag):
    params, stream = ref.parameters(), Stream(lag)
    optimizer = cls(params, **options)
    guarded_step(optimizer, params, 99, False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_counts, "Readback", stream)
        patch.setattr(_base, "Readback", stream)
        for stream.now, skip in enumerate(skips):
            guarded_step(optimizer, params, stream.now, skip)
    assert stream.waits == 0
    seeds = [99, *(seed for seed, skip in enumerate(skips) if not skip)]
    ref.assert_near(params, ref.follow(rule, seeds, **options))
    assert int(optimizer.state_dict()["param_groups"][0].get("step", len(seeds))) == len(seeds)


def test_a_group_added_while_flags_are_on_their_way_counts_from_one(monkeypatch):
    monkeypatch.setattr(_counts, "Readback", Stream(lag=99))
    params = ref.parameters()
    optimizer = FusedAdam(params[:1], lr=0.1)
    for seed, skip in enumerate([False, True, True]):
        guarded_step(optimizer, params, seed, skip)
    optimizer.add_param_group({"params": params[1:]})
    guarded_step(optimizer, params, 3, False)
    assert [group["step"] for group in optimizer.state_dict()["param_groups"]] == [2, 1]
    ref.assert_near(params[:1], ref.follow(ref.adam, [0, 3], lr=0.1)[:1])
    ref.assert_near(params[1:], ref.follow(ref.adam, [3], lr=0.1)[1:])


def test_a_skipped_first_step_leaves_no_trace():
    params = ref.parameters()
    optimizer = FusedAdam(params)
    before = optimizer.state_dict()
    guarded_step(optimizer, params, 0, True)
    assert optimizer.state_dict() == before


def test_a_host_count_refuses_to_be_frozen_into_a_graph(monkeypatch):
    params = ref.parameters()
    optimizer = FusedAdam(params)
    guarded_step(optimizer, params, 0, False)
    monkeypatch.setattr(_base, "capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        optimizer.step()


@pytest.mark.gpu
def test_capturable_adam_replays_in_a_cuda_graph():
    params = ref.parameters("cuda")
    optimizer = FusedAdam(params, lr=0.1, capturable=True)
    ref.give_gradients(params, 0)
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    graph.replay()
    ref.assert_near(params, ref.follow(ref.adam, [0, 0, 0], lr=0.1))
