"""``amp.initialize``, and amp's own state dict."""

import weakref
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from apex_compat import _kernels, _torch_support
from apex_compat._forward import user_functions
from apex_compat._forward.process import process
from apex_compat._patches import MODELS
from apex_compat._policy import Policy
from apex_compat._scope import refusals
from apex_compat._update import masters, replicas
from apex_compat._update.parameters import flat_params
from apex_compat._update.scale import checked_scale
from apex_compat.amp import _levels, _models, _optimizers, lists
from apex_compat.amp._amp_state import Scaling, _amp_state, maybe_print
from apex_compat.amp._levels import Properties
from apex_compat.amp.handle import AmpHandle
from apex_compat.amp.scaler import LossScaler

__all__ = ["Properties", "initialize", "load_state_dict", "state_dict"]


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set models and optimizers up for mixed precision, in place.

    Call it after moving the models to their device, and before wrapping them for distributed
    training. An option left at None takes the level's default.

    Args:
        models: a module or a list of them.
        optimizers: an optimizer, a list of them, or None.
        enabled: with False, this and every other amp call does nothing.
        opt_level: "O0" (fp32), "O1" (autocast), "O2" (half weights with fp32 masters), "O3" (half
            throughout), or "O4" and "O5", which are O1 and O2 in bfloat16.
        cast_model_type: the dtype of the weights, and of the model's inputs.
        patch_torch_functions: whether ops are autocast. Only O1 and O4 accept True.
        keep_batchnorm_fp32: whether batch norms are left in fp32.
        master_weights: whether optimizers update fp32 copies of half weights.
        loss_scale: a fixed scale, or "dynamic".
        cast_model_outputs: the dtype of the model's outputs, which is otherwise fp32.
        num_losses: how many losses get a scale of their own.
        verbosity: 0 turns off the summary of options and the overflow messages.
        min_loss_scale, max_loss_scale: the limits of a dynamic scale.

    Returns:
        ``(models, optimizers)`` as they were given, or ``models`` alone without optimizers.
    """
    returned = models if optimizers is None else (models, optimizers)
    optimizer_list = [] if optimizers is None else _models.as_list(optimizers)
    # A call with no optimizer, as for a scratch model, must not reset the scales in use.
    keep_scalers = not optimizer_list and _amp_state.scaling and bool(_amp_state.steppers)
    if not enabled:
        _amp_state.opt_properties, _amp_state.verbosity = Properties(), verbosity
        if not keep_scalers:
            _amp_state.scaling, process.half_dtype = False, None
        return returned

    # Everything is checked before anything is changed.
    _torch_support.require_amp()
    level = _levels.level_named(opt_level)
    given = cast_model_type, patch_torch_functions, keep_batchnorm_fp32, master_weights, loss_scale
    properties, objections = _levels.with_overrides(
        level, dict(zip(_levels.OPTIONS, given, strict=True))
    )
    policy = _levels.policy_for(properties, cast_model_outputs)
    scalers = _new_scalers(num_losses, properties.loss_scale, min_loss_scale, max_loss_scale)
    model_list = _models.checked(models)
    replicas.watch_for_wrappers()
    _models.check_order(model_list, policy)
    for optimizer in optimizer_list:
        _optimizers.check(optimizer, policy.master_weights)
    if not _amp_state.allow_incoming_model_not_fp32:
        objections += _models.already_half(model_list)
    if objections and not _amp_state.hard_override:
        raise RuntimeError(objections[0])
    if not isinstance(verbosity, int):
        raise TypeError(f"verbosity is {verbosity!r}. Use 0 for silence, or 1.")
    refusals.repair_mode()
    edits = lists.edits()
    device = _models.device_of(model_list)
    backend = _kernels.backend_name(device) if verbosity > 0 else ""

    _amp_state.verbosity = verbosity
    _amp_state.opt_properties, _amp_state.policy = properties, policy
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    _amp_state.waiting = Scaling(policy.loss_scale, scalers, weakref.WeakSet(model_list))
    if not keep_scalers:
        _amp_state.start_scalers(_amp_state.waiting)
    if policy.autocast_dtype is not None and not hasattr(_amp_state, "handle"):
        _amp_state.handle = AmpHandle()
    _print_banner(properties, backend, objections)
    process.half_dtype = policy.half_dtype or (process.half_dtype if keep_scalers else None)
    process.before_call = masters.show_master_edits
    user_functions.patch_registered()
    lists.apply(edits)
    if policy.master_weights:
        MODELS.once(_optimizers.guard_masters)
    _advise(level, policy, model_list, optimizer_list)
    _models.prepare(model_list, policy)
    for optimizer in optimizer_list:
        _optimizers.prepare(optimizer, policy)
    return returned


def _advise(level: str, policy: Policy, models: list[Any], optimizers: list[Any]) -> None:
    if policy.half_dtype is not torch.bfloat16:
        _amp_state.advice.check_bf16_option(f"it changes only O1 and O2, and this is {level}.")
    innermost = (_optimizers.chain_of(optimizer)[0] for optimizer in optimizers)
    held = [param for optimizer in innermost for param in flat_params(optimizer)]
    _amp_state.advice.check_flat_buffers((p for model in models for p in model.parameters()), held)


def _new_scalers(count: Any, scale: Any, minimum: float | None, maximum: float) -> list[LossScaler]:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"num_losses is {count!r}. Use the number of losses, which is at least 1.")
    return [LossScaler(scale, min_loss_scale=minimum, max_loss_scale=maximum) for _ in range(count)]


def _print_banner(properties: Properties, backend: str, objections: list[str]) -> None:
    level = properties.opt_level
    lines = [
        f"Selected optimization level {level}:  {_levels.LEVELS[level][0]}.",
        "Its defaults:",
        _levels.defaults(level).table(),
        "With your overrides:",
        properties.table(),
        f"{'kernels':22} : {backend}",
        *(f"Warning:  {objection}" for objection in objections),
    ]
    maybe_print("\n".join(lines), rank0=True)


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Each loss's scale and its count of passes without overflow. Empty when amp is disabled."""
    _amp_state.require_initialized("amp.state_dict")
    _amp_state.journal.flush()
    destination = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers if _amp_state.scaling else ()):
        destination[f"loss_scaler{index}"] = {
            "loss_scale": scaler.value,
            "unskipped": scaler.unskipped,
        }
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the scales, in the dict's order. Does nothing when amp is disabled."""
    _amp_state.require_initialized("amp.load_state_dict")
    if not _amp_state.scaling:
        return
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"amp.load_state_dict got a {type(state_dict).__name__}. Pass what amp.state_dict() "
            "returned."
        )
    if unexpected := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise RuntimeError(
            f"Unexpected key(s) in amp's state dict: {', '.join(map(repr, unexpected))}. Pass only "
            "what amp.state_dict() returned, not the whole checkpoint."
        )
    entries = [_checked_entry(key, entry) for key, entry in state_dict.items()]
    scalers = _amp_state.loss_scalers
    if len(entries) != len(scalers):
        print(
            f"Warning: amp's state dict has {len(entries)} loss scalers, but num_losses is "
            f"{len(scalers)}. The first {min(len(entries), len(scalers))} are loaded."
        )
    for loss_id, (scaler, entry) in enumerate(zip(scalers, entries, strict=False)):
        scaler.assign(*entry)
        _amp_state.journal.scale_set(loss_id, entry[0])
    for scaler, entry in zip(getattr(_amp_state.waiting, "scalers", ()), entries, strict=False):
        scaler.assign(*entry)


def _checked_entry(key: str, entry: Any) -> tuple[float, int]:
    remedy = "Skip amp.load_state_dict to start from a fresh scale, which settles in a few steps."
    if not isinstance(entry, Mapping) or not {"loss_scale", "unskipped"} <= entry.keys():
        raise ValueError(f"{key!r} is {entry!r}, but needs 'loss_scale' and 'unskipped'. {remedy}")
    count = entry["unskipped"]
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"'unskipped' of {key!r} is {count!r}, but must be a count. {remedy}")
    return checked_scale(f"'loss_scale' of {key!r}", entry["loss_scale"]), count
