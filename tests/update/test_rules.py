"""Random sequences of calls, against a plain model of the rules in Python floats."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from tests.training import backward, dynamic, loss_for, master, one_weight

LR, WINDOW, CEILING = 2.0**-6, 3, 1024.0

ACTIONS = st.one_of(
    st.tuples(st.just("backward"), st.sampled_from([-2.0, -0.5, 0.25, 1.0, 3.0])),
    st.tuples(st.just("backward"), st.sampled_from([100.0, 30000.0])),  # may overflow
    st.tuples(st.sampled_from(["clip", "zero_grad", "step", "step", "save", "load"])),
)


class Rules:
    """One weight under Adam, with apex's dynamic scale."""

    def __init__(self):
        self.weight, self.m, self.v, self.t = 1.0, 0.0, 0.0, 0
        self.scale, self.unskipped = CEILING, 0
        self.grad, self.skip = None, False

    def backward(self, gradient):
        if abs(gradient) * self.scale >= 65520:  # rounds to infinity in fp16
            self.grad, self.skip, self.scale, self.unskipped = math.inf, True, self.scale / 2, 0
            return
        self.grad = (self.grad or 0.0) + gradient
        self.unskipped += 1
        if self.unskipped == WINDOW:
            self.scale, self.unskipped = min(2 * self.scale, CEILING), 0

    def clip(self):
        if self.grad is not None and not self.skip:
            self.grad *= min(1.0, 1.0 / (abs(self.grad) + 1e-6))

    def zero_grad(self):
        self.grad, self.skip = None, False

    def step(self):
        if self.grad is not None and not self.skip:
            self.t += 1
            self.m = 0.9 * self.m + 0.1 * self.grad
            self.v = 0.999 * self.v + 0.001 * self.grad**2
            m, v = self.m / (1 - 0.9**self.t), self.v / (1 - 0.999**self.t)
            self.weight -= LR * m / (math.sqrt(v) + 1e-3)
        self.zero_grad()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("adam", [torch.optim.Adam, FusedAdam])
@settings(max_examples=60)
@given(actions=st.lists(ACTIONS, min_size=8, max_size=40))
def test_any_sequence_follows_the_rules(level, adam, actions):
    def build():
        built = dynamic(one_weight(1.0), level, make=lambda p, lr: adam(p, lr=lr, eps=1e-3), lr=LR)
        amp._amp_state.loss_scalers[0]._scale_seq_len = WINDOW
        return built

    def save():
        states = model.state_dict(), optimizer.state_dict(), amp.state_dict()
        return copy.deepcopy((*states, rules))

    (model, optimizer), rules = build(), Rules()
    saved = save()
    for action, *arguments in actions:
        if action == "save":
            saved = save()
        elif action == "load":
            model, optimizer = build()
            *states, rules = copy.deepcopy(saved)
            for target, state in zip((model, optimizer, amp), states, strict=True):
                target.load_state_dict(state)
            rules.zero_grad()
        elif action != "step" or rules.grad is not None:  # FusedAdam counts even an empty step
            getattr(rules, action)(*arguments)
            if action == "backward":
                backward(loss_for(model, *arguments), optimizer)
            elif action == "clip":
                torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
            else:
                getattr(optimizer, action)()
            if action == "step":
                model.zero_grad()
        scaler = {"loss_scale": rules.scale, "unskipped": rules.unskipped}
        assert amp.state_dict() == {"loss_scaler0": scaler}
    assert master(optimizer).item() == pytest.approx(rules.weight, abs=2e-5)
    assert model.weight.item() == master(optimizer).to(model.weight.dtype).item()
