"""Runs code that was written for apex with no edit: the alias, and the APIs removed since."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

__all__ = ["install", "uninstall"]


def install(
    *,
    restore: bool = True,
    trust_checkpoints: bool = False,
    bf16: bool = False,
    report: bool | str | os.PathLike[str] = False,
    protect: bool = True,
    trust: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    as_torch: str | None = None,
) -> AbstractContextManager[object]:
    """Make ``import apex`` give this package, here and in child processes.

    This is ``apex-compat run`` from the inside. Call it before the old code is imported. A second
    call replaces the first. To undo it, call `uninstall` or use the result in a ``with`` block.

    Args:
        restore: Bring back the Python, numpy and torch APIs that have been removed.
        trust_checkpoints: Let ``torch.load`` unpickle anything, and so run code from the file.
        bf16: Train in bfloat16: O1 becomes O4, and O2 becomes O5.
        report: Print ``amp.report()`` at exit. Given a path, also save it there as HTML.
        protect: Give the script's own ``torch.autocast`` replay and repair.
        trust: Files and folders in which ``torch.load`` may unpickle anything.
        as_torch: A release such as ``"1.4"``. The user's own files get its values where today's
            differ silently, as for ``/`` on integer tensors.
    """
    # Imported late, so that code which has been migrated does not pay for the machinery.
    from apex_compat._legacy import session

    return session.start(
        session.Options.checked(restore, trust_checkpoints, bf16, report, protect, trust, as_torch)
    )


def uninstall() -> None:
    """Undo `install`, if it is in effect. What has already been imported keeps working."""
    from apex_compat._legacy import session

    session.stop()
