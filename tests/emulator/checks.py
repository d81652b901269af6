"""What every family of CUDA kernels must pass without a GPU."""

import functools
import os
import re
import subprocess
import sys

import pytest
import torch

from apex_compat._kernels.runtime import nvrtc
from apex_compat._kernels.runtime.source import instances, translation_unit
from apex_compat._kernels.runtime.verify import verify

from . import build
from .backend import emulated

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


@functools.cache
def compiled(family, capability):
    """NVRTC's output for a whole family. Skips the test if NVRTC cannot make machine code."""
    if not torch.version.cuda:
        pytest.skip("needs NVRTC, which comes with a CUDA build of torch")
    if capability not in nvrtc.architectures():
        pytest.skip(f"this NVRTC does not know sm_{capability}")
    source = translation_unit(family, family.entries, "cuda")
    # Where there is a driver, NVRTC takes a cached result from it, with no report from ptxas.
    uncached = ["--no-cache"] if 103 in nvrtc.architectures() else []
    options = ["--ptxas-options=-v", *uncached]
    return nvrtc.compile_source(source, family.include_folders, capability, options)


def assert_no_spills(family, capability):
    """Every entry compiles without a warning, and keeps all its variables in registers."""
    log = compiled(family, capability).log
    frames = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log
    )
    assert len(frames) >= len(instances(family.entries, "cuda")), log
    assert set(frames) == {("0", "0", "0")}, log
    assert "warning" not in log, log


def ptx_of(family, entry, capability, variant=()):
    """The PTX of one entry."""
    body = compiled(family, capability).ptx.split(f".entry {entry.symbol(variant)}(")[1]
    return body.split(".entry ")[0]


def registers(family, entry, capability, variant=()):
    """How many registers each thread of an entry takes."""
    report = compiled(family, capability).log.split(f"entry function '{entry.symbol(variant)}'")[1]
    return int(re.search(r"Used (\d+) registers", report)[1])


_VECTORS = {8: r"v4\.[ubf]16|v2\.[ubf]32", 16: r"v4\.[ubf]32|v2\.[ubf]64"}


def wide_accesses(ptx, operation, size=16):
    """How many vector accesses of global memory have that size. ``operation`` is "ld" or "st".

    CUDA 13.2 leaves some addresses generic, and names no memory for those.
    """
    return len(re.findall(rf"\b{operation}(\.global)?(\.nc)?\.({_VECTORS[size]})", ptx))


def assert_no_races(kernel):
    """On its samples, a kernel has no data race, and matches its definition in both orders."""
    for backwards in (False, True):
        with emulated(reversed=backwards, find_races=True) as backend:
            backend.load(kernel.family, kernel.entries)
            verify(kernel, backend)


def run_sanitized(*pytest_arguments):
    """Run tests in a process where emulated and CPU kernels are built with ASan and UBSan."""
    build.driver_library()
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("g++ has no ASan here")
    environment = os.environ | {
        "EMULATOR_SANITIZED": "1",
        "CXX": "g++",
        # With ASan's allocator below torch, every tensor ends in a guard zone.
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0 detect_stack_use_after_return=0 symbolize=0 "
        "malloc_context_size=0 quarantine_size_mb=8",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "--durations=12",
        "--capture=sys",
        "-pno:cacheprovider",
    ]
    command += ["-p", "tests.emulator.sanitized"]
    done = subprocess.run(
        [*command, *map(str, pytest_arguments)],
        cwd=build.HERE.parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]
    print(done.stdout)
    assert " passed" in done.stdout, done.stdout
