"""The ranks that share statistics, for steps in which some ranks have no data."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from apex_compat.parallel._flat import require_process_group

__all__ = ["active_group", "set_active_group"]

#: For each default process group, the groups made so far, by their ranks.
_groups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()


def active_group(active: bool) -> Any:
    """The process group of the ranks that pass True. Every rank must call it."""
    require_process_group("active_group")
    device = "cuda" if dist.get_backend() == dist.Backend.NCCL else "cpu"
    flags = torch.zeros(dist.get_world_size(), dtype=torch.int32, device=device)
    flags[dist.get_rank()] = int(bool(active))
    dist.all_reduce(flags)
    ranks = tuple(rank for rank, flag in enumerate(flags.tolist()) if flag)
    if not ranks:
        return dist.GroupMember.NON_GROUP_MEMBER  # what an inactive rank always gets
    known = _groups.setdefault(dist.group.WORLD, {})
    if ranks not in known:
        known[ranks] = dist.new_group(list(ranks))
    return known[ranks]


def set_active_group(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Give ``group`` to every layer in ``module`` that has ``set_group``. None is all ranks."""
    for layer in module.modules():
        if callable(set_group := getattr(layer, "set_group", None)):
            set_group(group)
