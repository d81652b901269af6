"""The data that amp stores on each module of an initialized model.

The wrapper is on the module's class and receives the module as ``self``. So a shallow copy computes
with its own weights, and no reference cycle keeps a model alive.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from apex_compat._forward import copies
from apex_compat._forward.layers import Layer
from apex_compat._forward.process import process
from apex_compat._forward.statistics import StatisticsGuard
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._scope.sites import Site
from apex_compat._scope.state import Region
from apex_compat._torch_private import own_parameters

#: The module attribute that holds its `Casts`.
CASTS = "_amp_casts"


class Casts:
    """How one module runs. Its shallow copies and DataParallel's replicas share this object.

    Attributes:
        root: whether the module was handed to ``initialize``, and so casts at its boundary.
        keep_fp32: whether it is an fp32 island.
        original: the module that it was made for.
        forward: the function that is wrapped. A base class's, called by ``super()``, is not.
        methods: the sites of its other methods, by name.
        fast_region: a region in which a call from another module takes the fast path.
        mismatched: whether it is a layer that has been given another dtype than its weights'.
        called_directly: whether it has been the outermost call of a forward pass.
        called_in_island: whether a forward pass has called it with autocast turned off.
        nested_in: the scope in which other modules call it.
        last_pass, uses: the latest forward pass that called it, and how often that pass did.
        weights_version: tells whether its weights were edited between those uses.
        weight_ids, statistics: the weights and batch norms below it, from its first outermost call.
    """

    def __init__(self, policy: Policy, site: Site, root: bool, layer: Layer | None) -> None:
        self.policy, self.site, self.root, self.layer = policy, site, root, layer
        self.keep_fp32 = False
        self.original: Callable[[], nn.Module | None] = lambda: None
        self.forward: Callable[..., Any] | None = None
        self.methods: dict[str, Site] = {}
        self.fast_region: Region | None = None
        self.mismatched = self.called_directly = self.called_in_island = False
        self.nested_in: Any = None
        self.last_pass = self.uses = self.weights_version = 0
        self.weight_ids: list[int] | None = None
        self.statistics: StatisticsGuard | None = None

    def belong_to(self, module: nn.Module) -> None:
        self.original, self.weight_ids, self.statistics = weakref.ref(module), None, None
        process.modules[id(module)] = module

    def for_a_copy(self) -> "Casts":
        """The same settings, with no history and no module yet."""
        site = Site(self.site.name, self.site.label, self.site.opener)
        casts = Casts(self.policy, site, self.root, self.layer)
        casts.keep_fp32, casts.forward = self.keep_fp32, self.forward
        return casts

    def __deepcopy__(self, memo: dict[int, Any]) -> "Casts":
        """If the module's copy is not in ``memo``, its first call makes it the owner."""
        casts = self.for_a_copy()
        if (original := self.original()) is not None and id(original) in memo:
            casts.belong_to(memo[id(original)])
            if self.root and self.policy.model_dtype in HALF_DTYPES:
                copies.watch(memo[id(original)])
        return casts

    def holder_of_weights(self, module: nn.Module) -> nn.Module:
        """The module itself, or the original of a DataParallel replica, which has none."""
        original = module if own_parameters(module) else self.original()
        return module if original is None else original


class Call(NamedTuple):
    """One call of a module's ``forward``."""

    casts: Casts
    module: nn.Module
    function: Callable[..., Any]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(self.module, *args, **kwargs)


def casts_of(module: nn.Module) -> Casts | None:
    return vars(module).get(CASTS)


def initialized() -> Iterator[tuple[nn.Module, Casts]]:
    """The modules of all initialized models that are still alive."""
    for module in list(process.modules.values()):
        if (casts := casts_of(module)) is not None:
            yield module, casts
