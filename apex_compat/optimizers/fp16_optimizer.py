"""The FP16_Optimizer that BERT scripts of 2019 put around FusedAdam."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import step
from ._scaled_wrapper import ScaledWrapper

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(ScaledWrapper):
    """Loss scaling, and one flat fp32 master for each parameter group.

    Call ``backward(loss)`` on it in place of ``loss.backward()``. The parameters of a group that
    has one dtype become views of one tensor. A parameter without a gradient gets a zero one.
    """

    _masters_key = "fp32_groups_flat"

    def _make_masters(self) -> None:
        self.fp16_groups_flat: list[Tensor] = []
        self.fp32_groups_flat: list[Tensor] = []
        for group, params in zip(self.param_groups, self.fp16_groups, strict=True):
            flat = _flatten([param.detach() for param in params])
            for param, piece in zip(params, _pieces(flat, params), strict=True):
                if param.dtype == flat.dtype:
                    param.data = piece
            master = flat.to(torch.float32, copy=True).requires_grad_()
            group["params"] = [master]
            self.fp16_groups_flat.append(flat)
            self.fp32_groups_flat.append(master)

    def _gradients(self) -> list[list[Any]]:
        return [
            [_flatten([torch.zeros_like(p) if p.grad is None else p.grad for p in params])]
            for params in self.fp16_groups
        ]

    def _update(self, **arguments: Any) -> None:
        self.optimizer.step(output_params=[[flat] for flat in self.fp16_groups_flat], **arguments)
        for params, flat in zip(self.fp16_groups, self.fp16_groups_flat, strict=True):
            # A weight of another dtype, or one that an LSTM or DDP has moved, is no longer a view.
            start = flat.untyped_storage().data_ptr()
            apart = [row for row, p in enumerate(params) if p.untyped_storage().data_ptr() != start]
            if apart:
                pieces = _pieces(flat, params)
                step.round_into([params[row] for row in apart], [pieces[row] for row in apart])


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]) if tensors else torch.empty(0)


def _pieces(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    pieces = flat.split_with_sizes([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]
