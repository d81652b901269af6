"""``protect``: replay and repair in the user's own autocast."""

from apex_compat import _patches
from apex_compat._patches import PROTECTION
from apex_compat._scope import compiled, refusals, user_autocast

_holders: list["Protection"] = []


class Protection:
    """Protection that is in effect, until `undo` or the end of a ``with`` block on this object."""

    def __init__(self) -> None:
        self.__enter__()

    def undo(self) -> None:
        """Protection stays on while another call of ``protect``, or ``run``, still asks for it."""
        if self in _holders:
            _holders.remove(self)
        if not _holders:
            user_autocast.leave_all()
            _patches.undo(PROTECTION)

    def __enter__(self) -> "Protection":
        if self not in _holders:
            refusals.repair_mode()
            user_autocast.install(lambda: PROTECTION.once(_install_the_rest))
            compiled.install()
            _holders.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<apex_compat protection: {'on' if self in _holders else 'undone'}>"


def _install_the_rest() -> None:
    """At the first autocast block. A script that has none does not wait for these imports."""
    from apex_compat._forward import tracking
    from apex_compat._scope import patching

    patching.install()
    user_autocast.follow_grad_mode()
    tracking.install()
