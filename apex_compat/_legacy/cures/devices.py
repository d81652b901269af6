"""Mixing the CPU with a GPU, and DataParallel's replicas."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex_compat._legacy import targets
from apex_compat._legacy.cures import INCURABLE, _torch_private
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.targets import Function


def indexing(hooks: Hooks, announce: Callable[[], None]) -> None:
    """This is a kernel of the dispatcher, and only of a process that uses a GPU.

    A patched ``Tensor.__getitem__`` would make Python take tensors for sequences, and
    ``torch.tensor([a, b])`` would fail.
    """
    libraries = [torch.library.Library("aten", "IMPL")]
    hooks.callback(libraries.clear)

    @functools.cache
    def register(name: str) -> None:
        if libraries:
            _torch_private.before_device_kernel(torch, libraries[0], name, moved)

    def moved(tensor: Tensor, indices: list[Any], *rest: Any) -> Any:
        if not (tensor.is_cpu and any(map(_is_on_gpu, indices))):
            return None
        announce()
        register(_torch_private.INDEX_BACKWARD)
        return tensor, list(map(_on_cpu, indices)), *rest

    _torch_private.when_cuda_starts(torch, functools.partial(register, "index"))


def write_at_gpu_indices(write: Function, tensor: Tensor, index: Any, value: Any) -> Any:
    indices = index if isinstance(index, tuple) else (index,)
    if not (tensor.is_cpu and any(map(_is_on_gpu, indices))):
        return INCURABLE
    return write(tensor, tuple(map(_on_cpu, indices)), value)


def pack_with_gpu_lengths(
    pack: Function, input: Any, lengths: Any, *args: Any, **kwargs: Any
) -> Any:
    return pack(input, lengths.cpu(), *args, **kwargs) if _is_on_gpu(lengths) else INCURABLE


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _on_cpu(value: Any) -> Any:
    return value.cpu() if _is_on_gpu(value) else value


def replica_parameters(hooks: Hooks, announce: Callable[[], None]) -> None:
    """Only replicas get another ``named_parameters``. It holds them weakly, to make no cycle."""

    def named_parameters(
        replica: Callable[[], Any],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, Tensor]]:
        announce()
        return _torch_private.replica_weights(replica(), prefix, recurse, remove_duplicate)

    def with_parameters(replicate: Function) -> Function:
        def replica_of(module: nn.Module) -> Any:
            replica: nn.Module = replicate(module)
            if type(replica).named_parameters is nn.Module.named_parameters:
                own = functools.partial(named_parameters, weakref.ref(replica))
                vars(replica)["named_parameters"] = own
            return replica

        return replica_of

    targets.wrap(hooks, f"torch.nn.Module.{_torch_private.REPLICATE}", with_parameters)
