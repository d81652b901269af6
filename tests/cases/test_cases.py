"""Small scripts that rebuild reported failures. Each asserts the right result."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

CASES = sorted(Path(__file__).parent.glob("*/*.py"))


@pytest.mark.filterwarnings("ignore:apex_compat")
@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(path):
    source = path.read_text()
    if "revlib" in source:
        pytest.importorskip("revlib")
    if "multiprocessing" in source:  # spawned ranks must be able to import it
        subprocess.run([sys.executable, path], check=True, timeout=120)
    else:
        runpy.run_path(str(path), run_name="__main__")
