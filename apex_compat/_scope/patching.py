"""The patches that every kind of scope relies on."""

from torch import nn

from apex_compat._patches import SCOPES
from apex_compat._scope import compiled, repair, replay
from apex_compat._scope.lookalikes import lookalike

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def install() -> None:
    SCOPES.once(_install)


def _install() -> None:
    compiled.install()
    replay.install()
    for cls in _FAST_PATHS:
        SCOPES.replace(
            cls, "forward", lambda own: lookalike(own, "training", repair.unwatched_attention)
        )
