"""A call of a model's other methods, such as ``generate``. They get repair, and no casts."""

import inspect
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import nn

from apex_compat._forward import calls
from apex_compat._forward.casts import Casts
from apex_compat._scope import blocks, sites
from apex_compat._scope.blocks import Block
from apex_compat._scope.sites import Opener, Site
from apex_compat._scope.state import Region, Scope, local

_METHOD = "method"


def call(
    casts: Casts, function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    if torch.compiler.is_compiling() or casts.policy.half_dtype is None:
        return function(module, *args, **kwargs)
    caller = local.state.site
    if caller is not None and (caller.opener is Opener.WRAPPER or caller.label is _METHOD):
        return function(module, *args, **kwargs)
    name = function.__name__
    if name not in casts.methods:
        casts.methods[name] = Site(f"{casts.site.name}.{name}", _METHOD, Opener.BLOCK)
    site, effects = casts.methods[name], local.state.effects
    call_key = (sites.callers(), module.training, *map(type, args), *map(type, kwargs.values()))
    if inspect.isgeneratorfunction(function):
        return _each_step_in_scope(site, call_key, function(module, *args, **kwargs))
    result = Block(blocks.scope_at(site), call_key).run(function, module, *args, **kwargs)
    if local.state.effects != effects:
        calls.watch_what_follows(casts)
    return result


def _each_step_in_scope(site: Site, call_key: Any, steps: Generator[Any, Any, Any]) -> Any:
    """Run each step of a generator in a scope, and the script between them outside it.

    If the generator yields inside ``disable_casts`` or ``amp.autocast``, it resumes in that scope.
    """
    inside: Scope | None = None
    at_first = _casting(local.state.region)

    def step(first: bool, resume: Callable[..., Any], *args: Any) -> Any:
        scripts, was_inside = Scope.current().autocast, inside
        try:
            block = Block(inside or blocks.scope_at(site), (call_key, first))
            return block.run(noting_scope, resume, args)
        finally:
            if inside and not was_inside and scripts:
                scripts.apply()

    def noting_scope(resume: Callable[..., Any], args: Any) -> Any:
        nonlocal inside
        before = _casting(local.state.region)
        item = resume(*args)
        if (after := _casting(local.state.region)) != before:
            inside = None if after == at_first else Scope.current().but(watcher=None)
        return item

    resume: Callable[[Any], Any] = steps.send
    value, first = None, True
    while True:
        try:
            item = step(first, resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value, first = steps.send, (yield item), False
        except GeneratorExit:
            step(False, steps.close)
            raise
        except BaseException as error:
            resume, value = steps.throw, error


def _casting(region: Region) -> tuple[object, ...]:
    return region.paused, region.dtype
