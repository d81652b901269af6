"""A dispatch key that is on only inside an initialized model, ``amp.autocast`` or ``amp.init``.

A kernel under it runs before autocast, on any device, and whether autocast is on or not. Ops with
no such kernel are not slowed down, and neither is any op while the key is off.
"""

from collections.abc import Callable
from typing import Any

import torch

from apex_compat import _torch_private
from apex_compat._torch_private import SPARE_KEY

#: Kept for the life of the process: a graph that is run backward later may turn the key on.
_fallback: torch.library.Library | None = None
_key: Any = None


def register(library: torch.library.Library, op: Any, rule: Callable[..., Any]) -> None:
    """While the key is on, call ``rule(op, *args, **kwargs)`` in place of the op."""
    global _fallback, _key
    if _fallback is None:
        _fallback = torch.library.Library("_", "IMPL")
        _torch_private.let_ops_pass(_fallback, SPARE_KEY)
        _key = _torch_private.dispatch_key(SPARE_KEY)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _torch_private.without_key(_key):
            return rule(op, *args, **kwargs)

    library.impl(op, kernel, SPARE_KEY)


def turn(on: bool) -> None:
    """Turn the key on or off in this thread."""
    if _key is not None:
        _torch_private.include_key(_key, on)
