"""Applying and removing reparameterizations throughout a model."""

from torch import nn

from apex_compat import _torch_support
from apex_compat._torch_private import forward_pre_hooks
from apex_compat.reparameterization.reparameterization import Reparameterization, eligible_weight
from apex_compat.reparameterization.weight_norm import WeightNorm

__all__ = [
    "apply_reparameterization",
    "apply_weight_norm",
    "remove_reparameterization",
    "remove_weight_norm",
]


def apply_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] | None = None,
    name: str = "",
    dim: int | None = 0,
    hook_child: bool = True,
) -> nn.Module:
    """Reparameterize the parameter ``name``, or every parameter if it is "", and return ``module``.

    The weight is computed before each call of the child that owns it. Pass ``hook_child=False``
    to compute it before each call of ``module``, for a weight that is used outside its owner.
    """
    if reparameterization is None:
        raise AssertionError("Pass a subclass of Reparameterization, such as WeightNorm.")
    names = [name] if name else _parameter_names(module)
    for each in names:  # All are checked first, so that a bad argument changes nothing.
        eligible_weight(module, each, dim)
    for each in names:
        reparameterization.apply(module, each, dim, reparameterization, hook_child)
    return module


def _parameter_names(module: nn.Module) -> list[str]:
    """A name for each place that holds a parameter, so that a tied one is listed for each owner."""
    return [
        name
        for path, owner in module.named_modules()
        for name, _ in owner.named_parameters(path, recurse=False)
    ]


def remove_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] = Reparameterization,
    name: str = "",
    remove_all: bool = False,
) -> nn.Module:
    """Fold the weight ``name`` back into a plain parameter, and return ``module``.

    An empty name means every weight, and ``remove_all`` every weight hooked on ``module`` itself.
    """
    _torch_support.listed_hooks.require()
    hooks = [
        (host, hook)
        for host in ([module] if remove_all else module.modules())
        for hook in forward_pre_hooks(host).values()
        if isinstance(hook, reparameterization)
    ]
    if name and not remove_all:
        locate = Reparameterization.get_module_and_name
        target = locate(module, name)
        hooks = [(host, hook) for host, hook in hooks if locate(host, hook.name) == target]
        if not hooks:
            raise ValueError(
                f"{type(module).__name__} has no {reparameterization.__name__} of {name!r}. "
                "Pass the name that it was applied with."
            )
    for host, hook in hooks:
        hook.remove(host)
    return module


def apply_weight_norm(
    module: nn.Module, name: str = "", dim: int | None = 0, hook_child: bool = True
) -> nn.Module:
    """`apply_reparameterization` with `WeightNorm`."""
    return apply_reparameterization(module, WeightNorm, name, dim, hook_child)


def remove_weight_norm(module: nn.Module, name: str = "", remove_all: bool = False) -> nn.Module:
    """`remove_reparameterization` with `WeightNorm`."""
    return remove_reparameterization(module, WeightNorm, name, remove_all)
