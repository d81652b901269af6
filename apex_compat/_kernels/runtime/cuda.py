"""The CUDA backend: modules that live in memory, in torch's context and on its stream."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from typing import Any

import torch

from ... import _torch_support
from ..._torch_private import current_raw_stream
from . import driver as api
from . import nvrtc
from .backend import Backend
from .settings import KernelError
from .source import Entry, Family, Variant, instances, translation_unit

_MAX_GRID = (2**31 - 1, 65535, 65535)


class CudaBackend(Backend):
    """Runs kernels on the GPU with this ``ordinal``, which torch and the driver number alike."""

    target = "cuda"

    def __init__(self, device: torch.device, ordinal: int, driver: api.Driver) -> None:
        super().__init__(device)
        self._driver = driver
        self._functions: dict[tuple[Entry, Variant], int] = {}
        gpu = driver.get(c_int, "cuDeviceGet", ordinal)
        major, minor = (
            driver.get(c_int, "cuDeviceGetAttribute", attribute, gpu)
            for attribute in (
                api.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability = 10 * major + minor
        self.name = f"CUDA by NVRTC (sm_{self.capability})"
        self._context = driver.get(c_void_p, "cuDevicePrimaryCtxRetain", gpu)

    def compile(self, family: Family, source: str) -> bytes:
        """An image that the driver can load."""
        return nvrtc.compile_source(source, family.include_folders, self.capability).image

    def stream(self) -> int:
        """This thread's current stream on the device."""
        if not _torch_support.raw_streams.available():
            return torch.cuda.current_stream(self.device).cuda_stream
        return current_raw_stream(self.device.index)

    def load(self, family: Family, entries: Sequence[Entry]) -> None:
        missing = [e for e, v in instances(entries, "cuda") if (e, v) not in self._functions]
        if not missing:
            return
        image = self.compile(family, translation_unit(family, missing, "cuda"))
        module, function = c_void_p(), c_void_p()
        self._in_context("cuModuleLoadData", byref(module), image)
        for entry, variant in instances(dict.fromkeys(missing), "cuda"):
            symbol = entry.symbol(variant).encode()
            self._in_context("cuModuleGetFunction", byref(function), module, symbol)
            self._functions[entry, variant] = function.value or 0

    def launch(
        self, entry: Entry, args: Any, variant: Variant = (), grid: int | Sequence[int] = 1
    ) -> None:
        if type(args) is not entry.args:
            raise TypeError(f"{entry.function} takes {entry.args.__name__}, not {type(args)}.")
        x, y, z = blocks = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if 0 in blocks:
            return
        # ctypes would wrap a count of 2**32 or more around, and the driver would never know.
        if not (0 < x <= _MAX_GRID[0] and 0 < y <= _MAX_GRID[1] and 0 < z <= _MAX_GRID[2]):
            raise KernelError(f"{entry.function} needs {blocks} blocks; CUDA allows {_MAX_GRID}")
        # The driver copies the struct before the call returns.
        parameters = c_void_p(ctypes.addressof(args))
        function, shape = self._functions[entry, variant], (x, y, z, entry.threads, 1, 1)
        self._in_context("cuLaunchKernel", function, *shape, 0, self.stream(), parameters, None)

    def capturing(self) -> bool:
        status = c_int()
        self._in_context("cuStreamIsCapturing", self.stream(), byref(status))
        return status.value != 0

    def _in_context(self, name: str, *args: Any) -> None:
        """A thread may have no context yet, or another GPU's, which is torch's current device."""
        self._driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            self._driver.call(name, *args)
        finally:
            self._driver.call("cuCtxPopCurrent_v2", c_void_p())
