"""The one owner of what `install` changes, in this process and for its children."""

import atexit
import functools
import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from apex_compat._legacy import alias, exit_report, extensions
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.notices import Notices

__all__ = ["Options", "Session", "export", "impose", "inherit", "start", "stop"]

#: Holds the options, and tells startup/sitecustomize.py that a parent process wants them applied.
_VARIABLE = "APEX_COMPAT_INHERITED"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Options(NamedTuple):
    """The arguments of `apex_compat.install`, with paths made absolute."""

    restore: bool = True
    trust_checkpoints: bool = False
    bf16: bool = False
    report: bool | str = False
    protect: bool = True
    trust: Sequence[str] = ()
    as_torch: str | None = None

    @classmethod
    def checked(
        cls,
        restore: bool,
        trust_checkpoints: bool,
        bf16: bool,
        report: bool | str | os.PathLike[str],
        protect: bool = True,
        trust: Paths = (),
        as_torch: str | None = None,
    ) -> "Options":
        flags = {"restore": restore, "trust_checkpoints": trust_checkpoints, "bf16": bf16}
        for name, value in (flags | {"protect": protect}).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(report, bool):
            report = exit_report.checked_path(report)
        if as_torch is not None:
            _release(as_torch)
        return cls(restore, trust_checkpoints, bf16, report, protect, _existing(trust), as_torch)

    def joined_with(self, other: "Options") -> "Options":
        """Each option that either one has moved from its default."""
        return Options(
            self.restore and other.restore,
            self.trust_checkpoints or other.trust_checkpoints,
            self.bf16 or other.bf16,
            other.report or self.report,
            self.protect and other.protect,
            [*self.trust, *other.trust],
            other.as_torch or self.as_torch,
        )


def _existing(trust: Paths) -> list[str]:
    paths = [trust] if isinstance(trust, (str, os.PathLike)) else trust
    if not isinstance(paths, Sequence) or not all(isinstance(p, (str, os.PathLike)) for p in paths):
        raise TypeError(f"trust must be a path or a list of paths, not {trust!r}")
    for path in paths:
        if not os.path.exists(path):
            raise ValueError(f"cannot trust {os.fspath(path)!r}: there is no such file or folder")
    return [os.path.abspath(path) for path in paths]


def _release(version: object) -> tuple[int, int]:
    if not isinstance(version, str):  # as a float, 1.10 would be 1.1
        raise TypeError(f'as_torch must be a string such as "1.4", not {version!r}')
    parts = re.fullmatch(r"(1)\.(\d|1[0-3])(\.\d+)?|(2)\.(\d+)(\.\d+)?", version)
    if not parts:
        raise ValueError(f"{version!r} is no release of torch from 1.0 on. Name one, such as 1.4")
    return int(parts[1] or parts[4]), int(parts[2] or parts[5])


class Session:
    """An installation that is in effect. Leaving a ``with`` block on it undoes it."""

    def __init__(self, options: Options, shared_folder: str | None) -> None:
        self.options = options
        self.hooks = Hooks()
        self.notices = Notices(shared_folder or _unused_folder())
        #: The first process of a run cleans up after it. A forked child is not that process.
        self._owner = None if shared_folder else os.getpid()

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        if _current is self:
            stop()

    def __repr__(self) -> str:
        return f"<apex_compat installed as apex: {self.options}>"

    def apply(self) -> None:
        hooks, notices, options = self.hooks, self.notices, self.options
        export(hooks, options, notices.folder)
        atexit.register(self._at_exit)
        hooks.callback(atexit.unregister, self._at_exit)
        hooks.callback(self._clean_up)
        if options.restore:
            from apex_compat._legacy import failing_calls, local_rank, removed_names, user_source

            for restoration in (user_source, removed_names, failing_calls, local_rank):
                restoration.install(hooks, notices)
        if options.as_torch:
            hooks.when_imported("torch", self._give_old_values)
        hooks.patch(sys, "excepthook", functools.partial(self._hint_after, sys.excepthook))
        hooks.when_imported("torch", self._guard_checkpoints)
        if options.protect:
            hooks.when_imported("torch", self._protect)
        extensions.install(hooks, notices)
        alias.install(hooks, notices)

    def _give_old_values(self, torch: object) -> None:
        from apex_compat._legacy import old_values

        old_values.install(self.hooks, _release(self.options.as_torch))

    def _hint_after(self, excepthook: Any, kind: Any, error: BaseException, trace: Any) -> None:
        excepthook(kind, error, trace)
        if isinstance(error, Exception):
            from apex_compat._legacy.hinting import hint_for

            if hint := hint_for(error, bool(self.options.as_torch)):
                self.notices.say("hint", hint)

    def _guard_checkpoints(self, torch: object) -> None:
        from apex_compat._legacy import checkpoints

        options = self.options
        checkpoints.install(self.hooks, self.notices, options.trust_checkpoints, options.trust)

    def _protect(self, torch: object) -> None:
        from apex_compat._forward.protection import Protection

        self.hooks.enter_context(Protection())

    def _at_exit(self) -> None:
        try:
            if self.options.report:
                exit_report.give(self.options.report, self.notices, self._owner == os.getpid())
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        if self._owner == os.getpid():
            self.notices.clear()


_current: Session | None = None
#: What the command line or a parent process asked for. `install` adds to it.
_imposed: tuple[Options, str | None] | None = None


def impose(options: Options, shared_folder: str | None = None) -> Session:
    """Install for the whole life of this process."""
    global _imposed
    _imposed = options, shared_folder
    return _switch_to(Session(*_imposed))


def start(options: Options) -> Session:
    """Install with ``options``, in place of any earlier call."""
    if _imposed:
        return _switch_to(Session(options.joined_with(_imposed[0]), _imposed[1]))
    return _switch_to(Session(options, None))


def stop() -> None:
    """Go back to how things were before `start`."""
    _close()
    if _imposed:
        _switch_to(Session(*_imposed))


def _switch_to(session: Session) -> Session:
    global _current
    _close()
    try:
        session.apply()
    except BaseException:
        session.hooks.close()
        raise
    _current = session
    return session


def _close() -> None:
    global _current
    if _current:
        session, _current = _current, None
        session.hooks.close()


def export(hooks: Hooks, options: Options, shared_folder: str | None) -> None:
    """Set the environment from which child processes install themselves."""
    hooks.set_environment(_VARIABLE, json.dumps([options, shared_folder]))
    search_path = os.environ.get("PYTHONPATH", "")
    if _STARTUP not in search_path.split(os.pathsep):
        hooks.set_environment("PYTHONPATH", os.pathsep.join(filter(None, [_STARTUP, search_path])))
    if options.bf16:
        hooks.set_environment("APEX_COMPAT_BF16", "1")


def inherit() -> None:
    """Install as the parent process did."""
    options, shared_folder = json.loads(os.environ[_VARIABLE])
    impose(Options(*options), shared_folder)


def _unused_folder() -> str:
    """A name only. The folder is made when there is something to say."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # nothing is writable, and each process will speak for itself
        parent = os.devnull
    return os.path.join(parent, f"apex_compat-{os.urandom(8).hex()}")
