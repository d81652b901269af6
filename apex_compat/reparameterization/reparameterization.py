"""Replacing a parameter by others from which it is computed."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex_compat import _torch_support
from apex_compat._torch_private import forward_pre_hooks

__all__ = ["Reparameterization", "eligible_weight"]


class Reparameterization:
    """A forward pre-hook on ``module`` that computes its weight ``name`` before every call.

    Subclasses define `reparameterize` and `compute_weight`. ``retain_forward`` tuned apex's cache
    of the weight, which could go stale. Here nothing is cached.
    """

    def __init__(
        self, name: str, dim: int | None, module: nn.Module, retain_forward: bool = True
    ) -> None:
        self.name = name
        self.dim = dim
        self.module = module
        self.retain_forward = retain_forward
        self.reparameterization_names: list[str] = []

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        """The weight ``name`` of ``module``, from the parameters that replaced it."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_weight.")

    def reparameterize(
        self, name: str, weight: Tensor, dim: int | None
    ) -> tuple[Sequence[str], Sequence[nn.Parameter]]:
        """The names and the values of the parameters that replace ``weight``."""
        raise NotImplementedError(f"{type(self).__name__} must define reparameterize.")

    @staticmethod
    def apply(
        module: nn.Module,
        name: str,
        dim: int | None,
        reparameterization: "type[Reparameterization] | None" = None,
        hook_child: bool = True,
    ) -> "Reparameterization | None":
        """Reparameterize one parameter, whose name may be dotted, and return the hook.

        As in apex, embeddings and parameters of fewer than two dimensions are left alone.
        """
        weight = eligible_weight(module, name, dim)
        if weight is None:
            return None
        owner, leaf = Reparameterization.get_module_and_name(module, name)
        host, name = (owner, leaf) if hook_child else (module, name)
        hook = (reparameterization or Reparameterization)(name, dim, host)
        names, params = hook.reparameterize(leaf, weight, dim)
        hook.reparameterization_names = list(names)
        delattr(owner, leaf)
        for new_name, param in zip(names, params, strict=True):
            owner.register_parameter(new_name, param)
        hook(host, ())
        host.register_forward_pre_hook(hook)
        return hook

    @staticmethod
    def get_module_and_name(module: nn.Module, name: str) -> tuple[nn.Module, str]:
        """The module that owns a dotted name, and the last part of the name."""
        path, _, leaf = name.rpartition(".")
        try:
            return functools.reduce(getattr, path.split("."), module) if path else module, leaf
        except AttributeError as error:
            raise ValueError(f"Cannot find the parameter {name!r}: {error}.") from None

    def get_params(self, module: nn.Module) -> list[Tensor]:
        """The parameters of ``module`` that replaced the weight."""
        return [getattr(module, name) for name in self.reparameterization_names]

    def __call__(self, module: nn.Module, inputs: object) -> None:
        owner, leaf = self.get_module_and_name(module, self.name)
        setattr(owner, leaf, self.compute_weight(owner, leaf))

    def remove(self, module: nn.Module) -> None:
        """Fold the weight back into a plain parameter, and take this hook off ``module``."""
        _torch_support.listed_hooks.require()
        owner, leaf = self.get_module_and_name(module, self.name)
        trainable = any(param.requires_grad for param in self.get_params(owner))
        with torch.no_grad():
            weight = nn.Parameter(self.compute_weight(owner, leaf), requires_grad=trainable)
        for name in (leaf, *self.reparameterization_names):
            delattr(owner, name)
        setattr(owner, leaf, weight)
        hooks = forward_pre_hooks(module)
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reparameterization":
        # deepcopy refuses a tensor that has a graph, as the computed weight does. It reaches a
        # module's hooks before its attributes and children, so a plain copy can be left for it.
        weight = getattr(*self.get_module_and_name(self.module, self.name))
        memo.setdefault(id(weight), weight.detach().clone())
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def eligible_weight(module: nn.Module, name: str, dim: int | None) -> nn.Parameter | None:
    """The parameter ``name``, or None if it is of a kind that is left alone."""
    owner, leaf = Reparameterization.get_module_and_name(module, name)
    weight = getattr(owner, leaf, None)
    if not isinstance(weight, nn.Parameter):
        raise ValueError(
            f"{type(module).__name__} has no parameter {name!r}, or it is already "
            "reparameterized. Pass a name from named_parameters()."
        )
    if weight.dim() < 2 or isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return None
    if dim is not None and not -weight.dim() <= dim < weight.dim():
        raise ValueError(f"dim={dim} is not a dimension of {name}, of shape {list(weight.shape)}.")
    return weight
