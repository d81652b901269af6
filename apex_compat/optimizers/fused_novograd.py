"""NovoGrad."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_support, amp_C
from .._kernels import layerwise
from .._torch_private import foreach_copy
from ._base import Closure, FusedOptimizer, refuse_amsgrad
from ._batch import Batch

__all__ = ["FusedNovoGrad"]


class FusedNovoGrad(FusedOptimizer):
    """Momentum, divided by a running norm of each tensor's gradient.

    As in apex, ``group["exp_avg_sq"]`` holds those norms in two tensors: one for the 16-bit
    parameters that have state, and one for the others.

    Args:
        reg_inside_moment: normalize the gradient and add weight decay before the momentum.
        norm_type: 2 for the Euclidean norm, or 0 for the largest magnitude.
        init_zero: start the norms at zero, instead of at the first gradient's.
    """

    obeys_guard = True
    multi_tensor_novograd = staticmethod(amp_C.multi_tensor_novograd)
    _state_keys = ("exp_avg",)
    _settings = ("moment_mode",)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "grad_averaging": grad_averaging}
        super().__init__(params, defaults | {"norm_type": norm_type, "init_zero": init_zero})
        self.moment_mode = 0 if reg_inside_moment else 1
        self.set_grad_none = set_grad_none

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class or apex saved, even for parameters of another dtype."""
        saved_norms = [
            _saved_norms(group, state_dict["state"]) for group in state_dict["param_groups"]
        ]
        super().load_state_dict(state_dict)
        for group, norms in zip(self.param_groups, saved_norms, strict=True):
            if norms:
                _store(group, {group["params"][place]: norm for place, norm in norms.items()})

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        """Update the parameters, and return what the closure returns."""
        return self._step(closure)

    def _prepare(self, batches: list[Batch]) -> None:
        for batch in batches:
            layerwise.check_norm_type(batch.group["norm_type"])

    def _update(self, batch: Batch) -> None:
        group = batch.group
        if batch.fresh:
            self._start_norms(batch)
        tracked = _by_width([param for param in group["params"] if self.state.get(param)])
        for params, norms in zip(tracked, group["exp_avg_sq"], strict=True):
            place_of = {id(param): place for place, param in enumerate(params)}
            part = batch.rows([row for row, p in enumerate(batch.owners) if id(p) in place_of])
            if len(part.owners) == len(params):
                self._launch(part, norms)
            elif part.owners:
                views = [norms[place_of[id(owner)]] for owner in part.owners]
                gathered = torch.stack(views)
                self._launch(part, gathered)
                _torch_support.updates.require()
                foreach_copy(views, list(gathered))

    def _start_norms(self, batch: Batch) -> None:
        group, fresh = batch.group, batch.rows(batch.fresh)
        start = layerwise.norms(fresh.grads, group["norm_type"])
        norms = dict(zip(fresh.owners, start.zero_() if group["init_zero"] else start, strict=True))
        tracked = _by_width([p for p in group["params"] if self.state.get(p) and p not in norms])
        for params, known in zip(tracked, group.get("exp_avg_sq", ([], [])), strict=True):
            norms.update(zip(params, known, strict=True) if params else ())
        _store(group, norms)

    def _launch(self, batch: Batch, norms: Tensor) -> None:
        if batch.params:
            layerwise.novograd(
                [batch.grads, batch.params, batch.state("exp_avg"), batch.copies],
                norms,
                norm_type=batch.group["norm_type"],
                inside_moment=self.moment_mode == 0,
                weight_decay=batch.group["weight_decay"],
                skip=batch.skip,
                lr=batch.group["lr"],
                eps=batch.group["eps"],
                **self._moments(batch.group),
            )


def _by_width(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [t for t in tensors if t.itemsize == 2], [t for t in tensors if t.itemsize != 2]


def _store(group: dict[str, Any], norms: dict[Tensor, Tensor]) -> None:
    empty = torch.empty(0, dtype=torch.float32, device=group["params"][0].device)
    group["exp_avg_sq"] = [
        torch.stack([norms[param].to(empty) for param in params]) if params else empty
        for params in _by_width([param for param in group["params"] if param in norms])
    ]


def _saved_norms(group: dict[str, Any], states: dict[int, Any]) -> dict[int, Tensor]:
    """The norms in a saved group, by the place of their parameter in the group."""
    moments = [states.get(index, {}).get("exp_avg") for index in group["params"]]
    place_of = {id(moment): place for place, moment in enumerate(moments)}
    owners = _by_width([moment for moment in moments if moment is not None])
    norms = group.get("exp_avg_sq", ([], []))
    if list(map(len, norms)) != list(map(len, owners)):
        raise ValueError(
            f"The loaded group has {list(map(len, norms))} norms for {list(map(len, owners))} "
            "16-bit and other parameters. It was not saved by a FusedNovoGrad."
        )
    pairs = zip([*owners[0], *owners[1]], [*norms[0], *norms[1]], strict=True)
    return {place_of[id(moment)]: norm for moment, norm in pairs}
