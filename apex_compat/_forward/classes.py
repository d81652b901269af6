"""Putting wrappers in the place of a module class's methods, and taking them out again.

An instance without `CASTS` runs the original method, so other models are not affected.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from apex_compat._forward import calls, methods
from apex_compat._forward.casts import CASTS
from apex_compat._patches import MODELS
from apex_compat._scope.lookalikes import lookalike

#: On a wrapper: the class that it is on, what was there before, and the function that it runs.
_REPLACES = "_amp_replaces"

_changed: "weakref.WeakSet[type]" = weakref.WeakSet()
_with_methods: "weakref.WeakSet[type]" = weakref.WeakSet()


def wrap_forward(cls: type) -> Callable[..., Any] | None:
    """Wrap the class's ``forward`` and return the original, or None if it is no ordinary method."""
    home = next(each for each in cls.__mro__ if "forward" in vars(each))
    own = vars(home)["forward"]
    if isinstance(own, (staticmethod, classmethod, property)) or not hasattr(own, "__get__"):
        return None
    return _wrap(home, "forward", calls.forward)


def wrap_methods(cls: type) -> None:
    """Wrap the methods that the user's classes add to ``nn.Module``'s, such as ``generate``."""
    for home in cls.__mro__:
        if home in _with_methods or home.__module__.startswith(("torch.", "apex_compat.")):
            continue
        for name, value in list(vars(home).items()):
            if _is_method(value) and not name.startswith("__") and not hasattr(nn.Module, name):
                _wrap(home, name, methods.call)
        _with_methods.add(home)


def _is_method(value: object) -> bool:
    if type(value) is not type(_is_method) or inspect.iscoroutinefunction(value):
        return False
    code = value.__code__  # type: ignore[attr-defined]
    takes_self = code.co_argcount or code.co_flags & inspect.CO_VARARGS
    return bool(takes_self) and not inspect.isasyncgenfunction(value)


def _wrap(home: type, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    own = vars(home)[name]
    known = getattr(own, _REPLACES, None)  # functools.wraps copies it to a later decorator
    if known is None or known[0] is not home:
        # Without a default, the wrapper would ask each other instance's `__getattr__` for it.
        MODELS.replace(nn.Module, CASTS, lambda _: None)
        if not issubclass(home, nn.Module):
            setattr(home, CASTS, None)
        MODELS.add("the methods of an initialized module's class", lambda: _unwrap_all)
        function = own if _is_method(own) else _as_function(own)
        method = lookalike(function, CASTS, call)
        setattr(method, _REPLACES, known := (home, own, function))
        setattr(home, name, method)
        _changed.add(home)
    return known[2]  # type: ignore[no-any-return]


def _as_function(descriptor: Any) -> Callable[..., Any]:
    """For a method that a decorator has turned into an object, as ``amp.half_function`` does."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return descriptor.__get__(self, type(self))(*args, **kwargs)

    if callable(descriptor):
        forward.__signature__ = inspect.signature(descriptor)  # type: ignore[attr-defined]
    return forward


def _unwrap_all() -> None:
    for home in list(_changed):
        if not issubclass(home, nn.Module):
            delattr(home, CASTS)
        for name, method in list(vars(home).items()):
            known = getattr(method, _REPLACES, None) if _is_method(method) else None
            if known is not None and known[0] is home and method.__wrapped__ is known[2]:
                setattr(home, name, known[1])
    _changed.clear()
    _with_methods.clear()
