"""Ways of building and subclassing torch's classes that it now refuses."""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function as AutogradFunction
from torch.autograd.function import once_differentiable

from apex_compat._legacy import targets
from apex_compat._legacy.cures import INCURABLE, _torch_private
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.targets import Function

#: On an instance of a Function: the context of the call that is running.
_CONTEXT = "_amp_context"


def zero_padding(init: Function, *args: Any, **kwargs: Any) -> Any:
    return INCURABLE if "padding_mode" in kwargs else init(*args, **kwargs, padding_mode="zeros")


def no_prefetch(init: Function, *args: Any, **kwargs: Any) -> Any:
    return INCURABLE if kwargs.pop("prefetch_factor", None) is None else init(*args, **kwargs)


def float_betas(init: Function, optimizer: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("lr", "betas"), args, strict=False)) | kwargs
    if not any(isinstance(beta, int) for beta in named["betas"]):
        return INCURABLE
    betas = tuple(map(float, named["betas"]))
    if len(args) > 1:
        return init(optimizer, params, args[0], betas, *args[2:], **kwargs)
    return init(optimizer, params, *args, **{**kwargs, "betas": betas})


def optimizer_without_init(hooks: Hooks, announce: Callable[[], None]) -> None:
    """What ``__init__`` would have made, and torch's methods now read, is made when first read."""

    hooks.patch(torch.optim.Optimizer, "defaults", _MadeWhenRead("defaults", dict, announce))
    for name in _torch_private.OPTIMIZER_HOOK_TABLES:
        hooks.patch(torch.optim.Optimizer, name, _MadeWhenRead(name, OrderedDict, announce))


class _MadeWhenRead:
    """A class attribute, which Python asks only for an instance that lacks its own."""

    def __init__(self, name: str, make: type, announce: Callable[[], None]) -> None:
        self._name, self._make, self._announce = name, make, announce

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with contextlib.suppress(AttributeError):  # a wrapper may pass on the inner optimizer's
            return type(instance).__getattr__(instance, self._name)
        self._announce()
        return vars(instance).setdefault(self._name, self._make())


def function_instances(hooks: Hooks, announce: Callable[[], None]) -> None:
    """A Function of today has no instances: its context is of another class."""

    def calling(refuse: Function) -> Function:
        def call(instance: Any, *inputs: Any) -> Any:
            if not inspect.isfunction(inspect.getattr_static(instance, "forward")):
                return refuse(instance, *inputs)
            announce()
            return _Instance.apply(*inputs, instance)

        return call

    def from_context(name: str) -> property:
        return property(lambda instance: getattr(vars(instance)[_CONTEXT], name))

    targets.wrap(hooks, "torch.autograd.Function.__call__", calling)
    hooks.patch(AutogradFunction, "saved_tensors", from_context("saved_tensors"))
    hooks.patch(AutogradFunction, "saved_variables", from_context("saved_tensors"))
    hooks.patch(AutogradFunction, "needs_input_grad", from_context("needs_input_grad"))


class _Instance(AutogradFunction):
    """Runs the methods of an instance, which comes last so that the inputs keep their places."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *inputs, ctx.instance = args
        result = _with_context(ctx, ctx.instance.forward, inputs)
        for name in _torch_private.MARKS:
            if marked := getattr(ctx.instance, name):
                setattr(ctx, name, marked)
                setattr(ctx.instance, name, ())
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        result = _with_context(ctx, ctx.instance.backward, grads)
        return *(result if isinstance(result, tuple) else (result,)), None


# amp replays and repairs the Functions that are not its own, and this one runs the user's code.
_Instance.__module__ = "an old Function"


def _with_context(ctx: Any, method: Function, args: Any) -> Any:
    vars(ctx.instance)[_CONTEXT] = ctx
    try:
        return method(*args)
    finally:
        del vars(ctx.instance)[_CONTEXT]
