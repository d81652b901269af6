"""The models that ``initialize`` is given: checking them, and preparing them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from apex_compat._forward import models as forward
from apex_compat._forward.casts import casts_of, initialized
from apex_compat._forward.weights import own_tensors
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._update import masters, replicas


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def checked(models: Any) -> list[nn.Module]:
    model_list = as_list(models)
    for model in model_list:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"models must be a module or a list of modules, but got {type(model).__name__}."
            )
    return model_list


def check_order(models: list[nn.Module], policy: Policy) -> None:
    """Raise if a parallel wrapper depends on weights that the policy would replace."""
    params = [param for model in models for param in model.parameters()]
    if policy.master_weights:
        replicas.refuse_sharding(params)
    if policy.model_dtype not in HALF_DTYPES:
        return
    given = [module for model in models for module in model.modules()]
    to_cast = [p for m in given if not _is_cast_for(m, policy) for p in m.parameters(recurse=False)]
    around: list[nn.Module] = given + replicas.wrappers_around(to_cast)
    if (wrapper := next(filter(replicas.is_reducing_wrapper, around), None)) is not None:
        raise RuntimeError(
            f"A {type(wrapper).__name__} has set up its gradient reduction for this model's fp32 "
            f"weights, which would now become {policy.model_dtype}. Parallel wrappers must come "
            "second: call amp.initialize on the bare model, then wrap it."
        )


def any_wants_a_master(params: list[torch.Tensor]) -> bool:
    """Whether any of these is a half weight of a model whose policy has master weights.

    That model may be a copy or unpickled, and so never have been passed to ``initialize``.
    """
    ids = {id(param) for param in params if param.dtype in HALF_DTYPES}
    modules = (module for module, casts in initialized() if ids and casts.policy.master_weights)
    return any(id(param) in ids for module in modules for param in module.parameters(recurse=False))


def already_half(models: list[nn.Module]) -> list[str]:
    """A message for the first half parameter or buffer that amp did not cast, if there is one."""
    for model in models:
        for prefix, module in model.named_modules():
            for name, tensor in () if forward.was_cast(module) else own_tensors(module):
                if tensor.dtype in HALF_DTYPES:
                    path = f"{prefix}.{name}".lstrip(".")
                    return [
                        f"{path} is already {tensor.dtype}. amp casts the model itself, so drop "
                        "the .half() or .bfloat16() call before amp.initialize."
                    ]
    return []


def device_of(models: list[nn.Module]) -> torch.device:
    devices = (param.device for model in models for param in model.parameters())
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def current_device_type() -> str:
    """The type of the device that the initialized models are on now."""
    return device_of([module for module, casts in initialized() if casts.root]).type


def bare(model: nn.Module) -> nn.Module:
    """The model inside any data-parallel or compiling wrappers."""
    while True:
        if isinstance(model, nn.DataParallel) or replicas.is_reducing_wrapper(model):
            inner = model.get_submodule("module")
        elif type(model).__name__ == "OptimizedModule":  # what torch.compile returns
            inner = next(model.children())
        else:
            return model
        model = inner


def prepare(models: list[nn.Module], policy: Policy) -> None:
    roots = [bare(model) for model in models]
    for root in roots:
        if not _is_cast_for(root, policy):
            uncast(root.modules())
    for root in roots:
        forward.prepare(root, policy, roots)
        for param in root.parameters():
            masters.release(param)


def uncast(modules: Iterable[nn.Module]) -> None:
    """Cast these modules back to fp32, and give their weights the masters' unrounded values."""
    modules = list(modules)
    params = [param for module in modules for param in module.parameters(recurse=False)]
    masters.show_master_edits(map(id, params), look_anyway=True)
    forward.cast_back(modules)
    for param in params:
        masters.give_back_precision(param)


def uncast_and_drop_masters(modules: Iterable[nn.Module]) -> None:
    """Like `uncast`, and also discard the masters."""
    uncast(modules := list(modules))
    for module in modules:
        for param in module.parameters(recurse=False):
            masters.release(param)


def _is_cast_for(module: nn.Module, policy: Policy) -> bool:
    """Whether an earlier ``initialize`` has cast the module's weights as this policy would."""
    earlier = casts_of(module)
    return earlier is not None and _weight_rules(earlier.policy) == _weight_rules(policy)


def _weight_rules(policy: Policy) -> tuple[object, ...]:
    return policy.model_dtype, policy.keep_batchnorm_fp32
