"""Masters in an optimizer's state dict, under a key that plain torch ignores.

The format is ``{"version": 1, "weights": {position: tensor}}``, where a position counts through
the parameters of all groups.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from apex_compat._update.masters import Pairs, has_master, weight_behind
from apex_compat._update.parameters import Parameters

KEY = "amp_master_weights"
VERSION = 1


def state_dict(params: Parameters, save: Callable[[], Any]) -> Any:
    """What ``save`` returns, with the masters added."""
    params.refresh(layouts=False)  # a model that is made fp32 for saving keeps its masters
    saved = save()
    if params.model_weights and isinstance(saved, dict):
        slots = enumerate(params.held())
        weights = {i: param.detach() for i, param in slots if id(param) in params.model_weights}
        saved[KEY] = {"version": VERSION, "weights": weights}
    return saved


def load_state_dict(params: Parameters, saved: Any, load: Callable[[Any], Any]) -> Any:
    """Load with ``load``, after the masters are in place, so that no state passes through fp16."""
    if not isinstance(saved, Mapping):
        return load(saved)
    slots = params.held()
    weights = _checked_weights(saved[KEY], slots) if KEY in saved else {}
    once_trained = weights.keys() | _positions_with_state(saved)
    # Without saved masters, they are best made later, from a model that may be yet to load.
    too_early = not (params.made or weights or any(map(has_master, map(weight_behind, slots))))
    params.rebuild({id(param) for i, param in enumerate(slots) if i in once_trained})
    result = load({key: value for key, value in saved.items() if key != KEY})
    params.refresh()
    slots = params.held()
    positions = [i for i in weights if id(slots[i]) in params.model_weights]
    if positions:
        halves = [params.model_weights[id(slots[i])] for i in positions]
        Pairs(halves).load([weights[i] for i in positions])
    elif too_early and all(weight.requires_grad for weight in params.pairs.weights):
        params.take_masters_out()
    return result


def _positions_with_state(saved: Mapping[str, Any]) -> set[int]:
    keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
    return {position for position, key in enumerate(keys) if saved.get("state", {}).get(key)}


def _checked_weights(entry: Any, slots: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    remedy = f"To resume from the rounded weights instead, delete {KEY!r} from the state dict."
    if not isinstance(entry, Mapping) or not isinstance(entry.get("weights"), Mapping):
        raise ValueError(f"{KEY!r} in this optimizer state is damaged: it has no weights. {remedy}")
    if entry.get("version") != VERSION:
        raise ValueError(
            f"{KEY!r} has format {entry.get('version')!r}, and this release reads format "
            f"{VERSION}. Upgrade apex_compat. {remedy}"
        )
    for position, values in entry["weights"].items():
        if position not in range(len(slots)):
            raise ValueError(
                f"The state dict has a master weight for parameter {position!r}, but the optimizer "
                f"has {len(slots)} parameters. Build it with the parameters that it was saved with."
            )
        expected = slots[position].shape
        if not isinstance(values, torch.Tensor) or values.shape != expected:
            found = list(values.shape) if isinstance(values, torch.Tensor) else values
            raise ValueError(
                f"The master weight saved for parameter {position} is {found!r}, but that "
                f"parameter has shape {list(expected)}. {remedy}"
            )
    return dict(entry["weights"])
