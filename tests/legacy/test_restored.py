"""The removed APIs give their old results, under the alias and after migration alike."""

import collections
import importlib
import inspect
import sys
import types

import pytest
import torch

import apex_compat
from apex_compat._catalog.removed import REMOVED, REMOVED_MODULES
from apex_compat.migrate.files import migrate_file
from tests import torchscript

OLD_MODULE = """
import collections, inspect
import numpy as np
import torch
from collections import Iterable, OrderedDict
from torch._six import container_abcs, inf, string_classes

def accuracy(output, target, k):
    _, pred = output.topk(k, 1, True, True)
    correct = pred.t().eq(target.view(1, -1).expand(k, -1))
    return correct[:k].view(-1).float().sum(0).item()

def assigned(x):
    mask = torch.tensor([1, 0, 1]).byte()
    x[~mask] = 8
    return x

def results():
    x, keep = torch.arange(3.0), torch.tensor([1, 0, 1], dtype=torch.uint8)
    batches = iter(torch.utils.data.DataLoader([5, 6]))
    optimizer = torch.optim.SGD([x], lr=1)
    return [
        accuracy(torch.tensor([[3.0, 2, 1], [1, 2, 3], [3, 2, 1]]), torch.tensor([0, 1, 2]), 2),
        x.masked_fill(keep, 9).tolist(),
        x.masked_fill(~keep, 9).tolist(),
        x.masked_fill((~keep).view(3), 9).masked_fill(1 - (x < 2), 7).tolist(),
        assigned(x.clone()).tolist(),
        torch.optim.Adam([x], betas=(0, 0.5)).defaults["betas"],
        torch.stft(torch.ones(4), 4, center=False).tolist(),
        x.to("cpu", async=True).masked_select(keep).tolist(),
        batches.next().item(),
        (np.zeros(1, np.float).dtype.name, np.int(2.5), -np.Inf, np.product([2, 3])),
        isinstance({}, collections.Mapping) and Iterable is container_abcs.Iterable,
        (inf, isinstance("", string_classes), torch._six.PY3),
        inspect.getargspec(accuracy).args,
        torch.symeig(torch.tensor([[2.0, 0], [7, 1]]), eigenvectors=True)[0].tolist(),
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, verbose=True, patience=3).patience,
    ]
"""
INF = float("inf")
OLD_RESULTS = [
    2,
    [9, 1, 9],
    [0, 9, 2],
    [0, 9, 7],
    [0, 8, 2],
    (0, 0.5),
    [[[4, 0]], [[0, 0]], [[0, 0]]],
    [0, 2],
    5,
    ("float64", 2, -INF, 6),
    True,
    (INF, True, True),
    ["output", "target", "k"],
    [1, 2],
    3,
]


def test_an_old_module_runs_as_it_is_and_the_common_methods_stay_unpatched(installed, write, load):
    pytest.importorskip("numpy")
    write("old.py", OLD_MODULE)
    assert load("old").results() == OLD_RESULTS
    assert not {"__getitem__", "view", "masked_fill", "masked_select", "cuda", "to"} & set(
        vars(torch.Tensor)
    )


def test_the_same_module_runs_alone_once_migrated(write, load):
    pytest.importorskip("numpy")
    path = write("old.py", OLD_MODULE)
    outcome = migrate_file(path)
    path.write_bytes(outcome.after)
    assert not outcome.findings
    assert load("old").results() == OLD_RESULTS


@pytest.mark.parametrize("header", ["import torch", "from torch import nn"])
def test_torchscript_compiles_the_rewritten_source(installed, write, load, header):
    write("old.py", header + "\ndef f(x, mask): return x.masked_fill(mask, 9.0)")
    scripted = torchscript.script(load("old").f)
    assert scripted(torch.zeros(2), torch.tensor([0, 1]).byte()).tolist() == [0, 9]


def test_an_installed_package_gets_the_names_but_is_not_rewritten(
    installed, write, load, monkeypatch, capsys
):
    code = "from collections import Sized\ndef flat(x): return x[:2].view(-1).sum()"
    monkeypatch.syspath_prepend(write("site-packages/library.py", code).parent)
    assert load("library").Sized is collections.abc.Sized
    assert "library.py:1: restored collections.Sized" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="view size"):
        load("library").flat(torch.zeros(3, 3).t())


@pytest.mark.parametrize("module", sorted({name.rpartition(".")[0] for name in REMOVED}))
def test_every_name_resolves_and_one_that_exists_is_untouched(module):
    pytest.importorskip(module.partition(".")[0])
    existing = {} if module in REMOVED_MODULES else dict(vars(importlib.import_module(module)))
    with apex_compat.install():
        for name in REMOVED:
            parent, _, attribute = name.rpartition(".")
            if parent == module:
                value = getattr(importlib.import_module(module), attribute)
                assert module == "torch" or value is existing.get(attribute, value)
        assert not hasattr(importlib.import_module(module), "never_existed")


def test_a_function_that_torch_still_has_is_not_replaced(monkeypatch):
    monkeypatch.setattr(torch, "qr", torch.linalg.qr, raising=False)
    with apex_compat.install():
        assert torch.qr is torch.linalg.qr


def test_getargspec_has_its_four_fields(installed):
    spec = inspect.getargspec(lambda a, b=1, *c, **d: None)
    assert (*spec, spec.keywords) == (["a", "b"], "c", "d", (1,), "d")


def test_any_dataloader_iterator_has_next(installed):
    batches = iter(torch.utils.data.DataLoader([5]))
    assert batches.next().item() == 5
    with pytest.raises(StopIteration):
        batches.next()


def test_the_cells_of_a_notebook_are_rewritten(monkeypatch):
    shell = types.SimpleNamespace(input_transformers_post=[])
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    with apex_compat.install():
        (transform,) = shell.input_transformers_post
        assert transform(["x = 1\n", "x.cuda(async=True)\n"])[1] == "x.cuda(non_blocking=True)\n"
    assert not shell.input_transformers_post
