"""apex's Python API on today's PyTorch.

Subpackages load on first access, so that the command line can start without importing torch.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from apex_compat._catalog import absent as _absent
from apex_compat._legacy import install, uninstall

if TYPE_CHECKING:
    from apex_compat._forward.protection import Protection

__version__ = "0.1.0"

# The subpackages are those that `from apex import *` gave.
__all__ = [
    "amp",
    "fp16_utils",
    "install",
    "normalization",
    "optimizers",
    "parallel",
    "protect",
    "uninstall",
]

if _absent.LeftOutFinder not in sys.meta_path:
    sys.meta_path.append(_absent.LeftOutFinder)


def protect() -> "Protection":
    """Give the script's own ``torch.autocast`` blocks replay and repair, in every thread.

    A script that was right without it keeps its bits. Call it before the model is compiled. To undo
    it, call ``undo()`` on the result, or use the result in a ``with`` block around both passes.
    """
    from apex_compat._forward.protection import Protection

    return Protection()


def __getattr__(name: str) -> ModuleType:
    return _absent.submodule(__name__, name)
