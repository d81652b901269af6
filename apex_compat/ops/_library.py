"""Makes a convolution a torch operator, with a backward, an autocast rule and a fake form."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels.windows import Window, empty_as, stored_as

from . import _checks

_LIBRARY = torch.library.Library("apex_compat", "FRAGMENT")
#: The memory format of a result follows its input, so a compiler must leave that as it is.
_TAGS = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


@dataclass(frozen=True)
class Convolution:
    """The operators ``apex_compat::NAME`` and ``apex_compat::NAME_backward``.

    The second takes the output's gradient, the first's arguments and a flag for each tensor, and
    returns the gradients that are flagged.

    Attributes:
        tensors: the schema of the leading arguments, from the input to the weight and the bias.
        options: the schema of the others.
        check: takes all the arguments, and gives their window or raises.
        kernels: has ``forward``, ``backward`` and the differentiable definition ``convolve``.
    """

    name: str
    tensors: Sequence[str]
    options: str
    check: Callable[..., Window]
    kernels: Any

    def register(self) -> None:
        arguments = ", ".join([*self.tensors, self.options])
        backward = f"{self.name}_backward"
        _LIBRARY.define(f"{self.name}({arguments}) -> Tensor", tags=_TAGS)
        _LIBRARY.define(
            f"{backward}(Tensor grad_output, {arguments}, bool[] wanted) -> Tensor[]", tags=_TAGS
        )
        for name, real, fake, casts in (
            (self.name, self.forward, self._fake_forward, True),
            (backward, self.backward, self._fake_backward, False),
        ):
            _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
            torch.library.register_fake(f"apex_compat::{name}", fake, lib=_LIBRARY)
            for device_type, key in _AUTOCAST_KEYS.items():
                rule = functools.partial(_autocast, _operator(name), device_type, casts)
                _LIBRARY.impl(name, rule, key)
        torch.library.register_autograd(
            f"apex_compat::{self.name}", self._autograd, setup_context=self._save, lib=_LIBRARY
        )

    def forward(self, *args: Any) -> Tensor:
        window = self.check(*args)
        return self.kernels.forward(*args[: len(self.tensors)], window)

    def backward(self, grad: Tensor, *args: Any) -> list[Tensor]:
        window, tensors, wanted = self._check_backward(grad, *args)
        gradients = self.kernels.backward(grad, *tensors, window, wanted)
        triples = zip(tensors, gradients, wanted, strict=True)
        return [stored_as(tensor, gradient) for tensor, gradient, flag in triples if flag]

    def _fake_forward(self, *args: Any) -> Tensor:
        return empty_as(args[0], self.output_shape(self.check(*args), args))

    def _fake_backward(self, grad: Tensor, *args: Any) -> list[Tensor]:
        _, tensors, wanted = self._check_backward(grad, *args)
        return [empty_as(t, t.shape) for t, flag in zip(tensors, wanted, strict=True) if flag]

    def output_shape(self, window: Window, args: Sequence[Any]) -> tuple[int, ...]:
        input, weight = args[0], args[len(self.tensors) - 2]
        return (input.size(0), weight.size(0), *window.output_size(input.shape[2:]))

    def _check_backward(self, grad: Tensor, *args: Any) -> tuple[Window, Sequence[Any], list[bool]]:
        window, tensors, wanted = self.check(*args[:-1]), args[: len(self.tensors)], args[-1]
        _checks.floating_on_one_device(tensors[0], grad_output=grad)
        _checks.has_shape("grad_output", grad, self.output_shape(window, args), "the output's")
        missing = any(flag and t is None for flag, t in zip(wanted, tensors, strict=False))
        if len(wanted) != len(tensors) or missing:
            raise _checks.ArgumentError(
                f"wanted is {wanted}, but must have {len(tensors)} flags, "
                "and none set for a missing bias or mask."
            )
        return window, tensors, wanted

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[: len(self.tensors)])
        ctx.options = inputs[len(self.tensors) :]

    def _autograd(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[: len(self.tensors)])
        if torch.is_grad_enabled():
            found = self._differentiable_gradients(grad, tensors, ctx.options, wanted)
        else:
            found = _operator(f"{self.name}_backward")(grad, *tensors, *ctx.options, wanted)
        return *spread(found, wanted), *[None] * len(ctx.options)

    def _differentiable_gradients(
        self, grad: Tensor, tensors: Sequence[Any], options: Sequence[Any], wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """For ``create_graph``. Aliases keep apart tensors that were computed from one another."""
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        with no_autocast(grad.device.type):
            output = self.kernels.convolve(*aliases, self.check(*tensors, *options))
            sources: list[Any] = [t for t, flag in zip(aliases, wanted, strict=True) if flag]
            return torch.autograd.grad(output, sources, grad, create_graph=True)


def spread(found: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """What a backward operator returned, with None in the place of each unwanted gradient."""
    remaining = iter(found)
    return [next(remaining) if flag else None for flag in wanted]


@contextlib.contextmanager
def no_autocast(device_type: str) -> Iterator[None]:
    """Like ``torch.autocast(enabled=False)``, but for any device, and leaving its cache alone."""
    enabled = device_type in _AUTOCAST_KEYS and torch.is_autocast_enabled(device_type)
    if enabled:
        torch.set_autocast_enabled(device_type, False)
    try:
        yield
    finally:
        if enabled:
            torch.set_autocast_enabled(device_type, True)


def _operator(name: str) -> Any:
    return getattr(torch.ops.apex_compat, name).default


def _autocast(operator: Any, device_type: str, casts: bool, first: Tensor, *rest: Any) -> Any:
    """Only the input is cast: offsets must keep their precision, and the kernels take any mix."""
    if casts and first.is_floating_point() and first.dtype is not torch.float64:
        first = first.to(torch.get_autocast_dtype(device_type))
    with no_autocast(device_type):
        return operator(first, *rest)
