"""The models that ``initialize`` is given: checking them, and preparing them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from apex_compat._forward import models as forward
from apex_compat._forward.records import process
from apex_compat._forward.weights import own_tensors
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._update import masters, replicas


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def checked(models: Any, model_dtype: torch.dtype | None = None) -> list[nn.Module]:
    model_list = as_list(models)
    for model in model_list:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"models must be a module or a list of modules, but got {type(model).__name__}."
            )
        reduced = any(replicas.is_reducing_wrapper(module) for module in model.modules())
        if reduced and model_dtype in HALF_DTYPES:
            raise RuntimeError(
                f"This {type(model).__name__} has set up its gradient reduction for fp32 weights, "
                f"which would now become {model_dtype}. Parallel wrappers must come second: "
                "call amp.initialize on the bare model, then wrap it."
            )
    return model_list


def already_half(models: list[nn.Module]) -> list[str]:
    """A message for the first half tensor that is not of our making, if there is one."""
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
    """Where the initialized models are now."""
    return device_of([wrapper.module for wrapper in process.wrappers if wrapper.root]).type


def bare(model: nn.Module) -> nn.Module:
    """The model inside any data-parallel or compiling wrappers."""
    while True:
        if isinstance(model, nn.DataParallel) or replicas.is_reducing_wrapper(model):
            replicas.note_wrapper(model)
            inner = model.get_submodule("module")
        elif type(model).__name__ == "OptimizedModule":  # what torch.compile returns
            inner = next(model.children())
        else:
            return model
        model = inner


def prepare(models: list[nn.Module], policy: Policy) -> None:
    roots = [bare(model) for model in models]
    for root in roots:
        earlier = forward.wrapper_of(root)
        if earlier is not None and _weight_rules(earlier.policy) != _weight_rules(policy):
            back_to_fp32(root.modules())
    for root in roots:
        forward.prepare(root, policy, roots)
        halves = (param for param in root.parameters() if param.dtype in HALF_DTYPES)
        masters.expect(halves, policy.master_weights)


def back_to_fp32(modules: Iterable[nn.Module]) -> None:
    """Undo our cast of these modules, with the full precision of their masters."""
    modules = list(modules)
    forward.cast_back(modules)
    for module in modules:
        for param in module.parameters(recurse=False):
            masters.release(param)


def _weight_rules(policy: Policy) -> tuple[object, ...]:
    return policy.model_dtype, policy.keep_batchnorm_fp32
