"""Replacing a method of a class so that code which inspects it sees no difference.

Libraries read ``forward.__code__`` to learn its arguments, TorchScript resolves names through
``__globals__`` and ``__closure__``, and torch.compile keeps its cache on the code object. A generic
``*args`` wrapper would mislead all three, so each wrapper is compiled from this template.
"""

import functools
import inspect
import linecache
import types
from collections.abc import Callable
from typing import Any

#: The `if False` line puts the original's free variables in the closure, where TorchScript looks.
_TEMPLATE = """\
def make(_amp_function, _amp_call, {free}):
    def method({parameters}):
        if False: ({free})
        _amp_data = getattr({self}, {attribute!r}, None)
        if _amp_data is None:
            return ({yield_from}_amp_function({self}, {passed}))
        return ({yield_from}_amp_call(_amp_data, _amp_function, {self}, ({args}), {{{kwargs}}}))
    return method
"""


def lookalike(function: Any, attribute: str, call: Callable[..., Any]) -> Any:
    """A wrapper of the method ``function``, with the same signature, globals and closure.

    If ``self`` has ``attribute`` and its value is not None, the wrapper returns
    ``call(that value, function, self, args, kwargs)``. Otherwise it calls ``function``.
    """
    generator = inspect.isgeneratorfunction(function)
    template = _compiled(attribute, generator, *_signature(function.__code__))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {"_amp_function": types.CellType(function), "_amp_call": types.CellType(call)}
    method = types.FunctionType(
        template.replace(co_name=function.__name__),  # a code object of its own
        function.__globals__,
        function.__name__,
        function.__defaults__,
        tuple(cells[name] for name in template.co_freevars),
    )
    method.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(method, function)


def _signature(code: types.CodeType) -> tuple[Any, ...]:
    names = iter(code.co_varnames)
    positional = tuple(next(names) for _ in range(code.co_argcount))
    keywords = tuple(next(names) for _ in range(code.co_kwonlyargcount))
    star = next(names) if code.co_flags & inspect.CO_VARARGS else ""
    stars = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else ""
    free = tuple(name for name in code.co_freevars if not name.startswith("_amp_"))
    if not positional:  # a decorator's (*args, **kwargs)
        return ("_amp_self",), 1, star, keywords, stars, free
    return positional, code.co_posonlyargcount, star, keywords, stars, free


@functools.cache
def _compiled(
    attribute: str,
    generator: bool,
    positional: tuple[str, ...],
    positional_only: int,
    star: str,
    keywords: tuple[str, ...],
    stars: str,
    free: tuple[str, ...],
) -> types.CodeType:
    rest, more = [f"*{star}"] * bool(star), [f"**{stars}"] * bool(stars)
    parameters = [*positional, *(rest or ["*"] * bool(keywords)), *keywords, *more]
    parameters[positional_only:positional_only] = ["/"] * bool(positional_only)
    args = [*positional[1:], *rest]
    source = _TEMPLATE.format(
        attribute=attribute,
        self=positional[0],
        free=", ".join(free),
        parameters=", ".join(parameters),
        passed=", ".join([*args, *(f"{name}={name}" for name in keywords), *more]),
        args="".join(f"{arg}, " for arg in args),
        kwargs=", ".join([*(f"{name!r}: {name}" for name in keywords), *more]),
        yield_from="yield from " * generator,
    )
    file = f"<apex_compat wrapper {hash(source) % 2**32:x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace: dict[str, Any] = {}
    exec(compile(source, file, "exec"), namespace)
    return namespace["make"](None, None, *free).__code__  # type: ignore[no-any-return]
