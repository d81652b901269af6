"""Training runs compared with the traces that apex produced. See README.md."""

import importlib
import json
import platform
import types
from pathlib import Path

import pytest
import torch

import apex_compat
from tests.conformance import reference
from tests.conformance.registry import SCENARIOS

for name in ("levels", "loops", "interface"):
    importlib.import_module(f"tests.conformance.{name}")

EXPECTED = Path(__file__).parent / "expected"
CASES = [(name, level) for name, spec in SCENARIOS.items() for level in spec.levels]
#: These test the interface, or train without amp. Their traces need no reference to be exact.
NO_STEPS = {"disabled", "errors", "initialize_returns", "input_and_output_casts"}
EXACT_CASES = [
    (name, level)
    for name, level in CASES
    if level in ("O0", "O2", "O3") and level not in SCENARIOS[name].inexact and name not in NO_STEPS
]

pytestmark = pytest.mark.filterwarnings("ignore")

EXACT = (0.0, 0.0)
# Allowed error for losses and for other floats, as a share of the largest value in the same list.
TOLERANCE = {
    "O0": (1e-5, 1e-4),
    "O1": (5e-3, 3e-2),
    "O2": (2e-3, 2e-2),
    "O3": (3e-3, 1e-1),
    "fp16": (2e-3, 2e-2),
}


def differences(expected, actual, tolerance, path="trace", allowed=None):
    """Describe each difference. Floats below a key that starts with ~ get a tolerance."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        for key in expected:
            inner = tolerance[key != "~loss"] if key.startswith("~") else allowed
            yield from differences(expected[key], actual[key], tolerance, f"{path}/{key}", inner)
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for i, (want, got) in enumerate(zip(expected, actual, strict=True)):
            if allowed is None:
                yield from differences(want, got, tolerance, f"{path}[{i}]")
            elif not abs(want - got) <= allowed * max(map(abs, expected)):  # so that NaN fails
                yield f"{path}[{i}]: expected {want!r}, got {got!r}"
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield f"{path}: expected {expected!r}, got {actual!r}"


def like_the_recording(device):
    return json.loads((EXPECTED / "recorded_with.json").read_text()) == {
        "torch": torch.__version__,
        "device": device,
        "machine": platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
    }


@pytest.fixture(autouse=True)
def reproducible():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
    torch.set_num_threads(threads)


def recorded(name, level):
    return json.loads((EXPECTED / f"{name}.json").read_text())[level]


def trace_of(package, name, level, device):
    return json.loads(json.dumps(SCENARIOS[name].run(package, level, device)))


def reference_trace(name, level, device):
    return trace_of(types.SimpleNamespace(amp=reference.Amp()), name, level, device)


def from_recording(trace, name, level, device):
    spec = SCENARIOS[name]
    exact = like_the_recording(device) and level != "O1" and level not in spec.inexact
    tolerance = EXACT if exact else TOLERANCE[spec.precision.get(level, level)]
    return list(differences(recorded(name, level), trace, tolerance))


def from_reference(name, level, device):
    expected = reference_trace(name, level, device)
    return list(differences(expected, trace_of(apex_compat, name, level, device), EXACT))


@pytest.mark.parametrize(("name", "level"), CASES)
def test_trace_matches_apex(name, level, device):
    assert from_recording(trace_of(apex_compat, name, level, device), name, level, device) == []


@pytest.mark.parametrize(("name", "level"), EXACT_CASES)
def test_the_reference_matches_apex_and_we_match_it_bit_for_bit(name, level, device):
    assert from_recording(reference_trace(name, level, device), name, level, device) == []
    assert from_reference(name, level, device) == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the recordings round as x86-64 does")
def test_the_reference_gives_apexs_very_bits_unless_a_kernel_rounds_otherwise():
    """Another CPU or torch changes a few traces. An error in the step would change most."""
    cases = [case for case in EXACT_CASES if case[1] == "O2"]
    changed = [
        case
        for case in cases
        if any(differences(recorded(*case), reference_trace(*case, "cpu"), EXACT))
    ]
    assert len(changed) <= len(cases) // 4, changed


def test_masters_that_are_off_by_a_part_in_8192_are_caught(device, monkeypatch):
    def spoil_masters(*arguments, **options):
        model, optimizer = initialize(*arguments, **options)
        for master in apex_compat.amp.master_params(optimizer):
            master.data.mul_(1 + 2**-13)
        return model, optimizer

    initialize = apex_compat.amp.initialize
    monkeypatch.setattr(apex_compat.amp, "initialize", spoil_masters)
    for name in ("mlp_sgd", "transformer_block", "accumulation", "clipping"):
        assert from_reference(name, "O2", device) != []
