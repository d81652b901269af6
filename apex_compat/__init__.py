"""apex's Python API on today's PyTorch.

Subpackages load on first access, so that the command line can start without importing torch.
"""

import sys
from types import ModuleType

from apex_compat._catalog import absent as _absent
from apex_compat._legacy import install, uninstall

__version__ = "0.1.0"

# The subpackages are those that `from apex import *` gave.
__all__ = ["amp", "fp16_utils", "install", "normalization", "optimizers", "parallel", "uninstall"]

if _absent.LeftOutFinder not in sys.meta_path:
    sys.meta_path.append(_absent.LeftOutFinder)


def __getattr__(name: str) -> ModuleType:
    return _absent.submodule(__name__, name)
