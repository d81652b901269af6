"""The private torch names that old code needs. Importing this does not import torch."""

import functools
import mmap
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

__all__ = [
    "check_rebuilt_sparse_tensors",
    "dataloader_iterator",
    "dtype_of_storage_class",
    "load_zip",
    "safe_globals",
    "storage_mover",
    "typed",
    "untyped",
    "weights_only_globals",
    "zip_reader",
]


def dataloader_iterator(dataloader: ModuleType) -> type | None:
    """The base class of DataLoader's iterators, given ``torch.utils.data.dataloader``."""
    return getattr(dataloader, "_BaseDataLoaderIter", None)


def weights_only_globals() -> dict[str, Any]:
    """What torch itself lets a checkpoint name: dtypes, storage classes, rebuilding functions."""
    return _find("_weights_only_unpickler._get_allowed_globals")()


def safe_globals() -> dict[str, Any]:
    """What ``add_safe_globals`` was given, by name, less the modules that torch never allows."""
    blocked = _find("_weights_only_unpickler._blocklisted_modules")
    allowed = _find("_weights_only_unpickler._get_user_allowed_globals")()
    return {name: item for name, item in allowed.items() if name.rpartition(".")[0] not in blocked}


def dtype_of_storage_class(kind: object) -> Any:
    """For a value of `weights_only_globals` that stands for a storage class, else None."""
    if kind is _find("UntypedStorage"):
        return _find("uint8")
    return vars(kind)["_dtype"] if isinstance(kind, _find("serialization.StorageType")) else None


def typed(memory: Any, dtype: Any) -> Any:
    """The public ways to and from a TypedStorage warn that it is deprecated."""
    return _find("TypedStorage")(wrap_storage=memory, dtype=dtype, _internal=True)


def untyped(storage: Any) -> Any:
    return storage._untyped_storage


def storage_mover(map_location: Any) -> Callable[[Any, str], Any]:
    """A function of a CPU storage and its saved device, for any form of ``map_location``."""
    return _find("serialization._get_restore_location")(map_location)


def zip_reader() -> Callable[[Any], Any]:
    """The class that opens a file for `load_zip`."""
    return _find("_C.PyTorchFileReader")


def load_zip(reader: Any, map_location: Any, pickle_module: Any, mapped_path: str | None) -> Any:
    """``torch.load`` of a zip archive, without its turns to TorchScript and the older formats."""
    mapped = None
    if mapped_path is not None:
        shared = _find("serialization.get_default_mmap_options")() == getattr(mmap, "MAP_SHARED", 1)
        mapped = _find("UntypedStorage").from_file(
            mapped_path, shared, os.path.getsize(mapped_path)
        )
    try:
        return _find("serialization._load")(
            reader, map_location, pickle_module, overall_storage=mapped
        )
    finally:  # after an error, torch would keep it for the next load of this thread
        _find("serialization._serialization_tls").map_location = None


def check_rebuilt_sparse_tensors() -> None:
    """Check the indices of the sparse tensors that torch's own function has rebuilt."""
    with _find("sparse.check_sparse_tensor_invariants")():
        _find("_utils._validate_loaded_sparse_tensors")()


def _find(path: str) -> Any:
    import torch

    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise RuntimeError(
            f"torch {torch.__version__} has no torch.{path}, which apex_compat needs to check a "
            "checkpoint. Upgrade apex_compat, or pass --trust PATH for a file that you trust."
        ) from None
