"""Batch normalization over the batches of all ranks."""

import warnings
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from apex_compat._kernels.statistics import merge_ranks
from apex_compat._torch_private import BatchNorm
from apex_compat.parallel._flat import require_process_group
from apex_compat.parallel._group_reference import GroupReference
from apex_compat.parallel._shared_statistics import Normalize, gather_ranks

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]


class SyncBatchNorm(BatchNorm):
    """Batch normalization whose batch is that of every rank in ``process_group``.

    Batches may differ in size, and some may be empty. Without a process group, or in eval mode
    with running statistics, this is ordinary batch normalization and does not communicate.

    Args:
        process_group: The ranks that share statistics. None means all.
        channel_last: The channel is the last index of the *shape*. Tensors in
            ``torch.channels_last`` memory keep the usual shape, and so take False.
        fuse_relu: Apply ReLU last, after adding the ``z`` of ``forward``.
    """

    # Older apex releases pickled the layer without these.
    channel_last = False
    fuse_relu = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def _specify_process_group(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def forward(self, input: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        if not torch.jit.is_tracing():
            self._check_input_dim(input)
        batch = input.contiguous()
        if self.channel_last:
            output = self._normalize(batch.view(-1, self.num_features)).view_as(batch)
        else:
            output = self._normalize(batch)
        if z is not None:
            output = (output + z).to(input.dtype)
        return output.relu() if self.fuse_relu else output

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.size(-1 if self.channel_last else 1) != self.num_features:
            shape = "(N, ..., {})" if self.channel_last else "(N, {}, ...)"
            raise ValueError(
                f"SyncBatchNorm with channel_last={self.channel_last} needs an input of shape "
                f"{shape.format(self.num_features)}, got {tuple(input.shape)}."
            )

    def _normalize(self, batch: torch.Tensor) -> torch.Tensor:
        tracking = self.training and self.track_running_stats and self.running_mean is not None
        from_batch = self.training or self.running_mean is None
        momentum = self._momentum() if tracking else 0.0
        if from_batch and dist.is_initialized() and dist.get_world_size(self.process_group) > 1:
            tracked: Any = (self.running_mean, self.running_var) if tracking else ()
            ranks = gather_ranks(batch, self.process_group)
            statistics = merge_ranks(ranks, tracked, momentum, self.eps)
            dtype = statistics[0].dtype
            affine = (p if p is None else p.to(dtype) for p in (self.weight, self.bias))
            output = Normalize.apply(batch, *affine, *statistics, self.process_group)
        else:
            running = tracking or not from_batch
            mean, var = (self.running_mean, self.running_var) if running else (None, None)
            output = F.batch_norm(
                batch, mean, var, self.weight, self.bias, from_batch, momentum, self.eps
            )
        if tracking and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        return output

    def _momentum(self) -> float:
        if self.momentum is not None:
            return self.momentum
        assert self.num_batches_tracked is not None
        return 1 / (int(self.num_batches_tracked) + 1)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.process_group is not None:
            remedy = "Set its process_group again after loading."
            state["process_group"] = GroupReference(self.process_group, "SyncBatchNorm", remedy)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        group = state.get("process_group")
        self.process_group = group.group if isinstance(group, GroupReference) else group


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """Replace every batch norm in ``module`` by a `SyncBatchNorm`, and return the root.

    The new layers hold the same parameters and buffers, and keep their train or eval mode, so
    frozen layers stay frozen and an optimizer built earlier stays valid.
    """
    converted: dict[nn.Module, nn.Module] = {}
    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            converted[layer] = _synchronised(layer, process_group, channel_last)
    # With duplicates, so that a layer registered under two names is replaced under both.
    layers = dict(module.named_modules(remove_duplicate=False))
    for path, layer in layers.items():
        parent_path, _, name = path.rpartition(".")
        parent = layers[parent_path]
        if path and (layer in converted or parent in converted):
            converted.get(parent, parent).add_module(name, converted.get(layer, layer))
    return converted.get(module, module)


def _synchronised(
    layer: BatchNorm, process_group: dist.ProcessGroup | None, channel_last: bool
) -> SyncBatchNorm:
    if type(layer).forward not in _PLAIN_FORWARDS:
        warnings.warn(
            f"convert_syncbn_model replaces {type(layer).__name__}, whose own forward will no "
            "longer run. If that does more than normalize, move the rest to a separate layer.",
            stacklevel=3,
        )
    new = SyncBatchNorm(
        layer.num_features,
        layer.eps,
        layer.momentum,
        layer.affine,
        layer.track_running_stats,
        process_group,
        channel_last,
        fuse_relu=isinstance(layer, SyncBatchNorm) and layer.fuse_relu,
    )
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(new, name, getattr(layer, name))
    return new.train(layer.training)


_PLAIN_FORWARDS = (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """Split the ranks into consecutive groups of ``group_size``, and return this rank's.

    Every rank must call it. A size of 0 gives None, which stands for all ranks.
    """
    if group_size == 0:
        return None
    require_process_group("create_syncbn_process_group")
    ranks = dist.get_world_size()
    if group_size < 0 or ranks % group_size:
        raise AssertionError(
            f"group_size must divide the world size of {ranks}, or be 0 for all ranks. "
            f"Got {group_size}."
        )
    starts = range(0, ranks, group_size)
    groups = [dist.new_group(list(range(start, start + group_size))) for start in starts]
    return cast(dist.ProcessGroup, groups[dist.get_rank() // group_size])
