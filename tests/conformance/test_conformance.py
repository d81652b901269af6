"""Training runs compared with the traces that apex produced. See README.md."""

import importlib
import json
import platform
from pathlib import Path

import pytest
import torch

import apex_compat
from tests.conformance.registry import SCENARIOS

for name in ("levels", "loops", "interface"):
    importlib.import_module(f"tests.conformance.{name}")

EXPECTED = Path(__file__).parent / "expected"
CASES = [(name, level) for name, spec in SCENARIOS.items() for level in spec.levels]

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


@pytest.fixture
def reproducible():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "level"), CASES)
def test_trace_matches_apex(name, level, device, reproducible):
    spec = SCENARIOS[name]
    exact = like_the_recording(device) and level != "O1" and level not in spec.inexact
    tolerance = (0.0, 0.0) if exact else TOLERANCE[spec.precision.get(level, level)]
    expected = json.loads((EXPECTED / f"{name}.json").read_text())[level]
    trace = json.loads(json.dumps(spec.run(apex_compat, level, device)))
    assert list(differences(expected, trace, tolerance)) == []
