"""Scopes that the script's own lines open: a ``with`` statement, a method, the rest of the script.

Any of them may stay open for the whole run, so their ops are watched only for a limited time.
"""

import os
from collections.abc import Hashable
from typing import Any

from apex_compat._scope import refusals, repair, sites, state
from apex_compat._scope.sites import Opener, Site, log
from apex_compat._scope.state import Change, Scope, local

_MAX_LINES = 1024


class Block:
    """Runs code in a scope, and watches its ops unless the site has settled this kind of call.

    ``kind`` is a key that tells the site's calls apart, such as by their argument types.
    """

    __slots__ = ("_change", "_kind", "_scope", "_site")

    def __init__(self, scope: Scope, kind: Hashable) -> None:
        assert scope.site is not None
        self._site, self._kind = scope.site, kind
        if not scope.site.is_settled(kind):
            scope.site.start_watch()
            scope = repair.watched(scope)
        self._scope, self._change = scope, Change(scope)

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._scope.run(self._call, function, args, kwargs)

    def __enter__(self) -> None:
        self._change.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self._ended(error)
        finally:
            self._change.__exit__()

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
        except refusals.ERRORS as error:
            self._ended(error)
            raise
        self._ended(None)
        return result

    def _ended(self, error: BaseException | None) -> None:
        if error is not None:
            refusals.explain(error, self._site)
        elif self._kind not in self._site.settled:
            repair.settle(self._site, self._kind)


def scope_at(site: Site) -> Scope:
    """The present scope with another site. A watch that `watch_script` began is not inherited."""
    thread = local.state
    from_script = thread.site is not None and thread.site.opener is Opener.SCRIPT
    return Scope(site, thread.region.but(watcher=None) if from_script else thread.region)


def site_of_line(key: Hashable, kind: str, opener: Opener = Opener.BLOCK) -> Site:
    """The site of the user's line that is running. ``key`` stands for that line."""
    if key not in log.lines:
        key = key if len(log.lines) < _MAX_LINES else kind  # generated code may add lines forever
    if key not in log.lines:
        log.lines[key] = Site(sites.users_line(), kind, opener)
        log.lines[key].start_watch()
    return log.lines[key]


def count_module_call() -> None:
    """Count a module call, and stop watching the enclosing block if it has reached its limit."""
    site = local.state.site
    if site is not None and site.opener is Opener.BLOCK and not _goes_on(site):
        Change(state.here().but(watcher=None)).apply()


def watch_script() -> None:
    """After a model's call, watch the script's ops if the calling line is new or had a repair."""
    site = local.state.site
    if site is None or site.opener is Opener.SCRIPT:
        site = site_of_line(sites.callers(), "the script from this line on", Opener.SCRIPT)
        if _goes_on(site):
            Change(repair.watched(Scope(site, local.state.region))).apply()
        elif local.state.site is not None:
            leave_script()


def leave_script() -> None:
    site = local.state.site
    if site is not None and site.opener is Opener.SCRIPT:
        Change(Scope(None, local.state.region.but(watcher=None))).apply()


def _goes_on(site: Site) -> bool:
    return site.count_call() or refusals.repair_mode() == "always"


# A forked DataLoader worker never calls the model, so nothing else would end its watch.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=leave_script)
