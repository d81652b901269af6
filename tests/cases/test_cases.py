"""Small scripts that rebuild reported failures. Each asserts the right result.

A script that names no device runs on each, as torch's default device.
"""

import contextlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import apex_compat


def needs_own_process(source):
    """Spawned ranks must be able to import the script, and a switch interval would outlast it."""
    return "multiprocessing" in source or "setswitchinterval" in source


def cases():
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        source, name = path.read_text(), f"{path.parent.name}/{path.stem}"
        if re.search(r"Needs (a GPU|two GPUs)", source):
            yield pytest.param(path, None, id=name, marks=pytest.mark.gpu)
        elif needs_own_process(source):  # tests/parallel has the like of these on CUDA
            yield pytest.param(path, None, id=name, marks=pytest.mark.slow)
        else:
            yield pytest.param(path, None, id=f"{name}-cpu")
            yield pytest.param(path, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)


@pytest.mark.filterwarnings("ignore:apex_compat")
@pytest.mark.parametrize(("path", "default_device"), list(cases()))
def test_case(path, default_device):
    source = path.read_text()
    if "revlib" in source:
        pytest.importorskip("revlib")
    if "fullgraph=True" in source and torch.__version__ < "2.13":
        pytest.skip("the wrappers trace into one graph only on torch 2.13 and later")
    if "Needs two GPUs" in source and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if needs_own_process(source):
        subprocess.run([sys.executable, path], check=True, timeout=120)
        return
    try:
        with contextlib.ExitStack() as stack:
            if default_device:
                stack.enter_context(torch.device(default_device))
            if "Run under `apex-compat run`" in source:
                stack.enter_context(apex_compat.protect())
            runpy.run_path(str(path), run_name="__main__")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
