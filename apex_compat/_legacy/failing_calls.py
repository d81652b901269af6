"""Makes calls work again that now raise. A call that succeeds only passes through one ``try``."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from apex_compat._catalog.behaviours import CURES, KEYWORDS, Cure, Keyword
from apex_compat._legacy import callers, targets
from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.notices import Notices
from apex_compat._legacy.targets import Function

__all__ = ["install"]


class _Remedy(NamedTuple):
    """``run`` gets the target and the failed call's arguments."""

    error: str
    run: Function
    announce: Callable[[], None]
    in_packages: bool = True


def install(hooks: Hooks, notices: Notices) -> None:
    remedies: dict[str, list[_Remedy]] = {}
    for cure in CURES:
        announce = functools.partial(_announce, notices, cure.function, cure.what, cure.fix)
        if not cure.error:
            hooks.when_imported("torch", functools.partial(_make_patches, cure, hooks, announce))
        remedy = _Remedy(cure.error, functools.partial(_call, cure), announce, cure.in_packages)
        for target in cure.targets:
            remedies.setdefault(target, []).append(remedy)
    for keyword in KEYWORDS:
        what = f"the keyword {keyword.old}="
        announce = functools.partial(_announce, notices, keyword.old, what, keyword.fix)
        error = f"unexpected keyword argument '{keyword.old}'"
        for target in keyword.targets:
            remedy = _Remedy(error, functools.partial(_rename, keyword), announce)
            remedies.setdefault(target, []).append(remedy)
    for target, own in remedies.items():
        targets.wrap(hooks, target, functools.partial(_with_remedies, own))
    targets.wrap(hooks, "torch.Tensor.fill_", lambda fill: _function("losses.noting")(fill))


def _with_remedies(remedies: list[_Remedy], original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)  # your call: apex_compat only passes it on
        except (RuntimeError, TypeError, ValueError) as error:
            for remedy in remedies:
                allowed = remedy.in_packages or callers.is_users(callers.caller())
                if allowed and re.search(remedy.error, str(error)):
                    # It is given `call`, since the same arguments may have a second fault.
                    result = remedy.run(call, *args, **kwargs)
                    if result is not INCURABLE:
                        remedy.announce()
                        return result
            raise

    return call


def _function(name: str) -> Any:
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"apex_compat._legacy.cures.{module}"), function)


def _call(cure: Cure, /, *args: Any, **kwargs: Any) -> Any:
    return _function(cure.function)(*args, **kwargs)


def _make_patches(cure: Cure, hooks: Hooks, announce: Callable[[], None], torch: object) -> None:
    _function(cure.function)(hooks, announce)


def _rename(keyword: Keyword, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    if keyword.old not in kwargs or keyword.new in kwargs:
        return INCURABLE
    value = kwargs.pop(keyword.old)
    return call(*args, **kwargs, **({keyword.new: value} if keyword.new else {}))


def _announce(notices: Notices, subject: str, what: str, fix: str) -> None:
    if not notices.has_said(subject):
        notices.say(subject, f"{callers.place()}: restored {what}, which now raises: {fix}")
