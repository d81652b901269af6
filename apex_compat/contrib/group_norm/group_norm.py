"""GroupNorm with an optional SiLU, for any number of channels and any mix of dtypes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["GroupNorm", "cuda_group_norm_nhwc_one_pass", "cuda_group_norm_nhwc_two_pass"]


def cuda_group_norm_nhwc_one_pass(
    x: Tensor,
    G: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None = None,
) -> Tensor:
    """Normalize ``G`` groups of channels. The result has the dtype and memory format of ``x``."""
    silu = _is_silu(act)
    if not x.is_floating_point():
        raise ValueError(f"GroupNorm needs a floating input, got {x.dtype}. Pass x.float().")
    # On CUDA, torch refuses mixed dtypes, and rounds the statistics of a 16-bit input to 16 bits.
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = None if weight is None else weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    output = F.group_norm(x.to(dtype), G, weight, bias, eps)
    if silu:
        output = F.silu(output)
    if x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous():
        return output.to(x.dtype).contiguous(memory_format=torch.channels_last)
    return output.to(x.dtype)


#: apex's two kernels differed only in speed.
cuda_group_norm_nhwc_two_pass = cuda_group_norm_nhwc_one_pass


def _is_silu(act: str | None) -> bool:
    name = "" if act is None else act.lower()
    if name not in ("", "silu", "swish"):
        raise ValueError(f"act is '{act}', but must be 'silu', 'swish' or None.")
    return name != ""


class GroupNorm(nn.Module):
    """``nn.GroupNorm``, followed by SiLU if ``act`` is "silu" or "swish" in any letter case."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_channels ({num_channels}) must be a multiple of num_groups ({num_groups})."
            )
        _is_silu(act)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.act = act.lower() if act else act
        if affine:
            self.weight = nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype))
            self.bias = nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype))
        else:
            self.register_parameter("weight", None)
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.affine:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_tracing() and (input.dim() < 2 or input.size(1) != self.num_channels):
            raise ValueError(
                f"input has shape {list(input.shape)}, but must be [batch, {self.num_channels}, "
                "...]. A channels-last tensor keeps that shape too."
            )
        return cuda_group_norm_nhwc_one_pass(
            input, self.num_groups, self.weight, self.bias, self.eps, self.act
        )

    def extra_repr(self) -> str:
        sizes = f"{self.num_groups}, {self.num_channels}"
        return f"{sizes}, eps={self.eps}, affine={self.affine}, act={self.act}"
