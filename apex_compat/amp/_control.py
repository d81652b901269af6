"""Explicit control: keeping modules in fp32, autocast outside the model, and undoing amp."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from apex_compat._forward import models
from apex_compat._forward.process import process
from apex_compat._scope import blocks, op_table
from apex_compat._scope.sites import Site
from apex_compat.amp import _models, _optimizers
from apex_compat.amp._amp_state import _amp_state

Target = TypeVar("Target", nn.Module, type[nn.Module])


def keep_fp32(target: Target) -> Target:
    """Make a module, or every module of a class, run in fp32, and return ``target``.

    Its weights stay in fp32, half inputs are cast to fp32, and nothing inside is autocast. Its
    outputs are not cast back. It works before or after ``initialize``, and as a class decorator.
    """
    if not issubclass(target if isinstance(target, type) else type(target), nn.Module):
        raise TypeError(
            f"amp.keep_fp32 got {target!r}. Pass a module or a module class. For a function, use "
            "amp.float_function."
        )
    _models.uncast_and_drop_masters(models.keep_fp32(target))
    _amp_state.refresh_optimizers()
    return target


def autocast() -> Any:
    """Run code outside the model as O1 runs code inside it. A context manager or a decorator.

    It does nothing at O0, or when amp is disabled.
    """
    caller = sys._getframe(1)
    return _autocast(
        blocks.site_of_line((caller.f_code.co_filename, caller.f_lineno), "amp.autocast block")
    )


@contextlib.contextmanager
def _autocast(site: Site) -> Iterator[None]:
    _amp_state.require_initialized("amp.autocast")
    half = process.half_dtype
    if half is None:
        yield
        return
    op_table.install(autocast=True)
    scope = blocks.scope_at(site).but(
        device_type=_models.current_device_type(), in_user_autocast=False
    )
    with blocks.Block(scope.casting(half), None):
        yield


def restore(model: Any, optimizer: Any = None) -> Any:
    """Undo ``initialize`` in place, leaving plain fp32 torch objects with the masters' values.

    Takes and returns what ``initialize`` does. The optimizer keeps its state. From then on, call
    ``loss.backward()`` without ``scale_loss``.
    """
    model_list = _models.checked(model)
    optimizers = [] if optimizer is None else _models.as_list(optimizer)
    for each in optimizers:
        _optimizers.check(each)
    for each in model_list:
        _models.uncast_and_drop_masters(each.modules())
        models.unwrap(each)
    for each in optimizers:
        _optimizers.release(each)
    _amp_state.refresh_optimizers()
    models.undo_patches_if_unused()
    return model if optimizer is None else (model, optimizer)
