"""The ``inplace_abn`` package: batch norm and an activation that save only their output."""

from .. import _lacking
from . import _backend, functions
from .abn import ABN, InPlaceABN, InPlaceABNSync
from .group import active_group, set_active_group

__all__ = [
    "ABN",
    "InPlaceABN",
    "InPlaceABNSync",
    "_backend",
    "active_group",
    "functions",
    "set_active_group",
]
__getattr__ = _lacking.refusal(__name__, "inplace_abn")
