"""Casting models, and moving values between them and their masters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from apex_compat._forward.weights import cast_module, is_affine_batchnorm
from apex_compat._kernels import step as kernels

__all__ = [
    "BN_convert_float",
    "FP16Model",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


class tofp16(nn.Module):
    """Casts its input to fp16."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """The network in fp16 with fp32 batch norm. Every input is cast to fp16, integers too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(*(tensor.half() for tensor in inputs))


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast a module's own floating parameters, gradients and buffers in place."""
    cast_module(module, dtype)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast every module but the affine batch norms."""
    for module in network.modules():
        if not is_affine_batchnorm(module):
            cast_module(module, dtype)
    return network


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast the affine batch norms back to fp32."""
    for norm in filter(is_affine_batchnorm, module.modules()):
        norm.float()
    return module


def network_to_half(network: nn.Module) -> nn.Module:
    """The network in fp16 with fp32 batch norm, behind a cast of its input. Keys gain "1."."""
    return nn.Sequential(tofp16(), BN_convert_float(network.half()))


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Any], list[Tensor]]:
    """The trainable parameters and fp32 copies of them, or one flat copy of them all."""
    params = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [p.detach().to(torch.float32, copy=True).requires_grad_() for p in params]
    flat = nn.Parameter(torch.cat([param.detach().reshape(-1).float() for param in params]))
    flat.grad = torch.zeros_like(flat)
    return params, [flat]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy the gradients, without unscaling. A flat master gets zeros for a missing one."""
    if flat_master:
        flat = master_params[0]
        flat.grad = torch.empty_like(flat) if flat.grad is None else flat.grad
        outs = _pieces(flat.grad, model_params)
    else:
        outs = []
        for param, master in zip(model_params, master_params, strict=True):
            if param.grad is None or master.grad is None:
                master.grad = None if param.grad is None else torch.empty_like(master)
            outs.append(master.grad)
    pairs = list(zip(model_params, outs, strict=True))
    for param, out in pairs:
        if param.grad is None and out is not None:
            out.zero_()
    present = [(param.grad, out) for param, out in pairs if param.grad is not None]
    kernels.copy([grad for grad, _ in present], [out for _, out in present])


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model."""
    model_params = list(model_params)
    masters = _pieces(master_params[0].detach(), model_params) if flat_master else master_params
    kernels.round_into(model_params, list(masters))


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


def _pieces(flat: Tensor, params: Sequence[Tensor]) -> list[Any]:
    pieces = flat.split([param.numel() for param in params])
    return [piece.view(param.shape) for piece, param in zip(pieces, params, strict=True)]
