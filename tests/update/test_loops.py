"""A few of the seeded loops of `loops`."""

import pytest

from apex_compat._update import gradients, masters, states
from tests.update.loops import first_difference

PARTS = 4


def only_read(flags):
    return [] if flags is None else flags.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_loops_follow_the_rules_bit_for_bit(part, device):
    seeds = range(part, 100 if device == "cpu" else 32, PARTS)
    assert list(filter(None, (first_difference(seed, device) for seed in seeds))) == []


@pytest.mark.parametrize(
    ("owner", "name", "planted"),
    [
        (masters.Pairs, "adopt_weight_edits", lambda self, flags=None: only_read(flags)),
        (masters.Pairs, "show_master_edits", lambda self: None),
        (masters.Pairs, "hand_out", masters.Pairs.adopt_weight_edits),
        (gradients.ScaledGradients, "undo", lambda self: None),
        (states.Passes, "stacked", lambda self: None),
    ],
)
def test_the_loops_find_a_planted_fault(owner, name, planted, monkeypatch):
    monkeypatch.setattr(owner, name, planted)

    def fails(seed):
        try:
            return first_difference(seed)
        except UserWarning:  # of the non-finite losses that follow
            return True

    assert any(map(fails, range(40)))
