"""A rule as a callable over lists."""

from typing import Any

import torch

from ..runtime import Family, Kernel
from .definition import apply_definition
from .rule import Call, Column, Fold, Rule


class ListKernel(Kernel):
    def __init__(self, family: Family, name: str, rule: Rule) -> None:
        super().__init__(family, name, entries=[], native=print, definition=print, samples=list)
        self.rule = rule

    def apply(self, *columns: Column, skip: Any = None, overflow: Any = None, **args: Any) -> Any:
        first: Any = columns[0]
        totals = None
        if self.rule.totals:
            dtype = torch.int32 if self.rule.fold is Fold.WRAPPING_SUM else torch.float32
            device = first[0].device if first else "cpu"
            totals = torch.zeros(len(first), self.rule.totals, dtype=dtype, device=device)
        apply_definition(self.rule, columns, Call(args, skip, overflow, totals), range(len(first)))
        return totals
