"""The ``forward`` that each module of an initialized model gets.

It is a plain object in the module's ``__dict__``: hooks would miss ``model.forward(x)``, and a
closure or a proxy would break deepcopy and pickle.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import weakref
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from apex_compat import _torch_private, _torch_support
from apex_compat._forward import calls, copies, op_policy, refusals, replay, traced
from apex_compat._forward.layers import Layer, is_passive
from apex_compat._forward.records import Record, process
from apex_compat._forward.state import Region, local, paused
from apex_compat._forward.statistics import StatisticsGuard
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._torch_private import any_autocast_enabled

PICKLE_VERSION = 1
_ATTACHED = ("forward", _torch_private.REPLICATE, "__prepare_scriptable__")
#: What libraries read from ``model.forward`` to learn which arguments it takes.
_INTROSPECTED = ("__name__", "__qualname__", "__doc__", "__code__", "__defaults__")


class CastForward:
    """Runs one module's ``forward`` under a policy.

    Attributes:
        inner: the ``forward`` to run, if it is not simply the class's.
        original: the module, or for one of DataParallel's replicas the module that it copies.
        root: whether the module was handed to ``initialize``, and so casts at its boundary.
        keep_fp32: whether it is an fp32 island.
        plain_in: a region in which a call from another module needs nothing at the boundary.
        mismatched: whether it is a layer that has been given another dtype than its weights'.
        weight_ids, statistics: the weights and batch norms below it, from its first outermost call.
    """

    def __init__(
        self, module: nn.Module, policy: Policy, name: str, *, root: bool, layer: Layer | None
    ) -> None:
        plain = inspect.isfunction(inspect.getattr_static(module, "forward"))
        inner = None if plain and "forward" not in vars(module) else module.forward
        self._start(module, inner, policy, Record(name, type(module).__name__), root, layer, False)

    def _start(
        self,
        module: nn.Module,
        inner: Any,
        policy: Policy,
        record: Record,
        root: bool,
        layer: Layer | None,
        keep_fp32: bool,
    ) -> None:
        self.module, self.inner, self.policy, self.record = module, inner, policy, record
        self.root, self.layer, self.keep_fp32 = root, layer, keep_fp32
        self.original = module
        self.mismatched = False
        self.plain_in: Region | None = None
        self.weight_ids: list[int] | None = None
        self.statistics: StatisticsGuard | None = None
        for name in _INTROSPECTED:
            if hasattr(forward := inner or type(module).forward, name):
                setattr(self, name, getattr(forward, name))
        process.wrappers.add(self)
        if policy.half_dtype is not None:
            replay.install()
            op_policy.install(autocast=policy.autocast_dtype is not None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Nearly every call stays in this method, so it is written for speed. See `calls`."""
        if is_dynamo_compiling():
            return traced.call(self, args, kwargs)
        thread, record, module = local.state, self.record, self.module
        caller, thread.record = thread.record, record
        thread.effects += 1
        try:
            if caller is None or caller.is_block:
                return calls.outermost(self, thread, args, kwargs)
            region = thread.region
            if region is not self.plain_in or module.training not in record.settled:
                return calls.nested(self, thread, args, kwargs)
            if region.dtype is not None:
                if not any_autocast_enabled():
                    return calls.nested(self, thread, args, kwargs)
                if record.last_pass == thread.forward_pass:
                    return calls.layer(self, thread, args, kwargs)
                record.last_pass, record.uses = thread.forward_pass, 1
            elif self.mismatched:
                return calls.layer(self, thread, args, kwargs)
            if self.inner is not None:
                return self.inner(*args, **kwargs)
            if len(args) == 1 and not kwargs:  # the interpreter runs a plain call far faster
                return type(module).forward(module, args[0])
            return type(module).forward(module, *args, **kwargs)
        except refusals.ERRORS as error:
            if calls.first_mismatch(self, error, args):
                return calls.layer(self, thread, args, kwargs)
            calls.explain(self, error)
            raise
        finally:
            thread.record = caller

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The module's own ``forward``."""
        if self.inner is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.inner(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.inner or type(self.module).forward.__get__(self.module)

    def attach(self) -> None:
        """A passive module's calls stay direct, and so cost nothing, until it becomes an island."""
        methods = dict(zip(_ATTACHED, (self, self.replicate, self.plain_copy), strict=True))
        if is_passive(self.module) and not (self.root or self.keep_fp32):
            del methods["forward"]
        vars(self.module).update(methods)

    def detach(self) -> None:
        process.wrappers.discard(self)
        on_top = vars(self.module).get("forward", self)
        self._remove_from(self.module)
        if on_top is not self:  # someone has wrapped us, so we stay and only pass calls on
            vars(self.module)["forward"] = on_top
        self.policy, self.layer, self.keep_fp32 = Policy(), None, False

    def make_island(self) -> None:
        self.keep_fp32, self.plain_in = True, None
        vars(self.module).setdefault("forward", self)

    def _remove_from(self, module: nn.Module) -> None:
        for name in _ATTACHED:
            vars(module).pop(name, None)
        if self.inner is not None:
            vars(module)["forward"] = self.inner

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the module, with a wrapper that runs the copy."""
        replica = getattr(type(self.module), _torch_private.REPLICATE)(self.module)
        if self.root:
            calls.before_forward_pass(self)
        _ReplicaForward(self, replica).attach()
        return replica

    def plain_copy(self) -> nn.Module:
        """For TorchScript: the module without its wrapper, on the same weights."""
        plain = copy.copy(self.module)
        self._remove_from(plain)
        _torch_private.unshare_children(plain)
        own = getattr(plain, "__prepare_scriptable__", None)
        return plain if own is None else own()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": PICKLE_VERSION,
            "module": self.module,
            "inner": self.inner,
            "policy": dataclasses.asdict(self.policy),
            "name": self.record.name,
            "kind": self.record.kind,
            "root": self.root,
            "layer": self.layer and self.layer.name,
            "keep_fp32": self.keep_fp32,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved["version"] > PICKLE_VERSION:
            raise RuntimeError(
                f"This model was pickled in format {saved['version']} by a newer apex_compat. "
                "Upgrade apex_compat to load it."
            )
        _torch_support.require_amp()
        self._start(
            saved["module"],
            saved["inner"],
            Policy(**saved["policy"]),
            Record(saved["name"], saved["kind"]),
            saved["root"],
            Layer[saved["layer"]] if saved["layer"] else None,
            saved["keep_fp32"],
        )
        if self.root and self.policy.model_dtype in HALF_DTYPES:
            copies.watch(self.module)


class _ReplicaForward(CastForward):
    """It holds its replica weakly: a cycle would keep a copy of the model on each GPU alive."""

    def __init__(self, wrapper: CastForward, replica: nn.Module) -> None:
        vars(self).update(vars(wrapper))
        self._replica = weakref.ref(replica)
        self._paused = local.state.region.paused
        if getattr(wrapper.inner, "__self__", None) is wrapper.module:
            function, this = wrapper.inner.__func__, self._replica
            self.inner = lambda *args, **kwargs: function(this(), *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._paused and local.state.outside):
            return super().__call__(*args, **kwargs)
        with paused():  # the replica runs in a thread that has not seen ``disable_casts``
            return super().__call__(*args, **kwargs)

    @property
    def module(self) -> Any:  # type: ignore[override]
        return self._replica()
