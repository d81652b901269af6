"""Compiled libraries on disk. No locks: a file appears whole, by a rename, or not at all."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from . import settings, toolchain

_DIGEST_BYTES = hashlib.sha256().digest_size


def library(
    name: str, source: str, command: Sequence[str], includes: Sequence[Path]
) -> ctypes.CDLL:
    """Load a library from the cache, after building it if it is missing or damaged."""
    cached = settings.cache_folder() / f"{name}-{key(source, command, includes)}.so"
    with contextlib.suppress(OSError):
        return _load_intact(cached)
    with tempfile.TemporaryDirectory(prefix="apex_compat-", ignore_cleanup_errors=True) as folder:
        built = toolchain.build(source, command, includes, Path(folder))
        try:
            _publish(built.read_bytes(), cached)
            return _load_intact(cached)
        except OSError as error:
            loaded = ctypes.CDLL(str(built))
            settings.warn_once(
                "cpu",
                f"kernels will be compiled again on each start, because the cache {cached.parent} "
                f"cannot be used ({error}). Set APEX_COMPAT_CACHE to a writable folder.",
            )
            return loaded


def key(source: str, command: Sequence[str], includes: Sequence[Path]) -> str:
    """A digest of the sources, the compiler, and the flags, which name the CPU's features."""
    program = os.stat(command[0])
    facts = (source, list(command), os.uname().machine, program.st_size, program.st_mtime_ns)
    digest = hashlib.sha256(ascii(facts).encode())
    for folder in includes:
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def _load_intact(path: Path) -> ctypes.CDLL:
    """Loading a truncated library can kill the process, so each one ends with its own digest."""
    content = path.read_bytes()
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise OSError(f"{path} is damaged")
    return ctypes.CDLL(str(path.absolute()))


def _publish(content: bytes, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content + hashlib.sha256(content).digest())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
