"""Each private torch name means what we take it to mean, and losing one is never silent."""

import ast
import json
from pathlib import Path

import pytest
import torch

from apex_compat import _torch_private as private
from apex_compat import _torch_support
from apex_compat.cli import machine
from tests.cli.conftest import _warm_parent, warm_python  # noqa: F401

#: Internal, although they start with no underscore.
UNMARKED = """
    BackwardCFunction DeferredInit DispatchKey DispatchKeySet PythonDispatcher PythonTLSSnapshot
    TensorGuards apply decompose dirty_tensors hooks_dict_ref queue_callback redispatch skip_code
    to_save unpack_hook unwrap_if_wrapper
""".split()


def private_names():
    found = set(UNMARKED)
    for node in ast.walk(ast.parse(Path(private.__file__).read_text())):
        text = getattr(node, "attr", None) or getattr(node, "value", None)
        name = text.rpartition(".")[2] if isinstance(text, str) else ""
        if name.isidentifier() and name.startswith("_") and not name.endswith("__"):
            found.add(name)
    return sorted(found - {"_C"})


@pytest.mark.parametrize("feature", _torch_support.FEATURES, ids=lambda feature: feature.name)
def test_this_torch_has_what_each_feature_needs(feature):
    assert feature.works


def test_the_names_of_the_backward_pass():
    """No probe may run one, so they are tried here."""
    seen = []

    def hook(grad):
        seen.extend([private.in_backward(), private.current_node().name()])
        private.queue_callback(lambda: seen.append("ended"))

    out = torch.ones(1, requires_grad=True).exp()
    out.register_hook(hook)
    private.run_backward((out,), (torch.ones(1),), False, False, (), True, True)
    assert (seen, private.graph_task_id()) == ([True, "ExpBackward0", "ended"], -1)


def test_probes_draw_no_random_numbers():
    state = torch.get_rng_state()
    for feature in _torch_support.FEATURES:
        feature._probe()
    assert torch.equal(torch.get_rng_state(), state)


def test_doctor_says_that_a_newer_torch_is_tried_and_what_it_lacks(monkeypatch):
    assert "newer" not in str(list(machine.versions()))
    monkeypatch.setattr(_torch_support, "NEWEST", (2, 0))
    monkeypatch.setattr(_torch_support.op_table, "_works", False)
    printed = str(list(machine.versions()))
    assert "newer than those tested" in printed and "needed for the op table" in printed


@pytest.fixture
def without(warm_python):  # noqa: F811
    def run(*name):
        done = warm_python(Path(__file__).with_name("hide_private_name.py"), *name)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


_healthy = {}


@pytest.mark.slow
@pytest.mark.parametrize("name", private_names())
def test_losing_a_name_gives_one_warning_or_an_early_error_that_names_the_release(name, without):
    if not _healthy:
        _healthy.update(without())
        assert _healthy["errors"] == _healthy["warnings"] == []
    if name == "_cuda_getCurrentRawStream" and not torch.version.cuda:
        pytest.skip("only a CUDA build of torch has it")
    outcome = without(name)
    messages = outcome["errors"] + outcome["warnings"]
    assert messages and len(outcome["warnings"]) <= 1
    assert [text for text in messages if f"torch {torch.__version__} has changed" not in text] == []
    for use, values in outcome["results"].items():
        assert values == pytest.approx(_healthy["results"][use], abs=1e-3)
