"""Weight normalization, and the hook that it is built on."""

from apex_compat.reparameterization._modules import (
    apply_reparameterization,
    apply_weight_norm,
    remove_reparameterization,
    remove_weight_norm,
)
from apex_compat.reparameterization.reparameterization import Reparameterization
from apex_compat.reparameterization.weight_norm import WeightNorm

__all__ = [
    "Reparameterization",
    "WeightNorm",
    "apply_reparameterization",
    "apply_weight_norm",
    "remove_reparameterization",
    "remove_weight_norm",
]
