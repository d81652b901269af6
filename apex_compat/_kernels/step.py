"""The kernels of a mixed-precision step, from scaled gradients to half weights.

Lists may be empty, and may mix dtypes, devices and layouts. A flag is an int32 tensor of shape [1]
that is set to 1 and never cleared. Nothing here reads a device from the host or records autograd.
"""

from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from .lists import Column, Fold, ListKernel, Rule, check_flag
from .lists.memory import in_memory_order
from .runtime import Backend, Entry, Family, Kernel, Pointer, Scalar, mark_written, pack, struct

__all__ = [
    "adopt_edits",
    "check_finite",
    "copy",
    "fingerprint",
    "multiply",
    "round_into",
    "unscale",
    "update_scale",
]

FAMILY = Family("step")

#: The scale stops falling after this many non-finite losses in a row: no scale can cure those.
BAD_LOSSES_TOLERATED = 3


def unscale(
    grads: Sequence[Tensor],
    outs: Sequence[Tensor],
    scale: float | Tensor,
    overflow: Tensor | None,
    olds: Column = None,
) -> None:
    """``out = grad * (1 / scale) + old``, and set ``overflow`` if a gradient is not finite.

    The product and the sum are each rounded to fp32, as apex's were. ``out`` may be ``grad`` or
    ``old`` itself, and single entries of ``olds`` may be None.
    """
    on_device = isinstance(scale, Tensor)
    factor = scale if on_device else 1.0 / scale
    UNSCALE.apply(grads, olds, outs, overflow=overflow, factor=factor, invert=on_device)


def multiply(
    sources: Sequence[Tensor],
    outs: Sequence[Tensor],
    factor: float | Tensor,
    overflow: Tensor | None = None,
) -> None:
    """``out = source * factor``, and set ``overflow`` if a source is not finite."""
    UNSCALE.apply(sources, None, outs, overflow=overflow, factor=factor, invert=False)


def check_finite(tensors: Sequence[Tensor], overflow: Tensor) -> None:
    """Set ``overflow`` if any element is infinite or NaN."""
    CHECK_FINITE.apply(tensors, overflow=overflow)


def copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Round each source into its target."""
    COPY.apply(sources, targets)


def round_into(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> Tensor:
    """Round each master into its weight, unseen by autograd. Returns the weights' `fingerprint`."""
    return ROUND.apply(weights, masters).view(-1)


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """An int32 hash of each tensor's values and their places. One changed element changes it."""
    return FINGERPRINT.apply(tensors).view(-1)


def adopt_edits(
    weights: Sequence[Tensor], masters: Sequence[Tensor], before: Tensor, now: Tensor
) -> None:
    """Give a master the weight's value wherever it no longer rounds to it.

    Only the tensors whose fingerprints ``before`` and ``now`` differ are looked at.
    """
    for prints in (before, now):
        if prints.dtype is not torch.int32 or prints.shape != (len(weights),):
            raise ValueError(
                f"Expected {len(weights)} int32 fingerprints, got {prints.dtype} of shape "
                f"{list(prints.shape)}. Take both from the same list of weights."
            )
    ADOPT_EDITS.apply(weights, masters, before=before, now=now)


def update_scale(
    state: Tensor,
    overflow: Tensor,
    loss: Tensor | None,
    *,
    factor: float,
    window: int,
    min_scale: float | None,
    max_scale: float,
) -> None:
    """Move a dynamic loss scale after one backward pass.

    ``state`` is int32 [4]: the bits of the fp32 scale, the passes since it last changed, the
    non-finite losses in a row, and whether this pass overflowed.
    """
    if state.dtype is not torch.int32 or state.shape != (4,) or not state.is_contiguous():
        raise ValueError(f"state must be int32 [4], not {state.dtype} {list(state.shape)}.")
    check_flag("overflow", overflow)
    device = state.device
    if loss is not None and (loss.dtype is not torch.float32 or loss.device != device):
        loss = loss.to(device, torch.float32).view(())
    args = {
        "state": state,
        "overflow": overflow if overflow.device == device else overflow.to(device),
        "loss": loss,
        "factor": factor,
        "min_scale": min_scale or 0.0,
        "max_scale": max_scale,
        "window": min(window, 2**31 - 1),
        "tolerated": BAD_LOSSES_TOLERATED,
    }
    if {type(state), type(args["overflow"]), type(state if loss is None else loss)} == {Tensor}:
        UPDATE_SCALE(device, args)
    else:
        UPDATE_SCALE.count_fallback("tensor subclass")
        _update_scale(args)


def _unscale(r: Any, grad: Tensor, old: Tensor | None) -> dict[str, Tensor]:
    out = grad * (r.factor.reciprocal() if r.invert else r.factor)
    return {"out": out if old is None else out + old, "probe": grad}


