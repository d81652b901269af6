"""Telling the user's own files from installed packages, and finding who made a call."""

import functools
import os
import sys
from types import FrameType

__all__ = ["NEVER_THE_USERS", "caller", "is_torchs", "is_users", "is_users_folder", "place"]

#: They may have been built in place, outside site-packages.
NEVER_THE_USERS = ("apex_compat", "numpy", "torch", "torchvision")
_INSTALLED = ("site-packages", "dist-packages")


@functools.cache
def is_users_folder(folder: str) -> bool:
    standard_library = os.path.dirname(os.__file__) + os.sep
    installed = any(part in _INSTALLED for part in folder.split(os.sep))
    return not installed and not (folder + os.sep).startswith(standard_library)


def is_users(frame: FrameType) -> bool:
    return _package(frame) not in NEVER_THE_USERS and _is_users_file(frame.f_code.co_filename)


def is_torchs(frame: FrameType) -> bool:
    return _package(frame) == "torch"


def caller(*passed_over: str) -> FrameType:
    """The innermost running frame that is not ours, importlib's, or of one of these packages."""
    frame = sys._getframe(1)
    while frame.f_back and _package(frame) in ("apex_compat", "importlib", *passed_over):
        frame = frame.f_back
    return frame


def place() -> str:
    """The file and line of the call that a notice is about."""
    frame = caller("random", "torch", "torchvision")
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _package(frame: FrameType) -> str:
    if frame.f_code.co_filename.startswith("<apex_compat"):  # a wrapper, with its method's globals
        return "apex_compat"
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.cache
def _is_users_file(path: str) -> bool:
    return not path.startswith("<frozen") and is_users_folder(os.path.dirname(path))
