"""FusedLAMB under its older name."""

from ...optimizers.fused_lamb import FusedLAMB

__all__ = ["FusedLAMB"]