def _fingerprint(r: Any, value: Tensor) -> dict[str, Any]:
    bits = in_memory_order(value).float().view(torch.int32)
    x = torch.arange(len(bits), dtype=torch.int32, device=bits.device).mul_(0x61C88647)
    x = _xor_shift(x.bitwise_xor_(bits), 16).mul_(0x21F0AAAD)
    x = _xor_shift(x, 15).mul_(0x735A2D97)
    return {"terms": [_xor_shift(x, 15)]}


def _round(r: Any, master: Tensor) -> dict[str, Any]:
    return {"weight": master, **_fingerprint(r, master.to(r.dtypes[0]))}


def _xor_shift(x: Tensor, places: int) -> Tensor:
    """``x ^= x >> places`` as for unsigned integers, which torch cannot shift."""
    return x.bitwise_xor_((x >> places).bitwise_and_(2 ** (32 - places) - 1))


def _adopt_edits(r: Any, weight: Tensor, master: Tensor) -> dict[str, Tensor]:
    edited = (r.before[r.index] != r.now[r.index]) & (master.to(r.dtypes[0]) != weight)
    return {"master": torch.where(edited, weight, master)}


def _example_fingerprints(rows: int, device: torch.device) -> dict[str, Tensor]:
    before = torch.arange(rows, dtype=torch.int32, device=device)
    return {"before": before, "now": before + before % 3}


UNSCALE = ListKernel(
    FAMILY,
    "unscale",
    Rule(
        struct("Unscale", factor=Scalar, invert=c_int32),
        "<grad <old? >out",
        _unscale,
        lambda rows, device: {
            "factor": torch.full((), 3.0, dtype=torch.float32, device=device),
            "invert": True,
        },
    ),
)
CHECK_FINITE = ListKernel(
    FAMILY, "check_finite", Rule(struct("CheckFinite"), "<value", lambda r, x: {"probe": x})
)
COPY = ListKernel(
    FAMILY, "copy", Rule(struct("Copy"), "<source >target", lambda r, x: {"target": x})
)
FINGERPRINT = ListKernel(
    FAMILY,
    "fingerprint",
    Rule(struct("Fingerprint"), "<value", _fingerprint, totals=1, fold=Fold.WRAPPING_SUM),
)
ROUND = ListKernel(
    FAMILY,
    "round",
    Rule(struct("Round"), ">weight! <master", _round, totals=1, fold=Fold.WRAPPING_SUM),
)
ADOPT_EDITS = ListKernel(
    FAMILY,
    "adopt_edits",
    Rule(
        struct("AdoptEdits", before=Pointer, now=Pointer),
        "<weight =master!",
        _adopt_edits,
        _example_fingerprints,
    ),
)

_SCALE_UPDATE = Entry(
    "update_scale",
    struct(
        "ScaleUpdate",
        state=Pointer,
        overflow=Pointer,
        loss=Pointer,
        factor=c_float,
        min_scale=c_float,
        max_scale=c_float,
        window=c_int32,
        tolerated=c_int32,
    ),
    threads=1,
)


def _launch_update_scale(backend: Backend, args: dict[str, Any]) -> None:
    backend.launch(_SCALE_UPDATE, pack(_SCALE_UPDATE.args, **args))
    mark_written([args["state"]])


def _update_scale(args: dict[str, Any]) -> None:
    state, loss = args["state"], args["loss"]
    scale = state[:1].view(torch.float32)
    overflowed = args["overflow"].reshape(1) != 0
    bad_loss = False if loss is None else ~loss.reshape(1).isfinite()
    bad_losses = (state[2:3] + 1) * (overflowed & bad_loss)
    unskipped = (state[1:2] + 1) * ~overflowed
    shrink = overflowed & (bad_losses <= args["tolerated"])
    grow = ~overflowed & (unskipped >= args["window"])
    scale = torch.where(shrink, (scale / args["factor"]).clamp(min=args["min_scale"]), scale)
    scale = torch.where(grow, (scale * args["factor"]).clamp(max=args["max_scale"]), scale)
    state.copy_(
        torch.cat([scale.view(torch.int32), unskipped * ~grow, bad_losses, overflowed.int()])
    )


def _scale_samples(device: torch.device) -> Iterator[tuple[dict[str, Any]]]:
    limits = {"factor": 2.0, "min_scale": 5.0, "max_scale": 12.0, "window": 2, "tolerated": 3}
    eight = 0x41000000
    for overflow, loss, unskipped, bad_losses in [
        (0, 1.0, 0, 2),
        (0, 1.0, 1, 0),
        (1, 1.0, 1, 3),
        (1, torch.inf, 1, 2),
        (1, torch.nan, 1, 3),
    ]:
        tensors = {
            "state": torch.tensor([eight, unskipped, bad_losses, 0], dtype=torch.int32),
            "overflow": torch.tensor([overflow], dtype=torch.int32),
            "loss": torch.tensor(loss, dtype=torch.float32),
        }
        yield ({name: tensor.to(device) for name, tensor in tensors.items()} | limits,)


UPDATE_SCALE = Kernel(
    FAMILY,
    "update_scale",
    entries=[_SCALE_UPDATE],
    native=_launch_update_scale,
    definition=_update_scale,
    samples=_scale_samples,
)
