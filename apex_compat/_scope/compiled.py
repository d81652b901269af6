"""Turning off op watching, and the scope of the user's own autocast, inside compiled code.

A torch function mode that is on only for the first call would make torch.compile compile twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from apex_compat._patches import SCOPES
from apex_compat._scope.sites import Opener
from apex_compat._scope.state import Scope, local


def install() -> None:
    SCOPES.replace(torch, "compile", _compile)


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        compiled = original(model, *args, **kwargs)
        if is_dynamo_compiling() or model is None or compiled is model:
            return compiled
        if isinstance(compiled, torch.nn.Module):
            compiled.forward = _unwatched(compiled.forward)
            return compiled
        return _unwatched(compiled)

    return compile


def _unwatched(compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiled(*args, **kwargs)
        site, region = local.state.site, local.state.region
        if site is not None and site.opener is not Opener.WRAPPER and region.dtype is None:
            site = None
        region = region.but(watcher=None, in_user_autocast=False, replay=None, compiled=True)
        return Scope(site, region).run(compiled, *args, **kwargs)

    return call
