"""``torch.load`` for old checkpoints: plain data from anyone, and objects from those we trust.

docs/checkpoints.md has the rules and the safety argument. `loading` decides how a file is read,
`archive` and `old_formats` find the pickle and the storages in it, and `unpickler` runs the pickle
with the builders of `standard`, `tensors` and `arrays`.
"""

import functools
import os
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.notices import Notices

__all__ = ["install"]


def install(hooks: Hooks, notices: Notices, trust_all: bool, trusted: Sequence[str]) -> None:
    """Patch ``torch.load`` and ``torch.save``. ``trusted`` has absolute paths."""
    if torch.__version__ < "2.6":
        return  # torch.load still unpickles anything, as it did for apex
    torch_load, torch_save = torch.load, torch.save
    records: set[str] = set()
    # Resolved now, so that a link which is made later cannot extend the trust.
    roots = [os.path.realpath(path) for path in trusted]

    # Both import late, so that a script which has no checkpoints does not wait for the readers.
    @functools.wraps(torch_load)
    def load(f: Any, map_location: Any = None, pickle_module: Any = None, **options: Any) -> Any:
        from apex_compat._legacy.checkpoints.loading import Loader
        from apex_compat._legacy.checkpoints.own_saves import OwnSaves

        loader = Loader(torch_load, notices, OwnSaves(notices, records), trust_all, roots)
        return loader.load(f, map_location, pickle_module, **options)

    @functools.wraps(torch_save)
    def save(obj: Any, f: Any, pickle_module: Any = pickle, *args: Any, **options: Any) -> None:
        from apex_compat._legacy.checkpoints.own_saves import OwnSaves

        def write(file: Any, module: Any) -> None:
            torch_save(obj, file, module, *args, **options)

        # pickle.dumps saves each tensor's storage this way. A storage loads without a record.
        if torch.is_storage(obj):
            write(f, pickle_module)
        else:
            OwnSaves(notices, records).save(write, f, pickle_module)

    for module in (torch, torch.serialization):
        hooks.patch(module, "load", load)
        hooks.patch(module, "save", save)
