"""Whether this release of torch has the private names that each feature relies on.

Each feature is probed once on a tiny input, and the version number plays no part. So on a newer
torch than we have tested, a feature works, turns off with a warning, or raises before it has
changed anything.

No probe draws a random number or runs a backward pass, after which a process could not fork.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from apex_compat import _torch_private as private
from apex_compat._threads import isolated

#: The oldest and the newest release that the tests run on.
OLDEST, NEWEST = (2, 4), (2, 16)
TESTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

FEATURES: list["Feature"] = []


class Feature:
    """A feature of this package, and a probe that returns True if this torch supports it."""

    def __init__(self, name: str, probe: Callable[[], object]) -> None:
        self.name, self._probe = name, probe
        self._works: bool | None = None
        self._warned = False
        FEATURES.append(self)

    @property
    def works(self) -> bool:
        if self._works is None:
            try:
                self._works = bool(isolated(self._probe))
            except Exception:  # whatever a changed name raises
                self._works = False
        return self._works

    def available(self) -> bool:
        """Whether it works. If it does not, the first call warns."""
        if not (self.works or self._warned):
            self._warned = True
            warnings.warn(f"apex_compat: {self.name} is off, because {_cause()}", stacklevel=2)
        return self.works

    def require(self) -> None:
        """Raise unless it works. For a feature without which results would be wrong."""
        if not self.works:
            raise RuntimeError(f"apex_compat cannot offer {self.name}, because {_cause()}")


def require_amp() -> None:
    """Call before amp changes anything."""
    updates.require()
    wrappers.require()
    quick_autocast.available()
    raw_streams.available()


def _cause() -> str:
    return (
        f"torch {torch.__version__} has changed an internal name that it needs. Upgrade "
        f"apex_compat, or install a torch from {TESTED}."
    )


def _feature(name: str) -> Callable[[Callable[[], object]], Feature]:
    return functools.partial(Feature, name)


def _ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


# Required features: a failed probe raises


@_feature("updates of weights and gradients")
def updates() -> object:
    source, target = _ones(2), _ones(2)
    before = private.version(source)
    private.foreach_zero([source])
    private.foreach_copy([target], [source])
    copied = private.version(source) > before and not target.any()
    return copied and private.stored_values(_ones(2).to_sparse()).all()


@_feature("amp's module wrappers")
def wrappers() -> object:
    def hook(_: Any, entries: dict[str, Any], *rest: Any) -> None:
        entries["seen"] = True

    child, module = nn.Module(), nn.Module()
    module.weight, module.child = nn.Parameter(_ones(1)), child
    private.set_state_dict_hook(module, hook, True)
    shallow = copy.copy(module)
    private.unshare_children(shallow)
    del shallow.child
    return (
        list(private.own_parameters(module)) == ["weight"]
        and list(private.own_children(module).values()) == [child]
        and private.has_state_dict_hook(module, hook)
        and "seen" in module.state_dict()
        and callable(getattr(module, private.REPLICATE))
        and private.own_buffers(module) == {}
        and not private.in_backward()
    )


@_feature("optimizers under amp")
def optimizers() -> object:
    optimizer = torch.optim.SGD([_ones(1)], lr=1.0)
    unhooked = private.has_step_hooks(optimizer) in (False, True)
    private.run_first(optimizer.register_step_post_hook(print))
    return unhooked and private.has_step_hooks(optimizer)


@_feature("its DistributedDataParallel (torch's own will do)")
def backward_callbacks() -> object:
    return callable(private.queue_callback) and private.current_node() is None and wrappers.works


@_feature("fused optimizers under a GradScaler")
def grad_scaler() -> object:
    param = _ones(1)
    param.grad = param * torch.inf
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(param)
    optimizer = torch.optim.SGD([param], lr=1.0)
    scale, counts = private.ask_grad_scaler(scaler, optimizer)
    scaler.unscale_(optimizer)
    return scale == 4 and counts[0] and private.ask_grad_scaler(scaler, optimizer)[0] is None


@_feature("LARC")
def list_norms() -> object:
    (norm,) = private.foreach_norm([_ones(4).half()], 2, dtype=torch.float32)
    return norm.dtype is torch.float32 and norm == 2


@_feature("reparameterizations")
def listed_hooks() -> object:
    module = nn.Module()
    return {module.register_forward_pre_hook(print).id: print} == private.forward_pre_hooks(module)


# Optional features: a failed probe turns the feature off, with a warning


@_feature("replay and repair in backward")
def replay() -> object:
    seen = []

    class Doubles(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(x)
            ctx.mark_dirty(x)
            seen.extend([ctx, *getattr(ctx, private.TO_SAVE), *getattr(ctx, private.DIRTY)])
            return x

    with torch.autocast("cpu", torch.bfloat16):
        Doubles.apply(_ones(1))
    ctx, saved, dirty = seen
    hooks = torch.autograd.graph.saved_tensors_hooks(abs, repr)  # type: ignore[arg-type]
    return (
        isinstance(ctx, private.FunctionContext)
        and private.function_of(ctx) is Doubles
        and private.opted_out_of_autocast(ctx)
        and saved is dirty
        and private.backward_entries(type(ctx))
        and getattr(hooks, private.UNPACK_HOOK) is repr
        and callable(private.run_backward)
    )


@_feature("the repair of ops")
def watching() -> object:
    mode = torch.overrides.TorchFunctionMode()
    private.set_function_mode(mode, True)
    found = private.function_modes()
    private.set_function_mode(mode, False)
    return found == [mode] and not private.function_modes()


@_feature("protect()")
def protection() -> object:
    return not private.in_backward()


@_feature("the protection of single modules")
def protected_modules() -> object:
    module = nn.Identity()
    call = private.module_call(private.torchs_module_call(), {id(module): [True]}, False, None)
    if private.EVAL_FRAME in sys.modules:  # not worth importing for
        private.compile_only_callees(call)
        assert private.as_compiled(call) is private.torchs_module_call()
    return call(module, True) and listed_hooks.works


@_feature("the op table")
def op_table() -> object:
    aten, ones = torch.ops.aten, _ones(1)
    autocast, cpu = private.dispatch_key("AutocastCPU"), private.key_set("CPU")
    tracing = private.key_set("PythonTLSSnapshot")
    calls = [(aten.neg.default, cpu), (aten.neg.default, tracing), (aten.negative.default, tracing)]
    overloads = (aten.exp.default, aten.exp.out, aten.exp.int)
    return (
        all(private.fall_through(op, autocast, keys, [ones], {}) == -1 for op, keys in calls)
        and list(map(private.is_dispatched, overloads)) == [True, True, False]
        and private.is_mutating(aten.exp.out)
        and private.has_kernel(aten.mm.default, "AutocastCPU")
        and hasattr(aten, private.CUDNN_RNN)
        and callable(private.flatten_rnn_weights)
        and private.is_free(private.SPARE_KEY)
        and private.include_key(private.dispatch_key(private.SPARE_KEY), False) is None
    )


@_feature("the schedulers' note of a skipped step")
def scheduler_marks() -> object:
    optimizer = torch.optim.SGD([_ones(1)], lr=1.0)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return hasattr(optimizer.step, private.STEP_IS_TRACKED) and private.notes_calls(optimizer.step)


@_feature("the refusal of masters in torch.distributed.checkpoint")
def checkpoint_helpers() -> object:
    helpers = sys.modules.get(private.CHECKPOINT_HELPERS)  # not worth importing for
    return helpers is None or hasattr(helpers, private.CHECKPOINT_ENTRY)


@_feature("the faster check of tensor layouts")
def layout_guards() -> object:
    """Our kernels' raw pointers rely on these guards, so each kind of change must trip them."""
    like = _ones(2, 2)
    others = [like.t(), like[:1], like.view(torch.int32), torch.empty_like(like, device="meta")]
    check = private.layout_guard([like])
    return check(like) and not any(map(check, others))


@_feature("the faster look at autocast")
def quick_autocast() -> object:
    with torch.autocast("cpu", torch.bfloat16):
        return private.quick_autocast()


@_feature("the faster look at CUDA's stream")
def raw_streams() -> object:
    return callable(private.current_raw_stream) or not torch.version.cuda
