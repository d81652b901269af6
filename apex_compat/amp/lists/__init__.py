"""apex's lists of op names, which some scripts edit before ``initialize``.

Autocast and the op policy table do the casting, so the lists matter only through such edits. A
name that is added gets its arguments cast, as with ``register_half_function`` and its siblings.
"""

import warnings
from typing import Any, NamedTuple

from apex_compat._forward.user_functions import Rule, register
from apex_compat.amp.lists import functional_overrides, tensor_overrides, torch_overrides

__all__ = ["functional_overrides", "tensor_overrides", "torch_overrides"]

_RULES = {
    "FP16_FUNCS": Rule.HALF,
    "FP32_FUNCS": Rule.FLOAT,
    "CASTS": Rule.PROMOTE,
    "SEQUENCE_CASTS": Rule.PROMOTE,
}
_AT_IMPORT = {
    (module, name): frozenset(getattr(module, name))
    for module in (functional_overrides, tensor_overrides, torch_overrides)
    for name in _RULES
    if hasattr(module, name)
}


class Edits(NamedTuple):
    added: list[tuple[Any, str, Rule]]
    removed: list[str]


def edits() -> Edits:
    """How the lists differ from their defaults."""
    found = Edits([], [])
    for (module, name), defaults in _AT_IMPORT.items():
        current = set(getattr(module, name))
        found.removed.extend(sorted(defaults - current))
        for function in sorted(current - defaults):
            if not hasattr(module.MODULE, function):
                raise ValueError(
                    f"No function named {function} in {module.MODULE.__name__}. Take it out of "
                    f"{module.__name__}.{name}."
                )
            found.added.append((module.MODULE, function, _RULES[name]))
    return found


def apply(found: Edits) -> None:
    for owner, function, rule in found.added:
        register(owner, function, rule)
    if found.removed:
        warnings.warn(
            f"apex_compat: {', '.join(found.removed)} was taken out of amp.lists, but autocast "
            "still decides its dtype. To choose it yourself, call it under amp.disable_casts().",
            stacklevel=3,
        )
