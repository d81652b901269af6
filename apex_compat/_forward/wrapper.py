"""Wrapping one module, also when it is unpickled or replicated by DataParallel."""

import copy
import copyreg
import dataclasses
import functools
import sys
import types
import weakref
from typing import Any

import torch
from torch import nn

from apex_compat import _torch_private, _torch_support
from apex_compat._forward import calls, classes, copies, layers
from apex_compat._forward.casts import CASTS, Casts, casts_of
from apex_compat._forward.layers import Layer
from apex_compat._forward.process import process
from apex_compat._patches import MODELS
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._scope import op_table, patching, refusals
from apex_compat._scope.sites import Opener, Site
from apex_compat._scope.state import local
from apex_compat._torch_private import REPLICATE

PICKLE_VERSION = 2
_ON_THE_INSTANCE = ("forward", REPLICATE, "__prepare_scriptable__")
#: What libraries read from ``model.forward`` to learn which arguments it takes.
_INTROSPECTED = ("__name__", "__qualname__", "__doc__", "__code__", "__defaults__")


def attach(module: nn.Module, casts: Casts) -> None:
    """Store ``casts`` and wrap ``forward``. Containers and activations are not wrapped."""
    _install(casts.policy)
    vars(module)[CASTS] = casts
    casts.belong_to(module)
    if casts.policy.half_dtype is not None:
        classes.wrap_methods(type(module))
    if casts.forward or (layers.is_passive(module) and not (casts.root or casts.keep_fp32)):
        return
    # TorchScript and fx keep a module's code outside its class, or in a class that they rewrite.
    generated = isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule))
    if "forward" not in vars(module) and not generated:
        casts.forward = classes.wrap_forward(type(module))
    if casts.forward is None:
        dynamic = isinstance(module, torch.fx.GraphModule) and "forward" not in vars(module)
        CastForward(casts, module, None if dynamic else module.forward).attach()


def detach(module: nn.Module) -> None:
    casts = vars(module).pop(CASTS)
    process.modules.pop(id(module), None)
    on_instance = getattr(vars(module).get(REPLICATE), "__self__", None)
    if isinstance(on_instance, CastForward):
        on_instance.remove_from(module)
    if casts.original() is module:  # its shallow copies share the casts, and stop casting too
        casts.policy, casts.layer, casts.keep_fp32 = Policy(), None, False


def _install(policy: Policy) -> None:
    if policy.half_dtype is not None:
        patching.install()
        op_table.install(autocast=policy.autocast_dtype is not None)
        if policy.autocast_dtype is None:
            process.ruled_norms = (nn.LayerNorm, nn.GroupNorm)
        MODELS.replace(sys, "excepthook", refusals.advising)
    MODELS.replace(nn.Module, REPLICATE, _replicating)
    MODELS.wrap(nn.DataParallel, "replicate", _before_broadcast)


# DataParallel


