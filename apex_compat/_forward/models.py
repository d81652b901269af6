"""Putting a model under a policy, and taking it out again."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from apex_compat import _patches, _torch_private
from apex_compat._forward import layers, statistics, weights, wrapper
from apex_compat._forward.casts import Casts, casts_of, initialized
from apex_compat._forward.discovery import Found, modules_of
from apex_compat._forward.process import process
from apex_compat._patches import HANDLE, MODELS
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._scope import blocks
from apex_compat._scope.sites import Opener, Site

_KEEP_FP32 = "_amp_keep_fp32"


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
    made = [
        _wrap(
            item, policy, any(item.module is m for m in (model, *roots)), id(item.module) in islands
        )
        for item in found
    ]
    process.models.append([casts.site for casts in made if casts is not None])
    register = nn.modules.module.register_module_module_registration_hook
    MODELS.add("a hook for modules that are added later", lambda: register(_adopt_child).remove)


def _adopt_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Wrap a module that is added after ``initialize``, such as a new head. It is not cast."""
    if torch.compiler.is_dynamo_compiling() or child is None:
        return
    casts = casts_of(parent)
    if casts is not None and casts.original() is parent and casts_of(child) is None:
        for path, module in child.named_modules(prefix=f"{casts.site.name}.{name}"):
            island = casts.keep_fp32 or _is_marked(module)
            _wrap(Found(path, module, hidden=True), casts.policy, root=False, island=island)
            if statistics.has_statistics(module):
                for _, each in initialized():
                    each.statistics = None  # so that the next call finds the new batch norm


def unwrap(model: nn.Module) -> None:
    for _, module, _ in modules_of(model):
        if casts_of(module) is not None:
            wrapper.detach(module)


def undo_patches_if_unused() -> None:
    """Call after `unwrap`."""
    if not process.modules and not HANDLE:
        process.half_dtype = None
        blocks.leave_script()
        _patches.undo(MODELS)


def cast_back(modules: Iterable[nn.Module]) -> None:
    """Cast back to fp32 each of these modules that amp cast."""
    for module in modules:
        if was_cast(module):
            weights.cast_module(module, torch.float32)
            weights.show_as_fp32(module, False)


def keep_fp32(target: nn.Module | type[nn.Module]) -> list[nn.Module]:
    """Mark an island, and return the modules in it that are wrapped or cast already."""
    if isinstance(target, type):
        process.fp32_classes.add(target)
        islands = [module for module, _ in initialized() if isinstance(module, target)]
    else:
        vars(target)[_KEEP_FP32] = True
        islands = [target]
    modules = [module for island in islands for module in island.modules()]
    for module in modules:
        if (casts := casts_of(module)) is not None:
            if casts.original() is not module:  # a shallow copy, which shares its original's
                casts = casts.for_a_copy()
            casts.keep_fp32, casts.fast_region = True, None
            wrapper.attach(module, casts)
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


def _wrap(found: Found, policy: Policy, root: bool, island: bool) -> Casts | None:
    name, module, hidden = found
    if casts_of(module) is not None:
        if hidden:
            return None  # it belongs to another model
        wrapper.detach(module)
    if not root and (policy.half_dtype is None or isinstance(module, torch.jit.ScriptModule)):
        return None
    layer = layers.classify(module, hidden) if policy.half_dtype is not None else None
    casts = Casts(policy, Site(name, type(module).__name__, Opener.WRAPPER), root, layer)
    casts.keep_fp32 = island
    wrapper.attach(module, casts)
    return casts
