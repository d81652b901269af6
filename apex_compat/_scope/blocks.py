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

    ``call_key`` is a key that tells the site's calls apart, such as by their argument types.
    """

    __slots__ = ("_call_key", "_change", "_scope", "_site")

    def __init__(self, scope: Scope, call_key: Hashable) -> None:
        assert scope.site is not None
        self._site, self._call_key = scope.site, call_key
        if not scope.site.is_settled(call_key):
            scope.site.start_watch()
            scope = repair.watched(scope)
        self._scope, self._change = scope, Change(scope)

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self._scope.run(refusals.explained, self._site, function, *args, **kwargs)
        self._ended(None)
        return result

    def __enter__(self) -> None:
        self._change.__enter__()

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        try:
            self._ended(error)
        finally:
            self._change.__exit__()

    def _ended(self, error: BaseException | None) -> None:
        if error is not None:
            refusals.explain(error, self._site)
        elif self._call_key not in self._site.settled:
            repair.settle(self._site, self._call_key)


def scope_at(site: Site) -> Scope:
    """The present scope with another site. A watch that `watch_script` began is not inherited."""
    thread = local.state
    from_script = thread.site is not None and thread.site.opener is Opener.SCRIPT
    return Scope(site, thread.region.but(watcher=None) if from_script else thread.region)


def site_of_line(key: Hashable, label: str, opener: Opener = Opener.BLOCK) -> Site:
    """The site of the user's line that is running. ``key`` stands for that line."""
    if key not in log.lines:
        key = key if len(log.lines) < _MAX_LINES else label  # generated code may add lines forever
    if key not in log.lines:
        log.lines[key] = Site(sites.users_line(), label, opener)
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
