"""Batch norm and an activation as one layer."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from apex_compat._kernels.windows import wide
from apex_compat.parallel._group_reference import GroupReference

from .. import _checks
from .._library import no_autocast
from . import _steps
from .functions import inplace_abn, inplace_abn_sync

__all__ = ["ABN", "InPlaceABN", "InPlaceABNSync"]

_ACTIVATIONS = {
    "relu": lambda x, param: F.relu_(x),
    "leaky_relu": F.leaky_relu_,
    "elu": F.elu_,
    "identity": lambda x, param: x,
    "none": lambda x, param: x,
}


class ABN(nn.Module):
    """``F.batch_norm``, and then "relu", "leaky_relu", "elu" or "identity".

    After ``affine`` come ``track_running_stats=True, activation="leaky_relu",
    activation_param=0.01``. Release 1.0 did not have the first of those, so a string in its place
    is the activation. ``slope`` is release 0.1's name for ``activation_param``.
    """

    #: The arguments after ``affine``, and their defaults.
    _options: tuple[tuple[str, Any], ...] = (
        ("track_running_stats", True),
        ("activation", "leaky_relu"),
        ("activation_param", 0.01),
    )

    # Release 1.0 pickled the layer without this.
    track_running_stats = True
    activation: str
    activation_param: float
    running_mean: Tensor | None
    running_var: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *options: Any,
        **named: Any,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        for name, value in self._bind(options, named).items():
            setattr(self, name, value)
        for name in ("weight", "bias"):
            self.register_parameter(
                name, nn.Parameter(torch.empty(num_features)) if affine else None
            )
        buffers = {
            "running_mean": torch.zeros(num_features),
            "running_var": torch.ones(num_features),
            "num_batches_tracked": torch.tensor(0),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if self.track_running_stats else None)
        self.reset_parameters()

    def _bind(self, options: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        defaults = dict(self._options)
        names = [*defaults][1 if options and isinstance(options[0], str) else 0 :]
        given = [*zip(names, options, strict=False)]
        given += [("activation_param" if n == "slope" else n, value) for n, value in named.items()]
        if (
            len(dict(given)) < len(options) + len(named)
            or not dict(given).keys() <= defaults.keys()
        ):
            raise TypeError(
                f"{type(self).__name__} got {options} and {named} after affine, but takes "
                f"{', '.join(defaults)}, each once."
            )
        return defaults | dict(given)

    @property
    def slope(self) -> float:
        return self.activation_param

    @slope.setter
    def slope(self, value: float) -> None:
        self.activation_param = value

    def reset_running_stats(self) -> None:
        if self.running_mean is not None and self.running_var is not None:
            self.running_mean.zero_()
            self.running_var.fill_(1)
        if (count := self._counter()) is not None:
            count.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.affine:
            nn.init.ones_(self.get_parameter("weight"))
            nn.init.zeros_(self.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        tracking = self.training and self.track_running_stats
        count = self._counter() if tracking else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if count is None else 1 / (int(count) + 1)
        from_batch = self.training or self.running_mean is None
        running = (
            (self.running_mean, self.running_var) if tracking or not from_batch else (None,) * 2
        )
        output = self._apply_to(x, self.weight, self.bias, *running, from_batch, momentum)
        if count is not None:
            count.add_(1)
        return output

    def _counter(self) -> Tensor | None:
        return getattr(self, "num_batches_tracked", None)

    def _apply_to(self, x: Tensor, *arguments: Any) -> Tensor:
        """``arguments`` are those of `inplace_abn`, from the weight to the momentum."""
        weight, bias, mean, var, from_batch, momentum = arguments
        _steps.check(x, weight=weight, bias=bias, running_mean=mean, running_var=var)
        if self.activation not in _ACTIVATIONS:
            raise _checks.ArgumentError(
                f"activation is {self.activation!r}, but must be one of {', '.join(_ACTIVATIONS)}."
            )
        tensors = [mean, var, weight, bias]
        if {tensor.dtype for tensor in tensors if tensor is not None} != {x.dtype}:
            tensors = [None if tensor is None else tensor.to(wide(x.dtype)) for tensor in tensors]
        with no_autocast(x.device.type):
            output = F.batch_norm(x, *tensors, from_batch, momentum, self.eps)  # type: ignore[call-arg]
        for buffer, updated in zip((mean, var), tensors, strict=False):
            if from_batch and updated is not buffer:
                buffer.copy_(updated)
        return _ACTIVATIONS[self.activation](output, self.activation_param)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Release 1.0 did not count its batches."""
        if (count := self._counter()) is not None:
            zero = torch.tensor(0, device="cpu" if count.is_meta else count.device)
            state_dict.setdefault(f"{prefix}num_batches_tracked", zero)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"activation={self.activation}, activation_param={self.activation_param}"
        )


class InPlaceABN(ABN):
    """`ABN` that overwrites its input, and saves only that tensor for backward.

    Its scale is ``|weight| + eps``, and its activation cannot be "relu".
    """

    def _apply_to(self, x: Tensor, *arguments: Any) -> Tensor:
        options: Any = (self.eps, self.activation, self.activation_param)
        return inplace_abn(x, *arguments, *options)


class InPlaceABNSync(ABN):
    """`InPlaceABN` over the batches of the ranks in ``group``, its last argument. None is all."""

    _options = (*ABN._options, ("group", None))

    group: dist.ProcessGroup | None

    def set_group(self, group: dist.ProcessGroup | None) -> None:
        self.group = group

    def _apply_to(self, x: Tensor, *arguments: Any) -> Tensor:
        options: Any = (self.eps, self.activation, self.activation_param, self.group)
        return inplace_abn_sync(x, *arguments, *options)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.group is not None:
            remedy = "Call set_active_group after loading."
            is_subgroup = self.group is not dist.group.WORLD
            state["group"] = GroupReference(self.group, "InPlaceABNSync", remedy, warn=is_subgroup)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        group = state.get("group")
        self.group = group.group if isinstance(group, GroupReference) else None
