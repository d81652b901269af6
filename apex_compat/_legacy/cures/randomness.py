"""Arguments that ``random`` now refuses. As methods, these get the generator first."""

from collections.abc import Set
from numbers import Integral
from typing import Any

from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.targets import Function


def sample_set(sample: Function, *args: Any, **kwargs: Any) -> Any:
    return _converted(sample, args, kwargs, lambda x: tuple(x) if isinstance(x, Set) else x)


def seed_with_hash(seed: Function, *args: Any, **kwargs: Any) -> Any:
    """Anything but an int was hashed, to an unsigned number."""

    def hashed(value: Any) -> Any:
        is_numpy = isinstance(value, Integral) and not isinstance(value, int)
        return hash(value) % 2**64 if is_numpy else value

    return _converted(seed, args, kwargs, hashed)


def whole_floats(randrange: Function, *args: Any, **kwargs: Any) -> Any:
    return _converted(
        randrange, args, kwargs, lambda x: int(x) if isinstance(x, float) and x.is_integer() else x
    )


def _converted(function: Function, args: Any, kwargs: Any, convert: Function) -> Any:
    if all(convert(value) is value for value in (*args, *kwargs.values())):
        return INCURABLE
    return function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})
