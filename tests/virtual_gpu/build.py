"""Building the virtual GPU's two libraries, and the environment that loads them."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import stubs

HERE = Path(__file__).parent
NATIVE = HERE / "native"
_RUNTIME_SOURCES = ("timeline.cpp", "runtime.cpp", "libraries.cpp", "nccl.cpp")
_COMPILE = ("g++", "-std=c++20", "-shared", "-fPIC", f"-I{NATIVE}")


class Unavailable(Exception):
    """This machine lacks something that the virtual GPU needs."""


def torch_folder():
    """Where torch is installed, if the virtual GPU can run under it."""
    if sys.platform != "linux":
        raise Unavailable(f"it needs Linux, and this is {sys.platform}.")
    if missing := [program for program in ("g++", "nm") if not shutil.which(program)]:
        raise Unavailable(f"it needs {' and '.join(missing)} on PATH.")
    spec = importlib.util.find_spec("torch")
    if spec is None:
        raise Unavailable("torch is not installed. Run pip install -e '.[test]'.")
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))
    if not (version["cuda"] or "").startswith("13."):
        raise Unavailable(
            f"it needs a build of torch for CUDA 13, and torch {version['__version__']} is for "
            + (f"CUDA {version['cuda']}." if version["cuda"] else "the CPU.")
        )
    if not all(include.is_dir() for include in _cuda_includes(folder)):
        raise Unavailable("it needs the headers of NVIDIA's wheels. Install torch with pip.")
    return folder


def environment():
    """This process's environment, changed so that Python starts on the virtual GPU."""
    folder = built()
    paths = [HERE / "startup", os.environ.get("PYTHONPATH"), HERE.parents[1]]
    preloads = [os.environ.get("LD_PRELOAD"), folder / "libcuda.so.1"]
    return os.environ | {
        "VGPU_BUILD": str(folder),
        "LD_PRELOAD": ":".join(map(str, filter(None, preloads))),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "USE_PYTORCH_KERNEL_CACHE": "0",  # a real GPU must never find our empty kernels there
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's own ops that are written in Triton
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # the older API needs no planner of graphs
    }


def built():
    """The folder that holds both libraries. The first call builds them, in half a minute."""
    torch = torch_folder()
    digest = hashlib.sha256(os.fsencode(torch))
    sources = [*NATIVE.rglob("*.*"), HERE / "build.py", HERE / "stubs.py", torch / "version.py"]
    for path in sorted(sources):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "apex_compat")
    folder = cache.absolute() / "virtual_gpu" / digest.hexdigest()[:16]
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # only saves work: the rename is what keeps it whole
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                _compile(torch, draft)
                draft.rename(folder)
    return folder


def _cuda_includes(torch):
    return [torch.parent / "nvidia" / wheel / "include" for wheel in ("cu13", "cudnn")]


def _compile(torch, folder):
    (folder / "stubs.cpp").write_text(stubs.source(torch / "lib"))
    headers = [f"-isystem{path}" for path in (*_cuda_includes(torch), torch / "include")]
    runtime = [*(NATIVE / name for name in _RUNTIME_SOURCES), folder / "stubs.cpp"]
    runtime += ["-O1", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    ops = [
        NATIVE / "ops.cpp",
        f"-L{torch / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
        "-o",
        folder / "ops.so",
    ]

    def run(arguments):
        done = subprocess.run([*_COMPILE, *headers, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The virtual GPU does not compile:\n{done.stderr[-4000:]}")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (runtime, ops)))
