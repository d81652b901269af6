"""Inputs for any rule, for the check on first use, for tests and for timing."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from .rule import Call, Rule


def sample(
    rule: Rule,
    device: torch.device,
    sizes: Sequence[int],
    dtypes: Sequence[torch.dtype],
    misaligned: Container[int] = (),
) -> tuple[list[Any], Call]:
    """Lists and a call, the same each time. Rows and slots take the dtypes in turn.

    Only the first slot has negative values, since the others may be sums of squares. Every second
    row lacks the optional slots, and ``misaligned`` rows start one element into their memory.
    """
    generator = torch.Generator().manual_seed(0)
    columns = []
    for slot, mark in enumerate(rule.slots.split()):
        column: list[torch.Tensor | None] = []
        for row, size in enumerate(sizes):
            offset = int(row in misaligned)
            values = torch.rand(
                size + offset, generator=generator, dtype=torch.float32, device="cpu"
            )
            values += 0.25 if slot else -0.625
            tensor = values.to(device, dtypes[(row + slot) % len(dtypes)])[offset:]
            column.append(None if mark.endswith("?") and row % 2 else tensor)
        columns.append(column)
    skip, overflow = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
    rows = len(sizes)
    return columns, Call(rule.example(rows, device), skip, overflow, rule.new_totals(rows, device))
