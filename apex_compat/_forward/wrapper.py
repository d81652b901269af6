"""The ``forward`` that each module of an initialized model gets.

It is a plain object in the module's ``__dict__``: hooks would miss ``model.forward(x)``, and a
closure or a proxy would break deepcopy and pickle.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from apex_compat import _torch_private
from apex_compat._forward import layers, nested, op_policy, refusals, repair, replay, state
from apex_compat._forward.layers import Layer
from apex_compat._forward.records import Record, process
from apex_compat._forward.statistics import StatisticsGuard
from apex_compat._policy import Policy

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

PICKLE_VERSION = 1
_MAX_KINDS_OF_CALL = 16
#: What libraries read from ``model.forward`` to learn which arguments it takes.
_INTROSPECTED = frozenset(
    {"__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__"}
)
_forward_passes = itertools.count(1)


class CastForward:
    """Runs one module's ``forward`` under a policy.

    Attributes:
        inner: the ``forward`` to run, if it is not simply the class's.
        root: whether the module was handed to ``initialize``, and so casts at its boundary.
        keep_fp32: whether it is an fp32 island.
    """

    def __init__(
        self, module: nn.Module, policy: Policy, name: str, *, root: bool, layer: Layer | None
    ) -> None:
        plain = inspect.isfunction(inspect.getattr_static(module, "forward"))
        self.inner = None if plain and "forward" not in vars(module) else module.forward
        self.module = module
        self.policy = policy
        self.record = Record(name, type(module).__name__)
        self.root = root
        self.layer = layer
        self.keep_fp32 = False
        self._start()

    def _start(self) -> None:
        self._statistics: StatisticsGuard | None = None
        process.wrappers.add(self)
        if self.policy.half_dtype is not None:
            replay.install()
            op_policy.install()

    def attach(self) -> None:
        vars(self.module).update(
            {
                "forward": self,
                _torch_private.REPLICATE: self.replicate,
                "__prepare_scriptable__": self.plain_copy,
            }
        )

    def detach(self) -> None:
        process.wrappers.discard(self)
        on_top = vars(self.module).get("forward", self)
        self._remove_from(self.module)
        if on_top is not self:  # someone has wrapped us, so we stay and only pass calls on
            vars(self.module)["forward"] = on_top
        self.policy, self.layer, self.keep_fp32 = Policy(), None, False

    def _remove_from(self, module: nn.Module) -> None:
        for name in ("forward", _torch_private.REPLICATE, "__prepare_scriptable__"):
            vars(module).pop(name, None)
        if self.inner is not None:
            vars(module)["forward"] = self.inner

    # Calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._compiled(args, kwargs)
        thread = state.local.state
        caller, thread.record = thread.record, self.record
        thread.effects += 1
        try:
            if caller is None:
                return self._outermost(thread, args, kwargs)
            region = thread.region
            self.record.nested_in = (region, torch.is_autocast_enabled(region.device_type))
            if self.root or self.keep_fp32 or self._lacks_autocast(region):
                return self._at_boundary(thread, self.module.training, args, kwargs)
            return self._run(thread, self.module.training, args, kwargs)
        except refusals.ERRORS as error:
            self._explain(error, thread)
            raise
        finally:
            thread.record = caller

    def _outermost(self, thread: state.ThreadState, args: Args, kwargs: Kwargs) -> Any:
        record, training = self.record, self.module.training
        thread.forward_pass = next(_forward_passes)
        if not _torch_private.in_backward():
            record.called_directly = True
            self._before_forward_pass()
        elif record.nested_in is not None and not record.called_directly:
            # Recomputed from somewhere that replay does not see, such as a tensor hook.
            region, enabled = record.nested_in
            cast = state.CastState.current(region.device_type).with_autocast(enabled)
            autocast = cast.autocast._replace(
                dtype=region.dtype or cast.autocast.dtype, cached=False
            )
            with state.entered(state.CastState(record, region._replace(watched=False), autocast)):
                return self._at_boundary(thread, training, args, kwargs)
        # Other arguments, such as labels, may well take another branch.
        kind = (
            (training, len(args), *kwargs) if len(record.settled) < _MAX_KINDS_OF_CALL else training
        )
        with state.entered(state.on_device(self._device_type(args, kwargs))):
            return self._at_boundary(thread, kind, args, kwargs)

    def _before_forward_pass(self) -> None:
        if (
            self.policy.half_dtype is None
            or torch.compiler.is_compiling()
            or torch.jit.is_tracing()
        ):
            return
        if process.before_call is not None:
            process.before_call()
        if self._statistics is None:
            self._statistics = StatisticsGuard(self.module)
        self._statistics.before_call()

    def _at_boundary(
        self, thread: state.ThreadState, kind: Hashable, args: Args, kwargs: Kwargs
    ) -> Any:
        """Cast on the way in and out, as far as this module's role asks for it."""
        inputs = self._input_cast()
        if inputs is not None:
            args, kwargs = inputs((args, kwargs))
        opens_region = self._lacks_autocast(thread.region) and not self.keep_fp32
        if self.keep_fp32:
            with state.entered(state.paused().with_autocast(False)):
                result = self._run(thread, kind, args, kwargs)
        elif opens_region and self.policy.autocast_dtype is not None:
            with state.entered(
                state.casting(thread.region.device_type, self.policy.autocast_dtype)
            ):
                result = self._run(thread, kind, args, kwargs)
        else:
            result = self._run(thread, kind, args, kwargs)
        if inputs is not None:
            inputs.write_back()
        return self._cast_output(result, opens_region)

    def _run(self, thread: state.ThreadState, kind: Hashable, args: Args, kwargs: Kwargs) -> Any:
        record = self.record
        if kind in record.settled or self.policy.half_dtype is None:
            return self._call_layer(thread, args, kwargs)
        with repair.watching():
            result = self._call_layer(thread, args, kwargs)
        if not record.output_dtypes or not record.needs_watch:
            floats = (t for t in nested.tensors_in(result) if t.is_floating_point())
            record.output_dtypes.update(t.dtype for t in floats)
        if not (record.needs_watch or torch.jit.is_tracing() or refusals.repair_mode() == "always"):
            record.settled.add(kind)
        return result

    def _call_layer(self, thread: state.ThreadState, args: Args, kwargs: Kwargs) -> Any:
        if self.layer is None:
            return self._forward(*args, **kwargs)
        region, record = thread.region, self.record
        if self.layer is Layer.RECURRENT:
            args, kwargs = layers.recurrent_arguments(self.module, region.device_type, args, kwargs)
        if region.dtype is not None:
            record.uses = record.uses + 1 if record.last_pass == thread.forward_pass else 1
            record.last_pass = thread.forward_pass
            if record.uses >= layers.SHARE_FROM_USE:
                return layers.call_under_autocast(self._forward, args, kwargs)
        elif self.layer is Layer.PLAIN and (half := self.policy.half_dtype) is not None:
            return layers.call_with_weights(self.module, half, self._forward, args, kwargs)
        return self._forward(*args, **kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.inner(*args, **kwargs)

    def _lacks_autocast(self, region: state.Region) -> bool:
        return region.dtype is None and not region.paused and self.policy.autocast_dtype is not None

    def _input_cast(self) -> nested.Mapper | None:
        if self.keep_fp32:
            return nested.Mapper(nested.widen)
        if self.root and self.policy.model_dtype is not None:
            return nested.floats_to(self.policy.model_dtype)
        return None

    def _cast_output(self, result: Any, opened_region: bool) -> Any:
        if self.root and self.policy.output_dtype is not None:
            return nested.floats_to(self.policy.output_dtype)(result)
        return nested.Mapper(nested.widen)(result) if opened_region else result

    def _device_type(self, args: Args, kwargs: Kwargs) -> str:
        """An accelerator's if the weights or the inputs are on one."""
        first = itertools.islice(self.module.parameters(), 1)
        given = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
        for tensor in itertools.chain(first, given):
            if tensor.device.type not in ("cpu", "meta"):
                return tensor.device.type
        return "cpu"

    def _explain(self, error: Exception, thread: state.ThreadState) -> None:
        if self.policy.half_dtype is None or not refusals.is_refusal(error):
            return
        if refusals.repair_mode() == "off":
            reason = "APEX_COMPAT_REPAIR=0 has turned repair off."
        elif thread.region.watched or not self.record.settled:
            reason = "It could not be run again in fp32."
        else:
            reason = (
                "Only a module's first calls are watched for that, and they did not reach this "
                "op. APEX_COMPAT_REPAIR=always watches them all."
            )
            self.record.watch_from_now_on()
        refusals.explain(error, self.record, reason)

    def _compiled(self, args: Args, kwargs: Kwargs) -> Any:
        """The same casts, in a form that torch.compile can trace. Nothing is watched here."""
        thread = state.local.state
        outer, half = thread.region, self.policy.half_dtype
        inputs = self._input_cast()
        if inputs is not None:
            args, kwargs = inputs((args, kwargs))
        opens_region = self._lacks_autocast(outer) and not self.keep_fp32
        device_type = self._device_type(args, kwargs)
        if opens_region or self.keep_fp32:
            enabled = not self.keep_fp32
            if enabled:
                thread.region = state.Region(device_type, half)
            elif outer.dtype is None:
                thread.region = state.Region(device_type, None, True)
            try:
                with torch.autocast(device_type, half, enabled, cache_enabled=False):
                    result = self._compiled_layer(device_type, args, kwargs)
            finally:
                if enabled or outer.dtype is None:
                    thread.region = outer
        else:
            result = self._compiled_layer(device_type, args, kwargs)
        return self._cast_output(result, opens_region)

    def _compiled_layer(self, device_type: str, args: Args, kwargs: Kwargs) -> Any:
        if self.layer is Layer.RECURRENT:
            args, kwargs = layers.recurrent_arguments(self.module, device_type, args, kwargs)
        elif self.layer is Layer.PLAIN and not torch.is_autocast_enabled(device_type):
            args = layers.matched_operands(self.module, args)
        return self._forward(*args, **kwargs)

    # Copies

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the module, with a wrapper that runs the copy."""
        replica = getattr(type(self.module), _torch_private.REPLICATE)(self.module)
        twin = object.__new__(CastForward)
        vars(twin).update(vars(self), module=replica, _statistics=None)
        if getattr(self.inner, "__self__", None) is self.module:
            twin.inner = self.inner.__func__.__get__(replica)  # type: ignore[union-attr]
        twin.attach()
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
        self.module, self.inner = saved["module"], saved["inner"]
        self.policy = Policy(**saved["policy"])
        self.record = Record(saved["name"], saved["kind"])
        self.root, self.keep_fp32 = saved["root"], saved["keep_fp32"]
        self.layer = Layer[saved["layer"]] if saved["layer"] else None
        self._start()

    # Introspection

    @property
    def __wrapped__(self) -> Any:
        return self.inner or type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in _INTROSPECTED:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)
