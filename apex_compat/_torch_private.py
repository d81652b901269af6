"""Every private torch name that this package uses.

A name that a torch release lacks is None here, and `available` then turns off the one feature
that needs it, with a warning.
"""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = [
    "REPLICATE",
    "STEP_IS_TRACKED",
    "BatchNorm",
    "DispatchKey",
    "FunctionContext",
    "any_autocast_enabled",
    "ask_grad_scaler",
    "available",
    "current_node",
    "current_raw_stream",
    "fall_through",
    "forward_pre_hooks",
    "function_of",
    "graph_task_id",
    "has_kernel",
    "has_state_dict_hook",
    "has_step_hooks",
    "in_backward",
    "is_functional_tensor_op",
    "layout_guard",
    "note_step_called",
    "opted_out_of_autocast",
    "own_children",
    "own_parameters",
    "profiling",
    "queue_callback",
    "run_backward",
    "set_state_dict_hook",
    "storage_handle",
    "storage_use_count",
    "stored_values",
    "uncompiled",
    "unshare_children",
    "version",
    "without_key",
]


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


#: The id of the backward pass that this thread is running, or -1.
graph_task_id = _find("_C._current_graph_task_id")
#: The autograd node that this thread is evaluating, or None.
current_node = _find("_C._current_autograd_node")
#: Runs a function when the current backward pass ends.
queue_callback = _find("autograd.Variable._execution_engine.queue_callback")
#: The CUstream of a device index, without building a Stream object. CUDA builds only.
current_raw_stream = _find("_C._cuda_getCurrentRawStream")
#: The one function through which ``backward`` and ``grad`` enter the engine.
run_backward = _find("autograd._engine_run_backward")
#: The base class of every custom Function's ``ctx``.
FunctionContext = _find("autograd.function.BackwardCFunction")
#: Whether an op has a kernel for a dispatch key, both given by name.
has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
DispatchKey = _find("_C.DispatchKey")
#: Ten times as fast as asking about one device. Without it, every call takes the slow way.
any_autocast_enabled = _find("_C._is_any_autocast_enabled") or (lambda: False)
#: Whether torch's profiler is recording.
profiling = _find("autograd._profiler_enabled") or (lambda: True)
#: How many tensors share a storage. Without it, memory is just not reused.
storage_use_count = _find("_C._storage_Use_Count")

#: The Function that a context class belongs to.
function_of = operator.attrgetter("_forward_cls")
#: How often a tensor has been written in place.
version = operator.attrgetter("_version")
#: The method with which DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"
#: Set on an optimizer's ``step`` once an LR scheduler has wrapped it.
STEP_IS_TRACKED = "_wrapped_by_lr_sched"


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Its own parameters by name, at a tenth of the cost of ``parameters(recurse=False)``."""
    return module._parameters


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """The module's own table of hooks. torch has no public way to list them."""
    return module._forward_pre_hooks


def storage_handle(tensor: torch.Tensor) -> int:
    """What `storage_use_count` takes. It is valid for as long as the tensor keeps its storage."""
    return tensor.untyped_storage()._cdata


def in_backward() -> bool:
    return graph_task_id is not None and graph_task_id() != -1


def opted_out_of_autocast(ctx: Any) -> bool:
    """Whether ``custom_fwd`` turned autocast off, with no ``custom_bwd`` to do so in backward."""
    decorated = hasattr(ctx._forward_cls.backward, "__wrapped__")
    return getattr(ctx, "_fwd_used_autocast", True) is False and not decorated


def is_functional_tensor_op(op: Any) -> bool:
    """Whether an overload goes through the dispatcher and writes to none of its arguments."""
    schema = op._schema
    try:
        torch._C._dispatch_find_schema_or_throw(schema.name, schema.overload_name)
    except RuntimeError:  # it exists in TorchScript alone
        return False
    return not schema.is_mutable and "Dimname" not in op.name() and "name" not in op.name()


def without_key(key: Any) -> Any:
    """A context in which ops skip a dispatch key, and which torch.compile does not record."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def fall_through(op: Any, key: Any, keyset: Any, args: Any, kwargs: Any) -> Any:
    """From an op's kernel for ``key``, do what the op does when it has no such kernel."""
    if not (keyset.has(DispatchKey.PythonDispatcher) or keyset.has(DispatchKey.PythonTLSSnapshot)):
        return op.redispatch(keyset.remove(key), *args, **kwargs)
    # While tracing, that would start over and reach the same kernel again.
    if has_kernel(op.name(), "CompositeImplicitAutograd"):
        return op.decompose(*args, **kwargs)  # its parts must still meet the key
    with without_key(key):
        return op(*args, **kwargs)


def has_state_dict_hook(module: torch.nn.Module, hook: Callable[..., None]) -> bool:
    return hook in module._state_dict_hooks.values()


def set_state_dict_hook(module: torch.nn.Module, hook: Callable[..., None], present: bool) -> None:
    """Add or remove a hook without a handle, which a copied or unpickled module would lack."""
    if present:
        module._state_dict_hooks[hook.__name__] = hook  # type: ignore[index]
    else:
        module._state_dict_hooks.pop(hook.__name__, None)  # type: ignore[call-overload]


def unshare_children(shallow_copy: torch.nn.Module) -> None:
    """Let a module's shallow copy have its children replaced without touching the original."""
    shallow_copy._modules = shallow_copy._modules.copy()


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside what ``torch.compile`` returned, or the module itself."""
    return getattr(module, "_orig_mod", module)


def has_step_hooks(optimizer: Any) -> bool:
    """Whether any code is registered to run before or after this optimizer's ``step``."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
    )


def note_step_called(optimizer: Any) -> None:
    """Tell LR schedulers that ``step`` was called, so that a skipped one draws no warning."""
    optimizer._opt_called = True


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """A fast test of whether as many tensors have these devices, dtypes, shapes and strides.

    It keeps no tensor alive. None if this torch has no such thing, which costs only time.
    """
    return _new_guard(tensors) if _guards_work() else None


def _new_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _guards_work() -> bool:
    """Memory safety rests on this private class, so it has to show that it sees each change."""
    like = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    others = [like.t(), like[:1], like.view(torch.int32), torch.empty_like(like, device="meta")]
    try:
        check = _new_guard([like])
        return check(like) and not any(map(check, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """A view of the values of a sparse tensor, even of one that is not coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def ask_grad_scaler(
    scaler: Any, optimizer: torch.optim.Optimizer
) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """The scale that the gradients still carry, and each device's count of non-finite ones.

    GradScaler has no public way to tell this to an optimizer whose ``step`` takes ``grad_scaler``.
    """
    if scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED":
        return None, list(scaler._found_inf_per_device(optimizer).values())
    return scaler._get_scale_async(), list(scaler._check_inf_per_device(optimizer).values())


def available(feature: str, *needed: object) -> bool:
    """Whether torch has all that ``feature`` needs. Warns once if it does not."""
    if all(name is not None for name in needed):
        return True
    _warn_missing(feature)
    return False


@functools.cache
def _warn_missing(feature: str) -> None:
    warnings.warn(
        f"apex_compat: {feature} is off, because torch {torch.__version__} lacks an internal name "
        "that it needs. Upgrade apex_compat, or use a torch release that it supports.",
        stacklevel=3,
    )
