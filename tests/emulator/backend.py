"""The real CUDA backend, with the fake driver below it and g++ in place of NVRTC."""

import contextlib
import ctypes
import functools
import threading
from ctypes import c_char_p, c_int, c_void_p
from unittest import mock

import torch

from apex_compat._kernels.runtime import devices
from apex_compat._kernels.runtime.cuda import CudaBackend
from apex_compat._kernels.runtime.driver import Driver
from apex_compat._kernels.runtime.settings import KernelError

from . import build

CPU = torch.device("cpu")


class Controls(ctypes.Structure):
    """``Controls`` in native/driver.cpp."""

    _fields_ = (
        ("reversed", c_int),
        ("find_races", c_int),
        ("only_last_blocks", c_int),
        ("fail_next_load", c_int),
        ("fail_next_launch", c_int),
        ("launches", c_int),
        ("count_sectors", c_int),
        ("vector_bytes", c_int),
        ("sector_bytes", c_int),
        ("last_stream", c_void_p),
    )


class EmulatedBackend(CudaBackend):
    """One of the two imaginary GPUs. Its tensors are CPU tensors."""

    def __init__(self, ordinal=0):
        path = str(build.driver_library())
        self.driver = Driver(path)
        super().__init__(CPU, ordinal, self.driver)
        self.ordinal = ordinal
        self.library = ctypes.CDLL(path)
        self.library.emulator_new_stream.restype = c_void_p
        self.library.emulator_fault.restype = c_char_p
        self.controls = Controls.in_dll(self.library, "controls")
        self._local = threading.local()

    def compile(self, family, source):
        return build.module_image(source, family.include_folders, self.capability)

    def stream(self):
        return getattr(self._local, "stream", 0)

    def launch(self, entry, args, variant=(), grid=1):
        try:
            super().launch(entry, args, variant, grid)
        except KernelError as error:
            if "LAUNCH_FAILED" not in error.cause:
                raise
            fault = self.library.emulator_fault().decode()
            raise KernelError(f"{entry.function}: {fault}") from error

    @contextlib.contextmanager
    def new_stream(self):
        """Like ``torch.cuda.stream(torch.cuda.Stream())``."""
        self._local.stream = self.library.emulator_new_stream(self.ordinal)
        try:
            yield self._local.stream
        finally:
            self._local.stream = 0

    @contextlib.contextmanager
    def capture(self):
        """Like ``torch.cuda.graph``, for our launches only. Gives a function that replays them."""
        with self.new_stream() as stream:
            self.library.emulator_capture(c_void_p(stream), 1)
            try:
                yield lambda: self.library.emulator_replay(c_void_p(stream))
            finally:
                self.library.emulator_capture(c_void_p(stream), 0)


_shared_backend = functools.cache(EmulatedBackend)


@contextlib.contextmanager
def emulated(backend=None, **controls):
    """Send every kernel on CPU tensors through the emulator, with these `Controls`."""
    backend = backend or _shared_backend()
    for name, _ in Controls._fields_:
        setattr(backend.controls, name, controls.pop(name, 0))
    assert not controls, f"unknown controls: {controls}"
    with mock.patch.dict(devices.backends, {CPU: backend}):
        yield backend
