"""The error for a function that a stand-in does not have."""

from collections.abc import Callable
from typing import NoReturn


def refusal(module: str, original: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for the module that stands in for ``original``."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module} has no {name!r}. It stands in for the original {original}, and lacks what "
            f"a fork or another release added. Write {name} in torch, or build your extension."
        )

    return refuse
