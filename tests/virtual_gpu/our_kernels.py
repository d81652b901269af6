"""Runs apex_compat's own ``.cu`` files on the virtual GPU, in the emulator."""

import ctypes
import functools

from apex_compat._kernels.runtime import devices
from apex_compat._kernels.runtime.cuda import CudaBackend
from apex_compat._kernels.runtime.driver import Driver

from . import INSTANT, runtime


class EmulatorBackend(CudaBackend):
    """The real backend on the emulator's driver. Its launches join the virtual GPU's timeline."""

    def __init__(self, device, ordinal, driver):
        super().__init__(device, ordinal, driver)
        self._captured = []  # a graph calls these when it is replayed

    def compile(self, family, source):
        return _emulator().module_image(source, family.include_folders, self.capability)

    def stream(self):
        return 0  # the emulator does not know torch's streams

    def capturing(self):
        return bool(runtime().vgpu_is_capturing(ctypes.c_void_p(super().stream())))

    def launch(self, entry, args, variant=(), grid=1):
        run = functools.partial(super().launch, entry, type(args).from_buffer_copy(args), variant)
        if self.capturing():
            self._captured.append(ctypes.CFUNCTYPE(None)(lambda: run(grid)))
            runtime().vgpu_record(self._captured[-1])
        else:
            run(grid)
        runtime().vgpu_count_launch()


class _Trusted(dict):
    """Verdicts that load each kernel and pass it, since no values exist to check."""

    def __init__(self, backend):
        self._backend = backend

    def __contains__(self, kernel):
        if not super().__contains__(kernel):
            self._backend.load(kernel.family, kernel.entries)
            self[kernel] = None
        return True


class InstantBackend(CudaBackend):
    """The real backend and launch path, on a driver whose launches do nothing."""

    def __init__(self, device, ordinal, driver):
        super().__init__(device, ordinal, driver)
        self.verdicts = _Trusted(self)

    def compile(self, family, source):
        return b"no code"


def _emulator():
    from ..emulator import build  # imports pytest, which few processes need

    return build


def install():
    if INSTANT:
        devices.CudaBackend = InstantBackend
    else:
        devices.CudaBackend = EmulatorBackend
        devices.Driver = lambda: Driver(str(_emulator().driver_library()))
