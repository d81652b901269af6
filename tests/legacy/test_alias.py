import argparse
import collections
import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import sys

import pytest
import torch

import apex_compat
from apex_compat._catalog.names import PROVIDED


def test_every_module_is_the_same_object_under_both_names(installed):
    for name in PROVIDED:
        ours = name.replace("apex", "apex_compat", 1)
        assert importlib.import_module(name) is importlib.import_module(ours)
        assert sys.modules[name].__spec__.name == ours


def test_importing_a_submodule_keeps_the_object_of_the_same_name(installed):
    state = apex_compat.amp._amp_state
    from apex.amp._amp_state import _amp_state

    assert _amp_state is state is apex_compat.amp._amp_state


def test_libraries_that_probe_for_apex_find_it(installed):
    assert importlib.util.find_spec("apex").origin == apex_compat.__file__
    assert importlib.metadata.version("apex") == "0.1"
    assert importlib.util.find_spec("apex.amp")
    assert importlib.util.find_spec("apex.transformer") is None
    assert "apex" not in [found.name for found in importlib.metadata.distributions()]


def test_a_module_that_was_left_out_names_its_replacement(installed):
    with pytest.raises(ImportError, match=r"torch\.profiler"):
        from apex import pyprof  # noqa: F401
    with pytest.raises(ImportError, match="Megatron"):
        import apex.transformer.functional
    with pytest.raises(ImportError, match=r"apex_compat\.mlp"):
        import mlp_cuda  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"apex\.typo"):
        import apex.typo  # noqa: F401


def test_an_object_that_apex_pickled_loads(installed):
    layer = apex_compat.normalization.FusedLayerNorm(3, eps=0.5)
    pickled = pickle.dumps(layer, protocol=2).replace(b"apex_compat.", b"apex.")
    x = torch.arange(3.0)
    torch.testing.assert_close(pickle.loads(pickled)(x), torch.layer_norm(x, [3], eps=0.5))


@pytest.mark.parametrize(
    ("file", "kind"), [("multi_tensor_apply/a.py", "NVIDIA's apex"), ("views.py", "an unrelated")]
)
def test_shadowing_another_apex_is_announced(installed, write, load, capsys, file, kind):
    write(f"apex/{file}", "")
    write("apex/__init__.py", "raise RuntimeError('must not run')")
    assert load("apex") is apex_compat
    assert f"shadowing {kind}" in capsys.readouterr().err


def test_an_apex_that_was_already_imported_comes_back(write, load, capsys):
    write("apex/__init__.py", "")
    other = load("apex")
    with apex_compat.install():
        assert load("apex") is apex_compat
    assert load("apex") is other
    assert "imported before install()" in capsys.readouterr().err


def test_uninstall_takes_everything_back(monkeypatch):
    def snapshot():
        patched = (torch, torch.Tensor, collections, argparse.ArgumentParser)
        return [
            *(dict(vars(owner)) for owner in patched),
            *(sys.meta_path[:], sys.path_hooks[:], dict(os.environ)),
            set(torch.serialization.get_safe_globals()),
        ]

    def use():
        apex_compat.install(trust_checkpoints=True)
        apex_compat.install(bf16=True, report=True)
        exec("import apex.amp, amp_C; from torch._six import inf; from collections import Set")
        with pytest.raises(FileNotFoundError):
            torch.load("missing.pt")
        apex_compat.uninstall()

    monkeypatch.setenv("LOCAL_RANK", "0")
    importlib.import_module("apex_compat.amp")
    importlib.import_module("apex_compat.fp16_utils")
    before = snapshot()
    use()
    assert snapshot() == before
    for name in ("apex", "apex.amp", "amp_C", "torch._six"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_bad_options_leave_the_earlier_installation_in_place(installed, tmp_path):
    with pytest.raises(TypeError, match="trust_checkpoints must be True or False, not 'no'"):
        apex_compat.install(trust_checkpoints="no")
    with pytest.raises(ValueError, match="is a folder"):
        apex_compat.install(report=tmp_path)
    assert importlib.import_module("apex") is apex_compat
