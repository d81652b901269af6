"""What stands for a process group in the state of a layer that is copied or pickled."""

import warnings

import torch.distributed as dist

__all__ = ["GroupReference"]


class GroupReference:
    """Lets a copy of a layer share its process group, which cannot be copied or pickled.

    It is pickled as None, so no file names this class. ``remedy`` ends the warning about that.
    """

    def __init__(
        self, group: dist.ProcessGroup, layer: str, remedy: str, warn: bool = True
    ) -> None:
        self.group = group
        self.layer = layer
        self.remedy = remedy
        self.warn = warn

    def __deepcopy__(self, memo: object) -> "GroupReference":
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        if self.warn:
            warnings.warn(
                f"A process group cannot be pickled, so this {self.layer} will synchronise over "
                f"all ranks once loaded. {self.remedy}",
                stacklevel=2,
            )
        return type(None), ()
