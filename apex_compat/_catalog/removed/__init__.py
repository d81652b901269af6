"""Names that Python, numpy, Pillow, torch and torchvision have removed, and that ``run`` restores.

Those that it does not restore are in `apex_compat._catalog.hints`.
"""

from apex_compat._catalog.removed import of_python, of_torch
from apex_compat._catalog.removed.row import Removed

__all__ = ["EMPTIED_MODULES", "MEMBERS", "REMOVED", "REMOVED_MODULES", "Removed"]

#: By ``module.name``.
REMOVED: dict[str, Removed] = of_python.NAMES | of_torch.NAMES
#: Methods, by ``module.Class.name``.
MEMBERS: dict[str, Removed] = of_python.MEMBERS | of_torch.MEMBERS
#: Modules that are gone altogether. Each comes back with its names in `REMOVED`, and with those of
#: the module that is given here, if any.
REMOVED_MODULES: dict[str, str] = of_python.MODULES | of_torch.MODULES
#: Modules that remain, but have lost the names that they shared with the one given here.
EMPTIED_MODULES: dict[str, str] = of_python.EMPTIED
