"""The one owner of what `install` changes, in this process and for its children."""

import atexit
import json
import os
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from apex_compat._legacy import alias, exit_report, extensions
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.notices import Notices

__all__ = ["Options", "Session", "export", "impose", "inherit", "start", "stop"]

#: Holds the options, and tells startup/sitecustomize.py that a parent process wants them applied.
_VARIABLE = "APEX_COMPAT_INHERITED"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Options(NamedTuple):
    """The arguments of `apex_compat.install`, with the report's path made absolute."""

    restore: bool = True
    trust_checkpoints: bool = False
    bf16: bool = False
    report: bool | str = False
    protect: bool = True
    trust: Sequence[str] = ()

    @classmethod
    def checked(
        cls,
        restore: bool,
        trust_checkpoints: bool,
        bf16: bool,
        report: bool | str | os.PathLike[str],
        protect: bool = True,
        trust: Sequence[str | os.PathLike[str]] = (),
    ) -> "Options":
        flags = {"restore": restore, "trust_checkpoints": trust_checkpoints, "bf16": bf16}
        for name, value in (flags | {"protect": protect}).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(report, bool):
            report = exit_report.checked_path(report)
        paths = [os.path.abspath(path) for path in trust]
        return cls(restore, trust_checkpoints, bf16, report, protect, paths)

    def joined_with(self, other: "Options") -> "Options":
        """Each option that either one has moved from its default."""
        return Options(
            self.restore and other.restore,
            self.trust_checkpoints or other.trust_checkpoints,
            self.bf16 or other.bf16,
            other.report or self.report,
            self.protect and other.protect,
            [*self.trust, *other.trust],
        )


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
            from apex_compat._legacy import local_rank, removed_names, user_source

            for restoration in (user_source, removed_names, local_rank):
                restoration.install(hooks, notices)
        hooks.when_imported("torch", self._guard_checkpoints)
        if options.protect:
            hooks.when_imported("torch", self._protect)
        extensions.install(hooks, notices)
        alias.install(hooks, notices)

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
