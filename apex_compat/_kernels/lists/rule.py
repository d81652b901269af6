"""The description of an elementwise rule, and of one call of it."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..runtime import Scalar

#: One tensor per row. None stands for a tensor, or a whole column, that the rule can do without.
Column = Sequence[torch.Tensor | None] | None


class Fold(enum.Enum):
    """How the terms of a tensor's elements become one total."""

    SUM = enum.auto()
    MAX = enum.auto()
    WRAPPING_SUM = enum.auto()


@dataclass(frozen=True)
class Rule:
    """The Python twin of a rule in ``csrc/common``.

    Attributes:
        args: the rule's struct.
        slots: the names of its tensors, in C++ order. Each starts with "<" if it is only read,
            ">" if it is only written and "=" if both, and ends with "?" if it may be absent.
            A last "!" marks weights, whose version counters stay as they are: apex's did, and a
            GAN may step between two backward passes of one graph.
        formula: the definition. It takes the arguments as attributes of its first parameter,
            with the row's ``index`` and ``dtypes``, then the values of the slots that are read,
            in fp32 or wider. It returns the new values by slot name, with "probe" for the values
            that set the overflow flag, and "terms" for those that are folded into totals.
        example: typical arguments, given the number of rows and the device.
        totals: how many totals each row has.
    """

    args: Any
    slots: str
    formula: Callable[..., Mapping[str, Any]]
    example: Callable[[int, torch.device], dict[str, Any]] = lambda rows, device: {}
    totals: int = 0
    fold: Fold = Fold.SUM

    @cached_property
    def names(self) -> list[str]:
        return [slot.strip("<>=?!") for slot in self.slots.split()]

    @cached_property
    def reads(self) -> list[int]:
        return [i for i, slot in enumerate(self.slots.split()) if slot[0] != ">"]

    @cached_property
    def writes(self) -> list[int]:
        return [i for i, slot in enumerate(self.slots.split()) if slot[0] != "<"]

    @cached_property
    def tracked(self) -> list[int]:
        """The slots whose writes autograd is told of."""
        slots = self.slots.split()
        return [i for i in self.writes if not slots[i].endswith("!")]

    @cached_property
    def scalars(self) -> set[str]:
        """The arguments that may be a number or a tensor of one element."""
        return {name for name, kind in self.args.fields.items() if kind is Scalar}

    def new_totals(self, rows: int, device: torch.device) -> torch.Tensor | None:
        if not self.totals:
            return None
        dtype = torch.int32 if self.fold is Fold.WRAPPING_SUM else torch.float32
        return torch.zeros(rows, self.totals, dtype=dtype, device=device)


class Call(NamedTuple):
    """What one call passes besides its lists.

    Attributes:
        args: the fields of the rule's struct.
        skip: a flag. Nothing is written if it is set.
        overflow: a flag to set if a probed value is not finite.
        totals: of shape [rows, totals of the rule], and zero before the call.
    """

    args: Mapping[str, Any]
    skip: torch.Tensor | None = None
    overflow: torch.Tensor | None = None
    totals: torch.Tensor | None = None
