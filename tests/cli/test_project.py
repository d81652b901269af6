"""``doctor PATH``, and the hint after a traceback."""

import json
import re
import sys

import pytest

from apex_compat.cli import main
from apex_compat.migrate.edits import Kind

TRAIN = """
open("ran", "w")
import numpy as np, torch
import torch.nn.functional as F
from apex import amp
from torch._six import inf
from transformers import AdamW
from torchvision.utils import save_image
x = np.zeros(3, np.float)
save_image(x, "a.png", range=(0, 1))
F.grid_sample(x, x)
state = torch.load("last.pt")
total = loss.data[0]  # not this loss.data[0]
np.fv(1), torch.never_existed
torch.distributed.all_reduce_multigpu([x])
import scipy.misc; scipy.misc.imread("a.png")
_, best = x.topk(2)
beam = best / 5
"""
HEALTHY = """
import os, numpy as np, torch, torchvision.models as models
from apex import amp
from torchvision.models.alexnet import AlexNet, model_urls
from numpy.lib import unique
try:
    from transformers import AdamW
    from apex.transformer import parallel_state
except ImportError:
    pass
if torch.__version__ < "1.0":
    from torch.utils.ffi import create_extension
os.path.getsize("a"), models.alexnet().features, torch.ops.mine.op, torch.nn.functional.relu
torch.load("a.pt"), torch.backends.cudnn.benchmark, np.random.rand, torch.float32.is_signed
"""


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(*paths):
        """The exit status, and the messages by heading and place."""
        status, listed = main(["doctor", *paths]), {}
        for block in capsys.readouterr().out.split("\n\n")[:-1]:
            heading, *lines = block.split("\n")
            for line in lines:
                place, message = line.strip().split(": ", 1)
                listed.setdefault(heading[:-1], {}).setdefault(place, []).append(message)
        return status, listed

    return run


def test_everything_is_listed_at_once_and_nothing_runs(doctor, write, tmp_path):
    write("train.py", TRAIN)
    status, listed = doctor("train.py")
    lines = {kind: [int(place[9:]) for place in places] for kind, places in listed.items()}
    assert lines == {
        Kind.RESTORED: [4, 5, 8, 9],
        Kind.OPTION: [10, 11, 17],
        Kind.LIBRARY: [6],
        Kind.EDIT: [12, 13, 14, 15],
    }
    assert "pip install 'transformers<4.50'" in listed[Kind.LIBRARY]["train.py:6"][0]
    assert len(listed[Kind.EDIT]["train.py:13"]) == 2
    assert status == 1 and not (tmp_path / "ran").exists()


def test_a_project_that_run_serves_needs_nobody(doctor, write):
    write("train.py", HEALTHY)
    write("vendored/transformers/__init__.py", "class AdamW: pass")
    write("vendored/tune.py", "from transformers import AdamW")
    write("DCNv2/src/vision.cpp", 'm.def("dcn_v2_forward", &f);')
    write("DCNv2/src/cuda/dcn.cu", "#include <THC/THC.h>")
    status, listed = doctor(".")
    assert (status, set(listed)) == (0, {Kind.RESTORED, Kind.OPTION})
    assert "stands in" in listed[Kind.RESTORED]["DCNv2/src/cuda/dcn.cu:1"][0]


def test_extensions_notebooks_and_unreadable_files_are_listed(doctor, write):
    write(
        "ops/roi.cu",
        """
        // AT_CHECK(old);
        #include <THC/THC.h>
        AT_CHECK(x.is_cuda());
        AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "new", [&] { f(x.type(), 1); });
        AT_DISPATCH_FLOATING_TYPES(
            x.contiguous().type(), "old", [&] {});
        """,
    )
    write("ops/fine.cpp", "#define AT_CHECK TORCH_CHECK\nAT_CHECK(true);")
    write("two.py", "print 'x'")
    cell = {"cell_type": "code", "source": ["import numpy\n", "numpy.pv(1)"]}
    write("a.ipynb", json.dumps({"cells": [cell], "nbformat": 4}))
    status, listed = doctor(".")
    assert list(listed[Kind.EXTENSION]) == ["ops/roi.cu:2", "ops/roi.cu:3", "ops/roi.cu:5"]
    assert status == 1 and list(listed[Kind.EDIT]) == ["a.ipynb:1", "two.py:1"]


def test_a_path_that_does_not_exist_is_named(doctor, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor("nowhere.py")
    assert "'nowhere.py' is not a file" in capsys.readouterr().err


DDP = """class Mine(torch.nn.parallel.DistributedDataParallel):
  __init__ = torch.nn.Module.__init__
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "options", "hint"),
    [
        ("torch.arange(3)[torch.tensor([2]) / 2]", [], "--as-torch 1.4"),
        ("torch.arange(3)[torch.tensor([2.0])]", ["--as-torch", "1.4"], None),
        ("torch.full((2,), 1).uniform_()", [], "--as-torch 1.4"),
        ("torch.tensor(1.0).data[0]", [], "loss.item()"),
        ("import tensorflow; tensorflow.contrib", [], "HParams"),
        (DDP + "Mine()._sync_params()", [], "super().forward()"),
        ("import numpy; numpy.fv", [], "numpy-financial"),
        ("from torch.utils.ffi import _wrap_function", [], "cpp_extension"),
        ("raise KeyError('names')", [], None),
    ],
)
def test_one_hint_follows_the_traceback(code, options, hint, warm_python, write):
    write("tensorflow.py", "")
    script = write("train.py", f"import torch\n{code}")
    run = warm_python("-m", "apex_compat", "run", *options, script)
    hints = re.findall(r"(?m)^apex_compat: (.*)", run.stderr.partition("Traceback")[2])
    assert run.returncode == 1 and [hint in each for each in hints] == [True] * bool(hint)


@pytest.mark.slow
def test_trust_takes_the_path_before_the_script(warm_python, write, tmp_path):
    import fractions

    import torch

    torch.save(fractions.Fraction(1, 3), tmp_path / "a.pt")
    script = write("train.py", "import torch\nprint(torch.load('a.pt'))")
    assert warm_python("-m", "apex_compat", "run", "--trust", "a.pt", script).stdout == "1/3\n"
