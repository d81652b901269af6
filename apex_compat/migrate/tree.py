"""Finds the user's own files below some paths."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from apex_compat.migrate.files import Note, Outcome

__all__ = ["collect"]

_NEVER = {".eggs", ".git", ".hg", ".ipynb_checkpoints", ".nox", ".svn", ".tox", "__pycache__"}
_NEVER |= {"dist-packages", "node_modules", "site-packages"}


def collect(paths: Iterable[Path]) -> tuple[list[Path], list[Outcome]]:
    """The files to look at, each once, and the things that were passed over with a reason.

    A path that is named is always taken, even if it is ignored or is a link.
    """
    files: dict[str, Path] = {}
    skipped: list[Outcome] = []
    for path in paths:
        real = path.resolve()
        if not path.is_dir():
            files.setdefault(str(real), real if path.is_symlink() else path)
            continue
        for file in _walk(path, real, skipped):
            files.setdefault(os.path.join(real, file.relative_to(path)), file)
    return list(files.values()), skipped


def _walk(root: Path, real_root: Path, skipped: list[Outcome]) -> list[Path]:
    def skip(path: Path, reason: str) -> None:
        skipped.append(Outcome(path, skipped=Note(0, reason)))

    files = []
    pending: list[tuple[Path, set[Path] | None]] = [(root, _ignored(root))]
    while pending:
        folder, ignored = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            skip(folder, f"cannot be read ({error.strerror})")
            continue
        names = {entry.name for entry in entries}
        if folder != root:
            if "pyvenv.cfg" in names or "conda-meta" in names:
                continue
            if _is_apex(folder, names):
                skip(folder, "a copy of NVIDIA's apex: delete it once nothing imports it")
                continue
            if ".git" in names:
                ignored = _ignored(folder)
        if ignored is None and ".gitignore" in names:
            ignored = _ignored_outside_a_repository(folder)
        for entry in entries:
            path = folder / entry.name
            if entry.name in _NEVER or (ignored and path in ignored):
                continue
            if entry.is_symlink():
                # What a link leads to inside the tree is reached under its own name.
                if not Path(os.path.realpath(path)).is_relative_to(real_root):
                    skip(path, "a link out of the tree: name its target to migrate it")
            elif entry.is_dir():
                pending.append((path, ignored))
            elif entry.is_file():
                files.append(path)
    return sorted(files)


def _is_apex(folder: Path, names: set[str]) -> bool:
    """Whether this is apex's package, or a checkout that holds it."""
    if "csrc" in names and "apex" in names:
        folder = folder / "apex"
    return folder.name == "apex" and (folder / "multi_tensor_apply").is_dir()


def _ignored(folder: Path, *git_options: str) -> set[Path] | None:
    """What git ignores below ``folder``, or None if git cannot say."""
    # A repository's own configuration could otherwise name a program for git to run.
    command = ["git", "-c", "core.fsmonitor=false", *git_options, "ls-files", "-z"]
    command += ["--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listing = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return {folder / os.fsdecode(name) for name in listing.split(b"\0") if name}


def _ignored_outside_a_repository(folder: Path) -> set[Path] | None:
    """An unpacked archive has its .gitignore but no repository, so lend git an empty one."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as empty:
        subprocess.run(["git", "init", "--bare", "--quiet", empty], capture_output=True)
        return _ignored(folder, f"--git-dir={empty}", "--work-tree=.")
    return None
