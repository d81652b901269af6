"""Putting a model under a policy, and taking it out again."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from apex_compat import _patches, _torch_private
from apex_compat._forward import layers, weights
from apex_compat._forward.discovery import Found, modules_of
from apex_compat._forward.records import process
from apex_compat._forward.wrapper import CastForward
from apex_compat._policy import HALF_DTYPES, Policy

_KEEP_FP32 = "_amp_keep_fp32"


def wrapper_of(module: nn.Module) -> CastForward | None:
    """Found through the replication method, since a library may since have wrapped ``forward``."""
    wrapper = getattr(vars(module).get(_torch_private.REPLICATE), "__self__", None)
    return wrapper if isinstance(wrapper, CastForward) else None


def was_cast(module: nn.Module) -> bool:
    return _torch_private.has_state_dict_hook(module, weights.fp32_state_dict)


def prepare(model: nn.Module, policy: Policy, roots: Sequence[nn.Module] = ()) -> None:
    """Cast the model's weights and wrap its modules, replacing any earlier wrappers.

    Args:
        roots: other models that cast at their boundary, and may be parts of this one.
    """
    found = modules_of(model)
    islands = {id(inner) for f in found if _is_marked(f.module) for inner in f.module.modules()}
    kept = {id(p) for f in found if id(f.module) in islands for p in f.module.parameters()}
    for _, module, hidden in found if policy.model_dtype is not None else ():
        tied_to_island = not kept.isdisjoint(map(id, module.parameters(recurse=False)))
        if not (hidden or tied_to_island or id(module) in islands):
            _cast(module, policy)
    records = []
    for item in found:
        wrapper = _wrap(item, policy, root=any(item.module is m for m in (model, *roots)))
        if wrapper is not None:
            if id(item.module) in islands:
                wrapper.make_island()
            records.append(wrapper.record)
    process.models.append(records)
    if not _patches.applied(_adopt_child):
        hook = nn.modules.module.register_module_module_registration_hook(_adopt_child)
        _patches.remember(_adopt_child, hook.remove)


def _adopt_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module added after ``initialize``, such as a new head, is treated as a hidden one."""
    if torch.compiler.is_dynamo_compiling() or child is None:
        return
    wrapper = wrapper_of(parent)
    if wrapper is not None and wrapper.module is parent and wrapper_of(child) is None:
        for path, module in child.named_modules(prefix=f"{wrapper.record.name}.{name}"):
            added = _wrap(Found(path, module, hidden=True), wrapper.policy, root=False)
            if added is not None and (wrapper.keep_fp32 or _is_marked(module)):
                added.make_island()


def unwrap(model: nn.Module) -> None:
    for _, module, _ in modules_of(model):
        if (wrapper := wrapper_of(module)) is not None:
            wrapper.detach()


def cast_back(modules: Iterable[nn.Module]) -> None:
    """Make fp32 again those of these modules that we cast."""
    for module in modules:
        if was_cast(module):
            weights.cast_module(module, torch.float32)
            weights.show_as_fp32(module, False)


def keep_fp32(target: nn.Module | type[nn.Module]) -> list[nn.Module]:
    """Mark an island, and return the modules in it that are wrapped or cast already."""
    if isinstance(target, type):
        process.fp32_classes.add(target)
        islands = [w.module for w in process.wrappers if isinstance(w.module, target)]
    else:
        vars(target)[_KEEP_FP32] = True
        islands = [target]
    modules = [module for island in islands for module in island.modules()]
    for module in modules:
        if (wrapper := wrapper_of(module)) is not None:
            wrapper.make_island()
    return modules


def _is_marked(module: nn.Module) -> bool:
    return _KEEP_FP32 in vars(module) or isinstance(module, tuple(process.fp32_classes))


def _cast(module: nn.Module, policy: Policy) -> None:
    if policy.keep_batchnorm_fp32 and weights.is_affine_batchnorm(module):
        return
    assert policy.model_dtype is not None
    weights.cast_module(module, policy.model_dtype)
    if policy.model_dtype in HALF_DTYPES and any(weights.own_tensors(module)):
        weights.show_as_fp32(module, True)


def _wrap(found: Found, policy: Policy, root: bool) -> CastForward | None:
    name, module, hidden = found
    earlier = wrapper_of(module)
    if earlier is not None:
        if hidden:
            return None  # it belongs to another model
        earlier.detach()
    if not root and (policy.half_dtype is None or isinstance(module, torch.jit.ScriptModule)):
        return None
    layer = layers.classify(module, hidden) if policy.half_dtype is not None else None
    wrapper = CastForward(module, policy, name, root=root, layer=layer)
    wrapper.attach()
    return wrapper
