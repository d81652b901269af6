"""Compiling CUDA with the NVRTC that came with torch."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .settings import KernelError

_REINSTALL = "Reinstall a CUDA build of torch, which brings NVRTC with it."

#: The parameters of each function that is used, as in nvrtc.h. All return an nvrtcResult.
PROTOTYPES: dict[str, list[Any]] = {
    "nvrtcGetNumSupportedArchs": [POINTER(c_int)],
    "nvrtcGetSupportedArchs": [POINTER(c_int)],
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "nvrtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "nvrtcDestroyProgram": [POINTER(c_void_p)],
    "nvrtcGetProgramLogSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetProgramLog": [c_void_p, c_char_p],
    "nvrtcGetCUBINSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetCUBIN": [c_void_p, c_char_p],
    "nvrtcGetPTXSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetPTX": [c_void_p, c_char_p],
}


class Compiled(NamedTuple):
    """``image`` is what the driver loads: machine code, or PTX for it to finish."""

    image: bytes
    ptx: str
    log: str


def candidates(cuda_version: str, roots: Sequence[Path]) -> Iterator[str]:
    """Where the NVRTC of torch's CUDA release may be, best first."""
    major = cuda_version.partition(".")[0]
    name = "libnvrtc.so.11.2" if major == "11" else f"libnvrtc.so.{major}"
    for root in roots:
        for folder in (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib", "torch/lib"):
            # Wheels that bundle the library put a hash in its name.
            for pattern in (name, name.replace(".so", "-????????.so")):
                yield from map(str, sorted((root / folder).glob(pattern)))
    yield name


@functools.cache
def _library() -> ctypes.CDLL:
    roots = [Path(torch.__file__).parents[1], *map(Path, sys.path)]
    problem = None
    for path in candidates(torch.version.cuda or "", roots):
        try:
            library = ctypes.CDLL(path)
            for name, parameters in PROTOTYPES.items():
                getattr(library, name).argtypes = parameters
        except (OSError, AttributeError) as error:
            problem = problem or error
            continue
        if os.path.dirname(path):
            _preload_builtins(Path(path).parent)
        library.nvrtcGetErrorString.restype = c_char_p
        return library
    raise KernelError(f"NVRTC could not be loaded ({problem})", _REINSTALL)


def _preload_builtins(folder: Path) -> None:
    """NVRTC opens this library by its bare name, which a wheel's folder does not answer to."""
    for path in folder.glob("libnvrtc-builtins.so*"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        meaning = _library().nvrtcGetErrorString(status).decode()
        raise KernelError(f"{name} failed with {meaning}", _REINSTALL)


def architectures() -> list[int]:
    """The compute capabilities that this NVRTC knows, such as 86 for 8.6."""
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    known = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    return list(known)


def target_for(capability: int, known: Sequence[int]) -> str:
    """Machine code if NVRTC knows the GPU. For a newer GPU, PTX that its driver compiles."""
    if capability in known:
        return f"sm_{capability}"
    if older := [architecture for architecture in known if architecture < capability]:
        return f"compute_{max(older)}"
    raise KernelError(
        f"the GPU (sm_{capability}) is older than any that this NVRTC compiles for",
        "Install a build of torch for an older CUDA release.",
    )


def compile_source(
    source: str, includes: Sequence[Path], capability: int, options: Sequence[str] = ()
) -> Compiled:
    """Compile for one compute capability. This needs neither a GPU nor a driver."""
    target = target_for(capability, architectures())
    words = [
        f"--gpu-architecture={target}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",
        *(f"--include-path={folder}" for folder in includes),
        *options,
    ]
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"unit.cu", 0, None, None)
    try:
        arguments = (c_char_p * len(words))(*map(os.fsencode, words))
        failed = _library().nvrtcCompileProgram(program, len(words), arguments)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise KernelError(f"NVRTC could not compile the kernels for {target}\n{log[:3000]}")
        ptx = _output(program, "PTX")
        image = _output(program, "CUBIN") if target.startswith("sm_") else ptx
        return Compiled(image, ptx.rstrip(b"\0").decode(), log)
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _output(program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    _call(f"nvrtcGet{kind}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, buffer)
    return buffer.raw
