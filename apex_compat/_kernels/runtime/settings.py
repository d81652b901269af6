"""The environment variables of the kernels, and what happens when a kernel cannot be had."""

import os
import warnings
from pathlib import Path

_MODES = ("auto", "strict", "torch")

#: Each backend warns once: one missing compiler would otherwise be reported for every kernel.
warned: set[str] = set()


class KernelError(RuntimeError):
    """A kernel could not be built, loaded or trusted."""

    def __init__(self, cause: str, fix: str = "Please report this to apex_compat.") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


def mode() -> str:
    """The value of APEX_COMPAT_KERNELS."""
    value = os.environ.get("APEX_COMPAT_KERNELS") or "auto"
    if value not in _MODES:
        raise ValueError(f"APEX_COMPAT_KERNELS is {value!r}. Set it to auto, strict or torch.")
    return value


def cache_folder() -> Path:
    """Where compiled CPU kernels are kept."""
    if chosen := os.environ.get("APEX_COMPAT_CACHE"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path("/", base, "apex_compat")  # never below the working folder, even with no home


def warn_once(device_type: str, message: str) -> None:
    if device_type not in warned:
        warned.add(device_type)
        warnings.warn(f"apex_compat: {message}", RuntimeWarning, stacklevel=2)
