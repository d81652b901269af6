"""The facts about this machine that ``doctor`` prints, as rows of a name and a value."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

import torch

import apex_compat
from apex_compat import _torch_support
from apex_compat._catalog.extensions import EXTENSIONS
from apex_compat._kernels.runtime import nvrtc, toolchain
from apex_compat._kernels.runtime.settings import KernelError
from apex_compat._legacy import alias

__all__ = ["compilers", "conflicts", "devices", "missing_gpu", "settings", "versions"]

Rows = Iterator[tuple[str, str]]


def versions() -> Rows:
    yield "apex_compat", f"{apex_compat.__version__} at {Path(apex_compat.__file__).parent}"
    yield "Python", f"{platform.python_version()} at {sys.executable}, on {platform.platform()}"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    yield "torch", f"{torch.__version__}, built for {'ROCm' if torch.version.hip else build}"
    if _torch_support.RELEASE > _torch_support.NEWEST:
        yield "", f"It is newer than those tested ({_torch_support.TESTED}). Everything is tried."
    for feature in _torch_support.FEATURES:
        if not feature.works:
            yield "", f"It lacks an internal name that is needed for {feature.name}."
    for name in ("numpy", "wrapt", "ninja"):
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"


def devices() -> dict[str, str]:
    found = {"cpu": f"{torch.get_num_threads()} threads, {toolchain.instruction_set()}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memory = gpu.total_memory / 2**30
        found[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory:.0f} GiB"
    return found


def missing_gpu() -> Rows:
    if torch.cuda.is_available():
        return
    if not torch.version.cuda:
        yield "cuda", "none: to use a GPU, install a CUDA build of torch"
    else:
        yield "cuda", "none: if there is a GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES"


def compilers() -> Rows:
    try:
        command = toolchain.compiler()
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True)
        version = answer.stdout.partition("\n")[0] or "it does not give its version"
        yield "C++, for the CPU", f"{' '.join(command)}: {version}"
    except (KernelError, OSError) as error:
        yield "C++, for the CPU", str(error)
    if torch.version.cuda:
        try:
            known = nvrtc.architectures()
            yield "NVRTC, for CUDA", f"compiles for sm_{min(known)} to sm_{max(known)}"
        except KernelError as error:
            yield "NVRTC, for CUDA", str(error)


def conflicts() -> Rows:
    """What plain Python would import in place of this package's modules."""
    if spec := PathFinder.find_spec("apex"):
        yield "apex", alias.describe(spec)
        yield "", "`run` shadows it and migrated code ignores it. Plain Python imports it."
        yield "", "If nothing else needs it: pip uninstall apex, or delete that path."
    for name, extension in EXTENSIONS.items():
        spec = PathFinder.find_spec(name)
        if spec and spec.origin and extension.replaces(Path(spec.origin)):
            yield name, f"{spec.origin}, which `run` replaces by {extension.ours}"


def settings() -> Rows:
    for name, value in sorted(os.environ.items()):
        if name.startswith("APEX_COMPAT_") or name in ("CUDA_VISIBLE_DEVICES", "CXX"):
            yield name, value
