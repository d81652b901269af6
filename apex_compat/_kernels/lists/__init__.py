"""Applying one elementwise rule to whole lists of tensors, in one pass over their memory."""

from .kernel import ListKernel, check_flag
from .rule import Call, Column, Fold, Rule
from .table import Inspected

__all__ = ["Call", "Column", "Fold", "Inspected", "ListKernel", "Rule", "check_flag"]
