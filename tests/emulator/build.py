"""Compiling the fake driver, and CUDA sources for it."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from apex_compat._kernels.runtime import cache, settings, toolchain

HERE = Path(__file__).parent
#: Set in the process that `checks.run_sanitized` starts.
SANITIZED = bool(os.environ.get("EMULATOR_SANITIZED"))
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Taken now, since tests point APEX_COMPAT_CACHE at folders of their own.
_FOLDER = settings.cache_folder().absolute() / "emulator"
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", f"-I{HERE / 'native'}"]


def cuda_header(name):
    """A header from the NVIDIA wheels beside torch. Skips the test if there are none."""
    found = sorted(Path(torch.__file__).parents[1].glob(f"nvidia/*/include/{name}"))
    if not found or not torch.version.cuda:
        pytest.skip(f"needs {name}, which comes with a CUDA build of torch")
    return found[-1]


def shared_library(source, flags, includes):
    """Build with g++, or find the result of an earlier build."""
    command = [shutil.which("g++") or pytest.skip("needs g++"), *_FLAGS, *flags]
    path = _FOLDER / f"{cache.key(source, command, [HERE, *includes])}.so"
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_FOLDER) as folder:
            toolchain.build(source, command, includes, Path(folder)).replace(path)
    return path


@functools.cache
def driver_library():
    flags = [f"-I{cuda_header('cuda.h').parent}", "-Wl,-Bsymbolic", "-Wl,--no-as-needed", "-ldl"]
    return shared_library('#include "driver.cpp"\n', flags, [])


def module_image(source, includes, capability):
    """What NVRTC's output is to a real driver."""
    exports = [f"EXPORT{line[5:]}" for line in source.splitlines() if line.startswith("ENTRY(")]
    source = "\n".join(['#include "device.h"', source, *exports, ""])
    # ASan guards the static arrays of templates only if they are not weak symbols.
    checks = (
        [*SANITIZERS, "-fno-weak", "-O0"] if SANITIZED else ["-fsanitize=thread", "-nodefaultlibs"]
    )
    link = ["-Wl,--no-as-needed", str(driver_library()), "-lm", "-lc"]
    path = shared_library(source, [*checks, "-fno-strict-aliasing", *link], includes)
    return os.fsencode("\n".join([f"sm_{capability}", str(path), *_shared_arrays(path)]))


def _shared_arrays(path):
    """The offset and size of each static variable of a function."""
    symbols = subprocess.check_output(["nm", "--print-size", "--radix=d", path], text=True)
    for *place, kind, name in map(str.split, symbols.splitlines()):
        if name.startswith("_ZZ") and kind in "bBuV":
            yield " ".join(place)
