"""Collectives over many tensors, with one message for each dtype and device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from apex_compat.apex_C import flatten, unflatten

__all__ = [
    "apply_flat_dist_call",
    "broadcast_parameters",
    "combine",
    "flat_dist_call",
    "group_by_type",
    "require_process_group",
]


def require_process_group(user: str) -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            f"{user} needs the default process group, which does not exist yet. "
            "Call torch.distributed.init_process_group first."
        )


def group_by_type(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The tensors that share a dtype and a device, in order of first appearance."""
    groups: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(groups.values())


@torch.no_grad()
def apply_flat_dist_call(
    bucket: Sequence[torch.Tensor],
    call: Callable[..., object],
    extra_args: Sequence[Any] | None = None,
) -> None:
    """`flat_dist_call` for tensors of one dtype and device."""
    flat = flatten(bucket)
    call(flat, *(extra_args or ()))
    if call is dist.all_reduce:
        exact = flat.is_floating_point() or flat.is_complex()
        flat.div_(dist.get_world_size(), rounding_mode=None if exact else "trunc")
    for tensor, result in zip(bucket, unflatten(flat, bucket), strict=True):
        tensor.copy_(result)


def flat_dist_call(
    tensors: Iterable[torch.Tensor],
    call: Callable[..., object],
    extra_args: Sequence[Any] | None = None,
) -> None:
    """Run ``call(flat, *extra_args)`` on each dtype's concatenation and copy the result back.

    As in apex, the result of ``torch.distributed.all_reduce`` itself is divided by the size of the
    default group, whatever ``extra_args`` says. That of any other callable is not.
    """
    for bucket in group_by_type(tensors):
        apply_flat_dist_call(bucket, call, extra_args)


def combine(rows: Sequence[Sequence[int]], op: Any, device: torch.device) -> torch.Tensor:
    """Reduce a table of integers over the ranks. The host waits for a GPU only if it reads it."""
    table = torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    dist.all_reduce(table, op)
    return table


def broadcast_parameters(module: nn.Module) -> None:
    """Give every rank the parameters of rank 0. Buffers stay as they are."""
    params = list(module.parameters())
    if not params:
        return
    if dist.get_backend() == "nccl":
        for name, param in module.named_parameters():
            if not param.is_cuda:
                raise AssertionError(
                    f"The NCCL backend needs every parameter on a GPU, but {name} is on "
                    f"{param.device}. Move the model to its GPU before wrapping it."
                )
    # Tensors of unequal length would hang NCCL and abort gloo, with no useful error.
    size = sum(param.numel() * param.element_size() for param in params)
    [[most, negated_least]] = combine([[size, -size]], dist.ReduceOp.MAX, params[0].device).tolist()
    if most != -negated_least:
        raise RuntimeError(
            f"The ranks hold different models, with {-negated_least} to {most} bytes of parameters "
            f"({size} on rank {dist.get_rank()}). Build the same model on every rank."
        )
    flat_dist_call(params, dist.broadcast, (0,))