def _before_broadcast(replicate: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Update the weights here, since DataParallel copies them before it makes any replica."""
    module = args[0] if args else kwargs["module"]
    if (casts := casts_of(module)) is not None and casts.policy.master_weights:
        calls.before_forward_pass(casts, module)
    return replicate(*args, **kwargs)


def _replicating(replicate: Any) -> Any:
    @functools.wraps(replicate)
    def replica_of(module: nn.Module) -> nn.Module:
        return _as_replica(module, replicate(module))

    return replica_of


def _as_replica(module: nn.Module, replica: nn.Module) -> Any:
    """Hand the caller's state to a replica, which will run in another thread."""
    if (casts := casts_of(module)) is not None and calls.PAUSED not in vars(replica):
        vars(replica).update({CASTS: casts, calls.PAUSED: local.state.region.paused})
        if casts.root:
            calls.before_forward_pass(casts, module)
            calls.watch_what_follows(casts)
    return replica


# A forward that is not on the class


class CastForward:
    """A wrapper in the instance's dict, for a module whose ``forward`` is no ordinary method.

    Pickles of format 1 have one for every module.

    Attributes:
        inner: the ``forward`` to run, if it is not simply the class's.
    """

    def __init__(self, casts: Casts, module: Any, inner: Any) -> None:
        self.casts, self.module, self.inner = casts, module, inner
        for name in _INTROSPECTED:
            if hasattr(forward := inner or module.__class__.forward, name):
                setattr(self, name, getattr(forward, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return calls.forward(self.casts, _run_inner, self.module, (self, *args), kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.inner or types.MethodType(self.module.__class__.forward, self.module)

    def attach(self) -> None:
        self.casts.forward = _run_inner
        methods = (self, self.replicate, self.plain_copy)
        vars(self.module).update(zip(_ON_THE_INSTANCE, methods, strict=True))

    def remove_from(self, module: nn.Module) -> None:
        """A wrapper that a library has since put around ``forward`` stays in place."""
        on_top = vars(module).get("forward", self)
        for name in _ON_THE_INSTANCE:
            vars(module).pop(name, None)
        if on_top is not self or self.inner is not None:
            vars(module)["forward"] = self.inner if on_top is self else on_top

    def replicate(self) -> nn.Module:
        replica = _as_replica(self.module, getattr(type(self.module), REPLICATE)(self.module))
        # Held weakly: a cycle would keep a copy of the model on each GPU alive.
        proxy, inner = weakref.proxy(replica), self.inner
        if getattr(inner, "__self__", None) is self.module:
            inner = types.MethodType(inner.__func__, proxy)
        elif isinstance(replica, torch.jit.ScriptModule):
            inner = lambda *args, **kwargs: proxy.__getattr__("forward")(*args, **kwargs)  # noqa: E731
        CastForward(self.casts, proxy, inner).attach()
        return replica  # type: ignore[no-any-return]

    def plain_copy(self) -> nn.Module:
        """For TorchScript: the module without its wrapper, on the same weights."""
        plain = copy.copy(self.module)
        self.remove_from(plain)
        _torch_private.unshare_children(plain)
        own = getattr(plain, "__prepare_scriptable__", None)
        return plain if own is None else own()  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        held = {"casts": self.casts, "module": self.module, "inner": self.inner}
        return {"version": PICKLE_VERSION, **held}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        _check_version(saved)
        if saved["version"] == 1:
            self.__init__(_new_casts(saved), saved["module"], saved["inner"])  # type: ignore[misc]
            _once_loaded(self.module, self._upgrade)
        else:
            self.__init__(saved["casts"], saved["module"], saved["inner"])  # type: ignore[misc]

    def _upgrade(self) -> None:
        if vars(self.module).get("forward", self) is self:
            self.remove_from(self.module)
        else:  # a library's wrapper calls this one
            self.casts.forward = _run_inner
        _adopt(self.module, self.casts)


def _run_inner(module: nn.Module, wrapper: CastForward, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.__wrapped__(*args, **kwargs)


# Pickles


def _reduce(casts: Casts) -> Any:
    saved = {
        "version": PICKLE_VERSION,
        "module": casts.original(),
        "policy": dataclasses.asdict(casts.policy),
        "name": casts.site.name,
        "kind": casts.site.label,
        "root": casts.root,
        "layer": casts.layer and casts.layer.name,
        "keep_fp32": casts.keep_fp32,
        "on_instance": casts.forward is _run_inner,
    }
    return load_casts, (saved,)


copyreg.pickle(Casts, _reduce)


def load_casts(saved: dict[str, Any]) -> Casts:
    """Pickles of format 2 name this function."""
    _check_version(saved)
    casts = _new_casts(saved)
    casts.forward = _run_inner if saved["on_instance"] else None
    if (module := saved["module"]) is not None:
        _once_loaded(module, lambda: _adopt(module, casts))
    return casts


def _check_version(saved: dict[str, Any]) -> None:
    if saved["version"] > PICKLE_VERSION:
        raise RuntimeError(
            f"This model was pickled in format {saved['version']} by a newer apex_compat. "
            "Upgrade apex_compat to load it."
        )
    _torch_support.require_amp()


def _new_casts(saved: dict[str, Any]) -> Casts:
    site = Site(saved["name"], saved["kind"], Opener.WRAPPER)
    layer = Layer[saved["layer"]] if saved["layer"] else None
    casts = Casts(Policy(**saved["policy"]), site, saved["root"], layer)
    casts.keep_fp32 = saved["keep_fp32"]
    return casts


def _adopt(module: nn.Module, casts: Casts) -> None:
    attach(module, casts)
    if casts.root and casts.policy.model_dtype in HALF_DTYPES:
        copies.watch(module)


def _once_loaded(module: nn.Module, action: Any) -> None:
    """Call ``action`` once pickle has given the module its attributes, which it does last."""

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        action()

    if vars(module):
        action()
    else:
        vars(module)["__setstate__"] = set_state
