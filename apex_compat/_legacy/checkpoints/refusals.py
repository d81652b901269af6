"""Why a file is not loaded. Each message completes "torch.load refused FILE: ..."."""

import pickle

__all__ = ["Damaged", "NotACheckpoint", "NotPlain", "Refused", "TooCostly", "Truncated", "shown"]


class Refused(pickle.UnpicklingError, RuntimeError):
    """torch raises either of these two, by the format, and scripts catch them."""


class NotPlain(Refused):
    """The file may well be intact, and would load if it were trusted."""


class TooCostly(NotPlain):
    """Loading would take memory, time or stack out of proportion to the file."""


class NotACheckpoint(Refused):
    """The file is of another kind."""


class Damaged(Refused):
    """The file contradicts itself or its format."""


class Truncated(Damaged, EOFError):
    """The file ends before its content does."""


def shown(text: str) -> str:
    """Text from a file, made short and free of a terminal's control characters."""
    return "".join(char if char.isprintable() else "?" for char in text[:200])
