"""What the data-parallel wrappers around an optimizer's parameters mean for a backward pass."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from apex_compat._patches import MODELS, Undo

#: Each wrapper's parameters, by id. The list is completed at its first pass, when it has them all.
_wrappers: "weakref.WeakKeyDictionary[nn.Module, set[int]]" = weakref.WeakKeyDictionary()
_unlisted: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Replication(NamedTuple):
    """How one pass's gradients reach the other ranks.

    Attributes:
        wrapped: whether a wrapper averages them, in this pass or a later one.
        local: whether the averaging is left to a later pass, as under ``no_sync``.
        overwrites: whether the averaging writes to the memory of the gradients that exist now.
        shards: the process groups over which they are sharded, so that a rank sees only a part.
    """

    wrapped: bool = False
    local: bool = False
    overwrites: bool = False
    shards: tuple[Any, ...] = ()


_ALONE = Replication()


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def watch_for_wrappers() -> None:
    """Note the wrappers that exist, and each later one as it takes in its module."""
    MODELS.add("a hook for data-parallel wrappers", _watch)


def _watch() -> Undo:
    handle = nn.modules.module.register_module_module_registration_hook(_on_registration)
    # A module does not know its parent, and a script may hand us only the inner one.
    for found in gc.get_objects() if distributed() else ():
        if issubclass(type(found), nn.Module) and vars(found):
            for name, child in found.named_children():
                _on_registration(found, name, child)
    return handle.remove


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and distributed() and (name == "module" or _is_fsdp(parent)):
        _wrappers[parent] = set(map(id, child.parameters()))  # FSDP hides these during a pass
        _unlisted.add(parent)


def _is_fsdp(module: nn.Module) -> bool:
    return is_named(module, "FullyShardedDataParallel")


def is_named(value: object, class_name: str) -> bool:
    """``isinstance``, without the second that it takes to import torch's distributed packages."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def is_reducing_wrapper(module: nn.Module) -> bool:
    return hasattr(module, "require_backward_grad_sync")


def wrappers_around(params: Sequence[Tensor]) -> list[Any]:
    """The wrappers that average or shard the gradient of any of these model parameters."""
    while _unlisted:
        wrapper = _unlisted.pop()
        if is_reducing_wrapper(wrapper) or _is_fsdp(wrapper):
            _wrappers[wrapper].update(map(id, wrapper.parameters()))
        else:  # it only has a child that is called "module"
            del _wrappers[wrapper]
    ids = set(map(id, params)) if _wrappers else set()
    return [wrapper for wrapper, held in list(_wrappers.items()) if not held.isdisjoint(ids)]


def replication_of(params: Sequence[Tensor]) -> Replication:
    if not distributed():
        return _ALONE
    wrappers = wrappers_around(params)
    averaging = list(filter(is_reducing_wrapper, wrappers))
    groups = [wrapper.process_group for wrapper in filter(_is_fsdp, wrappers)]
    if any(hasattr(cls, "device_mesh") for cls in set(map(type, params))):
        meshes = dict.fromkeys(getattr(param, "device_mesh", None) for param in params)
        groups += [mesh.get_group(dim) for mesh in meshes if mesh for dim in range(mesh.ndim)]
    options = ("gradient_as_bucket_view", "retain_allreduce_buffers")
    return Replication(
        wrapped=bool(wrappers or groups),
        local=not all(map(_will_average, averaging)),
        overwrites=any(getattr(wrapper, name, False) for wrapper in averaging for name in options),
        shards=tuple(dict.fromkeys(groups)),
    )


def _will_average(wrapper: Any) -> bool:
    """Whether this pass averages. torch's DDP decides that in ``forward``, ours in backward."""
    return bool(getattr(wrapper, "require_forward_param_sync", wrapper.require_backward_grad_sync))


def share_overflow(overflow: Tensor, groups: Iterable[Any]) -> None:
    """Set the flag on every rank if it is set on one."""
    for group in dict.fromkeys(groups):
        dist.all_reduce(overflow, dist.ReduceOp.MAX, group)


def refuse_sharding(params: Sequence[Tensor]) -> None:
    if replication_of(params).shards:
        raise RuntimeError(no_masters_for("FSDP"))


def no_masters_for(name: str) -> str:
    return (
        f"{name} cannot be used with master weights, because it works on the model's parameters "
        'while the optimizer holds their fp32 masters. Use opt_level="O1", or "O4" for bfloat16.'
    )
