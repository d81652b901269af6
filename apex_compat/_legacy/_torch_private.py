"""The private torch names that restoring removed APIs needs. Nothing here imports torch."""

from types import ModuleType

__all__ = ["dataloader_iterator", "only_raises"]


def dataloader_iterator(dataloader: ModuleType) -> type | None:
    """The base class of DataLoader's iterators, given ``torch.utils.data.dataloader``."""
    return getattr(dataloader, "_BaseDataLoaderIter", None)


def only_raises(function: object) -> bool:
    """Whether this is one of the stubs that torch leaves in place of removed linear algebra."""
    return getattr(function, "__module__", None) == "torch._linalg_utils"
