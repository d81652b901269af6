"""Decides how a call of ``torch.load`` reads its file, and explains a refusal."""

import contextlib
import dataclasses
import hashlib
import os
import pathlib
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from apex_compat._legacy.checkpoints import archive, old_formats
from apex_compat._legacy.checkpoints.own_saves import OwnSaves
from apex_compat._legacy.checkpoints.reading import Reading
from apex_compat._legacy.checkpoints.refusals import (
    Damaged,
    NotACheckpoint,
    NotPlain,
    Refused,
    Truncated,
    shown,
)
from apex_compat._legacy.checkpoints.window import Window
from apex_compat._legacy.notices import Notices

__all__ = ["Loader"]


@dataclasses.dataclass
class Loader:
    """``roots`` are the real paths of the trusted files and folders."""

    torch_load: Callable[..., Any]
    notices: Notices
    own: OwnSaves
    trust_all: bool
    roots: Sequence[str]

    def load(self, f: Any, map_location: Any, pickle_module: Any, **options: Any) -> Any:
        weights_only = options.pop("weights_only", None)
        unpickles = not weights_only if weights_only is not None else _is_set("NO_WEIGHTS_ONLY")
        if unpickles or pickle_module is not None:
            return self.torch_load(
                f, map_location, pickle_module, weights_only=weights_only, **options
            )
        strict = bool(weights_only) or _is_set("WEIGHTS_ONLY")
        if not strict and (trusted := self._trusted(f)) is not None:
            return self._load_whole(trusted, map_location, options)

        mmap = options.pop("mmap", None)
        reading = Reading(map_location, options, None if strict else self.own)
        with open(f, "rb") if _is_path(f) else contextlib.nullcontext(f) as file:
            window = Window.rest_of(file)
            if window.start and not window.size:
                raise EOFError("Ran out of input")  # how a loop over a stream's checkpoints ends
            try:
                return self._read(f, window, reading, _maps_by_default() if mmap is None else mmap)
            except Refused as refusal:
                message = _explain(f, refusal, strict)
                self._say(message)
                raise type(refusal)(message) from refusal.__cause__
            except Exception as error:
                cause = shown(f"{type(error).__name__}: {error}")
                self._say(f"torch.load failed on {_name(f)}: {cause}")
                raise

    def _read(self, f: Any, window: Window, reading: Reading, mmap: bool) -> Any:
        start = window.read(512)
        window.seek(0)
        if mmap and not _is_path(f):
            raise ValueError("mmap=True needs a file path, not an open file")
        if start.startswith(archive.SIGNATURE):
            return archive.read(window, reading, os.fspath(f) if mmap else None)
        if archive.SIGNATURE.startswith(start):
            raise Truncated("it ends within its first bytes" if start else "it is empty")
        if old_formats.is_stream(start) or old_formats.is_tar(start):
            if mmap:
                raise RuntimeError("mmap can only be used with the format of torch 1.6 and later")
            is_stream = old_formats.is_stream(start)
            return (old_formats.read_stream if is_stream else old_formats.read_tar)(window, reading)
        if _is_safetensors(f):
            return self.torch_load(f, reading.map_location, weights_only=True)
        raise NotACheckpoint(f"torch.save did not write it, for it starts with {start[:24]!r}")

    def _load_whole(self, f: Any, map_location: Any, options: dict[str, Any]) -> Any:
        """torch cannot read a zip archive that another follows, so it is shown one at a time."""
        if _is_path(f):
            return self.torch_load(f, map_location, weights_only=False, **options)
        window, first = Window.rest_of(f), None
        if window.read(len(archive.SIGNATURE)) == archive.SIGNATURE:
            with contextlib.suppress(Damaged):  # torch will say what is wrong
                first, _ = archive.first_archive(window)
        (first or window).seek(0)
        value = self.torch_load(first or f, map_location, weights_only=False, **options)
        if first:
            window.seek(first.size)
        return value

    def _trusted(self, f: Any) -> Any:
        """What to give torch if the user trusts ``f``, else None."""
        if self.trust_all:
            return f
        path = _real_path(f) if self.roots and not _is_safetensors(f) else None
        if path and any(pathlib.PurePath(path).is_relative_to(root) for root in self.roots):
            return path if _is_path(f) else f  # a link could be turned elsewhere in the meantime
        return None

    def _say(self, message: str) -> None:
        """Scripts resume inside ``try``, and on any error start again from nothing."""
        digest = hashlib.sha256(message.encode(errors="replace")).hexdigest()
        self.notices.say(f"refused-{digest}", message)


def _is_set(switch: str) -> bool:
    return os.environ.get(f"TORCH_FORCE_{switch}_LOAD", "").lower() in ("1", "y", "yes", "true")


def _maps_by_default() -> bool:
    try:
        from torch.utils.serialization import config
    except ImportError:  # torch 2.6 has no such setting
        return False
    return config.load.mmap


def _is_path(f: object) -> bool:
    return isinstance(f, (str, os.PathLike))


def _is_safetensors(f: Any) -> bool:
    """Recent releases of torch hand a file of this name to safetensors, which has no pickle."""
    return _is_path(f) and os.fsdecode(f).endswith(".safetensors")


def _real_path(f: Any) -> str | None:
    """Where the file lies, with links followed. An open file must still be the one of its name."""
    if _is_path(f):
        return os.path.realpath(os.fsdecode(f))
    try:
        path = os.path.realpath(os.fsdecode(f.name))
        return path if os.path.samestat(os.fstat(f.fileno()), os.stat(path)) else None
    except (AttributeError, OSError, TypeError, ValueError):
        return None


def _name(f: Any) -> str:
    name = f if _is_path(f) else getattr(f, "name", None)
    return os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else "a stream"


def _explain(f: Any, refusal: Refused, strict: bool) -> str:
    start = f"torch.load refused {_name(f)}:"
    if isinstance(refusal, Damaged):
        return f"{start} the file is damaged: {refusal}. Fetch it again, or use an earlier one."
    if not isinstance(refusal, NotPlain):
        return f"{start} {refusal}. Check the path, and whether the file has to be unpacked first."
    if strict:
        fix = "pass weights_only=False: no option overrides weights_only=True"
    elif path := _real_path(f):
        fix = (
            f"pass `--trust {shlex.quote(path)}` to `apex-compat run`, or trust=[{path!r}] to "
            "install(); --trust-checkpoints trusts every file"
        )
    else:
        fix = (
            "pass --trust-checkpoints to `apex-compat run`, or trust_checkpoints=True to install()"
        )
    return (
        f"{start} {refusal}. If you trust the file, {fix}. A trusted checkpoint can run arbitrary "
        "code on this machine."
    )
