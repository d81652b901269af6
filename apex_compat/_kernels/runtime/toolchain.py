"""Compiling C++ for this machine with ninja."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from .settings import KernelError

_INSTALL = "Install g++ 9 or later (apt install g++), or set CXX to a C++17 compiler."

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


def instruction_set() -> str:
    """The widest vectors that torch itself uses here. ATEN_CPU_CAPABILITY lowers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in _VECTOR_FLAGS:
        return capability
    return "NEON" if platform.machine() in ("aarch64", "arm64") else "baseline"


def flags(instructions: str) -> list[str]:
    # Apple's compiler has no OpenMP, so there the kernels run on one thread.
    threads = [] if platform.system() == "Darwin" else ["-fopenmp"]
    return [*_FLAGS, *threads, *_VECTOR_FLAGS.get(instructions, [])]


def compiler() -> list[str]:
    """The command that compiles C++."""
    chosen = os.environ.get("CXX", "").strip()
    # g++ comes first because it shares torch's OpenMP runtime.
    for command in [chosen.split()] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [os.path.abspath(path), *command[1:]]
    cause = f"CXX is {chosen!r}, which is no program" if chosen else "there is no C++ compiler"
    raise KernelError(cause, _INSTALL)


@functools.cache
def _ninja() -> str:
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if path := shutil.which("ninja", path=BIN_DIR or None) or shutil.which("ninja"):
        return path
    raise KernelError("ninja is not installed", "Run: pip install ninja")


def build(source: str, command: Sequence[str], includes: Sequence[Path], folder: Path) -> Path:
    """Compile a shared library inside a folder that nobody else uses."""
    words = shlex.join([*command, *(f"-I{path}" for path in includes)]).replace("$", "$$")
    (folder / "unit.cpp").write_text(source, encoding="utf-8")
    rules = f"rule cxx\n  command = {words} $in -o $out\nbuild unit.so: cxx unit.cpp\n"
    (folder / "build.ninja").write_bytes(os.fsencode(rules))
    done = subprocess.run(
        [_ninja()],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        output = "\n".join(done.stdout.splitlines()[3:33] or done.stdout.splitlines())
        raise KernelError(f"{command[0]} could not compile the kernels\n{output}", _INSTALL)
    return folder / "unit.so"
