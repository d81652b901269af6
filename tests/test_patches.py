"""Every patch is in the docs' table, and is gone when its last owner is."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint.state_dict
from torch import nn

import apex_compat
from apex_compat import _patches, amp
from tests.scope.test_replay import Drawn, OnlyFloat, Recompute
from tests.training import backward, batch, start

pytestmark = [pytest.mark.filterwarnings("ignore:apex_compat"), pytest.mark.slow]
GROUPS = {name: getattr(_patches, name) for name in ("SCOPES", "MODELS", "HANDLE", "PROTECTION")}


def namespaces():
    """What every torch module and class holds, read without the registry."""
    modules = [m for name, m in list(sys.modules.items()) if re.match(r"torch\b|sys$", name) and m]
    classes = [v for m in modules for v in list(vars(m).values()) if issubclass(type(v), type)]
    classes += [Drawn, OnlyFloat, Recompute, OnlyFloat._backward_cls, Recompute._backward_cls]
    held = {
        (id(owner), name): value
        for owner in modules + classes
        for name, value in list(vars(owner).items())
        if callable(value) or name.startswith("_amp") or hasattr(type(value), "__get__")
    }
    hooks = nn.modules.module._global_module_registration_hooks
    kernels = torch._C._dispatch_has_kernel_for_dispatch_key("aten::exp", "AutocastCPU")
    return held, dict(hooks), kernels


def use_everything():
    """Returns the labels that were in effect, by group."""
    plan = [("by hand", ["function"]), ("reentrant", ["linear"])]
    protection = apex_compat.protect()
    amp.register_float_function(torch, "tanh")
    pairs = [start(Drawn(plan), level) for level in ("O1", "O2")]
    pairs.append((copy.deepcopy(pairs[1][0]), None))
    for model, optimizer in pairs[:2]:
        backward(model(batch()).sum(), optimizer)
    with torch.autocast("cpu", torch.float16):
        Drawn(plan)(batch())
    handle = amp.init()
    labels = {name: group.labels() for name, group in GROUPS.items()}
    handle._deactivate()
    protection.undo()
    for model, optimizer in pairs:
        assert _patches.SCOPES and _patches.MODELS
        amp.restore(model, optimizer)
    return labels


def test_the_docs_list_exactly_the_patches():
    text = Path(__file__).parents[1].joinpath("docs/architecture.md").read_text("utf-8")
    table = text.partition("## What is patched")[2].partition("\n## ")[0]
    listed = {name: set() for name in GROUPS}
    for group, cell in re.findall(r"(?m)^\| `([A-Z]+)` \| (.+?) \|", table):
        listed[group] |= set(cell.replace("`", "").split("; "))
    assert use_everything() == listed


def test_restoring_the_last_model_leaves_torch_and_the_users_classes_as_they_were():
    use_everything()  # torch imports and wraps things of its own on first use
    held, *rest = namespaces()
    use_everything()
    now, *rest_now = namespaces()
    assert [key for key in now.keys() | held.keys() if now.get(key) is not held.get(key)] == []
    assert rest_now == rest and not rest[1] and not any(GROUPS.values())
    assert [name for _, name in now if name in ("_amp_casts", "_amp_history")] == []
    assert not hasattr(Drawn.forward, "__wrapped__")
    assert type(vars(OnlyFloat)["forward"]) is staticmethod


def test_a_registered_function_comes_back_with_the_next_initialize():
    amp.register_float_function(torch, "tanh")
    amp.restore(*start(nn.Linear(1, 1)))
    assert torch.tanh is torch._C._VariableFunctions.tanh
    start(nn.Linear(1, 1))
    assert torch.tanh(torch.ones(1).half()).dtype == torch.float32
