"""Running a check in another thread, unaffected by the caller's thread-local torch state."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_NAME = "apex_compat check"


def isolated(function: Callable[..., Result], *args: Any) -> Result:
    """Call a function in a new thread, which has no autocast, torch modes or tracers."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name=_NAME)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def is_isolated() -> bool:
    return threading.current_thread().name == _NAME
