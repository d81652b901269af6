"""The few calls of the CUDA driver that loading and launching need."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from .settings import KernelError

#: The parameters of each function, under the symbol that cuda.h gives it. All return a CUresult.
PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}

CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76

_UPGRADE = "Upgrade the NVIDIA driver, or install torch for the CUDA release that it supports."
_FIXES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Leave a few megabytes of the GPU's memory free.",
    "CUDA_ERROR_INVALID_IMAGE": _UPGRADE,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _UPGRADE,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _UPGRADE,
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": _UPGRADE,
}
_ELSE = (
    "The fault may lie in an earlier kernel: run with CUDA_LAUNCH_BLOCKING=1 to find it, or with "
    "APEX_COMPAT_KERNELS=torch to do without ours."
)


class Driver:
    """libcuda, with each result checked."""

    def __init__(self, path: str = "libcuda.so.1") -> None:
        try:
            library = ctypes.CDLL(path)
            self._functions = {name: library[name] for name in PROTOTYPES}
        except (OSError, AttributeError) as error:
            raise KernelError(f"the CUDA driver could not be loaded ({error})", _UPGRADE) from None
        for name, function in self._functions.items():
            function.argtypes = PROTOTYPES[name]
        self.call("cuInit", 0)

    def call(self, name: str, *args: Any) -> None:
        if status := self._functions[name](*args):
            text = c_char_p()
            self._functions["cuGetErrorName"](status, byref(text))
            meaning = text.value.decode() if text.value else f"error {status}"
            raise KernelError(f"{name} failed with {meaning}", _FIXES.get(meaning, _ELSE))

    def get(self, kind: Any, name: str, *args: Any) -> Any:
        """Call a function that returns a value through its first parameter."""
        result = kind()
        self.call(name, byref(result), *args)
        return result.value
