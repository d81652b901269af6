"""What the first release stored opens whole, and trains on as it did there."""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from apex_compat import amp
from tests.stored.runs import LEVELS, OPTIMIZERS, build, train

pytestmark = [pytest.mark.parametrize("level", LEVELS), pytest.mark.parametrize("name", OPTIMIZERS)]

#: For another CPU's rounding. A lost moment or count would move a weight by 0.01 or more.
TOLERANCE = {"O0": 1e-5, "O1": 2e-4, "O2": 2e-4, "O3": 2e-3, "O4": 2e-3, "O5": 2e-3}


@pytest.fixture(scope="module")
def stored():
    content = lzma.decompress(Path(__file__).with_name("format_1.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


def assert_resumes(model, optimizer, run, level):
    assert_close(model.state_dict(), run["states"][0], atol=0, rtol=0)
    assert_close([p.detach() for p in amp.master_params(optimizer)], run["held"], atol=0, rtol=0)
    assert_close(train(model, optimizer), run["later"], atol=TOLERANCE[level], rtol=0)


def test_state_dicts(stored, level, name):
    run, (model, optimizer) = stored[level, name], build(level, name, seed=1)
    for target, state in zip((model, optimizer, amp), copy.deepcopy(run["states"]), strict=True):
        target.load_state_dict(state)
    assert amp.state_dict() == run["states"][2]
    assert optimizer.state_dict().keys() == run["states"][1].keys()
    assert_resumes(model, optimizer, run, level)


def test_pickled_model_and_optimizer(stored, level, name):
    run = stored[level, name]
    build(level, name, seed=1)
    assert_resumes(*run["objects"], run, level)
