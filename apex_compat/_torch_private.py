"""Every private torch name that this package uses.

Importing this never fails. `_torch_support` tries each name before anything relies on it.
"""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
else:
    BatchNorm = torch.nn.BatchNorm1d.__base__

__all__ = ["BatchNorm"]


def _find(path: str) -> Any:
    """``torch.path``, or None if this release lacks it."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


# Tensors

#: How often a tensor has been written in place.
version = operator.attrgetter("_version")
foreach_zero = _find("_foreach_zero_")
foreach_copy = _find("_foreach_copy_")
foreach_norm = _find("_foreach_norm")
#: The CUstream of a device index, without building a Stream object. CUDA builds only.
current_raw_stream = _find("_C._cuda_getCurrentRawStream")


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """A view of the values of a sparse tensor, even of one that is not coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast test of whether as many tensors have these devices, dtypes, shapes and strides.

    It keeps no tensor alive.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Modules

#: The method with which DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Its own parameters by name, at a tenth of the cost of ``parameters(recurse=False)``."""
    return module._parameters


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def unshare_children(shallow_copy: torch.nn.Module) -> None:
    """Let a module's shallow copy have its children replaced without touching the original."""
    shallow_copy._modules = shallow_copy._modules.copy()


#: A module's own table of hooks. torch has no public way to list them.
forward_pre_hooks = operator.attrgetter("_forward_pre_hooks")
#: Its own buffers by name. The dict stays the same when a buffer is replaced.
own_buffers = operator.attrgetter("_buffers")


def has_state_dict_hook(module: torch.nn.Module, hook: Callable[..., None]) -> bool:
    return hook in module._state_dict_hooks.values()


def set_state_dict_hook(module: torch.nn.Module, hook: Callable[..., None], present: bool) -> None:
    """Add or remove a hook without a handle, which a copied or unpickled module would lack."""
    if present:
        module._state_dict_hooks[hook.__name__] = hook  # type: ignore[index]
    else:
        module._state_dict_hooks.pop(hook.__name__, None)  # type: ignore[call-overload]


# Autograd

#: The id of the backward pass that this thread is running, or -1.
graph_task_id = _find("_C._current_graph_task_id")
#: The autograd node that this thread is evaluating, or None.
current_node = _find("_C._current_autograd_node")
#: Runs a function when the current backward pass ends.
queue_callback = _find("autograd.Variable._execution_engine.queue_callback")
#: The one function through which ``backward`` and ``grad`` enter the engine.
run_backward = _find("autograd._engine_run_backward")
#: The base class of every custom Function's ``ctx``.
FunctionContext = _find("autograd.function.BackwardCFunction")
#: The Function that a context class belongs to.
function_of = operator.attrgetter("_forward_cls")
#: Where a context keeps what ``save_for_backward`` and ``mark_dirty`` were given.
TO_SAVE, DIRTY = "to_save", "dirty_tensors"
#: Where ``saved_tensors_hooks`` keeps its second hook.
UNPACK_HOOK = "unpack_hook"


def in_backward() -> bool:
    return graph_task_id() != -1  # type: ignore[no-any-return]


def backward_entries(context_class: type) -> list[str]:
    """The methods of a context through which the engine calls ``backward``. Releases differ."""
    return [name for name in dir(context_class) if name.startswith("apply")]


def opted_out_of_autocast(ctx: Any) -> bool:
    """Whether ``custom_fwd`` turned autocast off, with no ``custom_bwd`` to do so in backward."""
    decorated = hasattr(function_of(ctx).backward, "__wrapped__")
    return getattr(ctx, "_fwd_used_autocast", True) is False and not decorated


# The dispatcher

#: Ten times as fast as asking about one device.
quick_autocast = _find("_C._is_any_autocast_enabled")
any_autocast_enabled = quick_autocast or (
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
)
#: A key above autocast's that torch reserves for a library outside it, torchdistx.
SPARE_KEY = "DeferredInit"
#: Makes all of this thread's ops visit a dispatch key, or stops that.
include_key = _find("_C._dispatch_tls_set_dispatch_key_included")
#: The op behind cuDNN's recurrent layers, and the one that lays their weights out for it.
CUDNN_RNN = "_cudnn_rnn"
flatten_rnn_weights = _find("_cudnn_rnn_flatten_weight")


def dispatch_key(name: str) -> Any:
    return torch._C._dispatch_key_parse(name)  # type: ignore[attr-defined]


def key_set(name: str) -> Any:
    return torch._C.DispatchKeySet(dispatch_key(name))


def is_free(key: str) -> bool:
    """Whether no other library has claimed this dispatch key."""
    return not torch._C._dispatch_has_backend_fallback(dispatch_key(key))  # type: ignore[attr-defined]


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)  # type: ignore[arg-type]


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable  # type: ignore[no-any-return]


def is_dispatched(op: Any) -> bool:
    """Whether an overload goes through the dispatcher, on tensors without named dimensions."""
    schema = op._schema
    try:
        torch._C._dispatch_find_schema_or_throw(schema.name, schema.overload_name)
    except RuntimeError:  # it exists in TorchScript alone
        return False
    return "Dimname" not in op.name() and "name" not in op.name()


def let_ops_pass(library: torch.library.Library, key: str) -> None:
    """Have ops with no kernel for ``key`` skip it, at no cost."""
    if hasattr(library, "fallback"):
        library.fallback(torch.library.fallthrough_kernel, key)
    else:  # torch 2.4
        library.m.fallback_fallthrough(key)  # type: ignore[union-attr]


def without_key(key: Any) -> Any:
    """A context in which ops skip a dispatch key, and which torch.compile does not record."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def fall_through(op: Any, key: Any, keyset: Any, args: Any, kwargs: Any) -> Any:
    """From an op's kernel for ``key``, do what the op does when it has no such kernel."""
    keys = torch._C.DispatchKey
    if not (keyset.has(keys.PythonDispatcher) or keyset.has(keys.PythonTLSSnapshot)):
        return op.redispatch(keyset.remove(key), *args, **kwargs)
    # While tracing, that would start over and reach the same kernel again.
    if has_kernel(op, "CompositeImplicitAutograd"):
        return op.decompose(*args, **kwargs)  # its parts must still meet the key
    with without_key(key):
        return op(*args, **kwargs)


# Modes and the compiler

EVAL_FRAME = "torch._dynamo.eval_frame"


def function_modes() -> list[Any]:
    """This thread's stack of torch function modes, from the bottom."""
    return list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def set_function_mode(mode: Any, present: bool) -> None:
    """Put a mode under the script's own, whose blocks may end while it stays, or take it out."""
    modes = function_modes()
    if (mode in modes) == present:
        return
    wanted = [other for other in modes if other is not mode]
    if present:
        # From torch 2.5 on, the mode of `set_default_device` insists on being the lowest.
        is_default_device = bool(wanted) and hasattr(wanted[0], "old_device")
        wanted.insert(is_default_device and torch.__version__ >= "2.5", mode)
    try:
        _set_function_modes(wanted)
    except BaseException:  # a KeyboardInterrupt must not cost the script its own modes
        _set_function_modes(wanted)
        raise


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def compile_only_callees(*functions: Any) -> None:
    """Have torch.compile begin at what these call, as it does for torch's own code."""
    for function in functions:
        sys.modules[EVAL_FRAME].skip_code(function.__code__)


def as_compiled(function: Any) -> Any:
    """What torch.compile would trace in the place of this function."""
    return sys.modules["torch._dynamo.utils"].unwrap_if_wrapper(function)


def torchs_module_call() -> Any:
    return torch.nn.Module._wrapped_call_impl


def module_call(call: Any, plain: Mapping[int, Any], alert: object, other: Any) -> Any:
    """A ``Module.__call__`` that returns ``other(module, args, kwargs)``, but for plain modules.

    Those have their ``training`` in ``plain[id(module)]``, while ``alert`` is false. They go on as
    ``call`` would, with no frame in between: one more would cost a small model 1% of its step.
    """
    own = call is torchs_module_call()

    @functools.wraps(call)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        modes = plain.get(id(self))
        if modes and not alert and self.training in modes and own and not self._compiled_call_impl:
            return self._call_impl(*args, **kwargs)
        return other(self, args, kwargs)

    __call__._torchdynamo_inline = call  # type: ignore[attr-defined]
    return __call__


# Optimizers

#: Set on an optimizer's ``step`` once an LR scheduler has wrapped it.
STEP_IS_TRACKED = "_wrapped_by_lr_sched"
#: Set on an optimizer by that wrapper. Without it, a scheduler warns of a skipped first step.
STEP_WAS_CALLED = "_opt_called"
#: The function that each helper of ``torch.distributed.checkpoint.state_dict`` calls first.
CHECKPOINT_HELPERS, CHECKPOINT_ENTRY = "torch.distributed.checkpoint.state_dict", "_verify_options"


def notes_calls(tracked_step: Any) -> bool:
    """Whether a scheduler's wrapper sets `STEP_WAS_CALLED`. Calling it would run step hooks."""
    return STEP_WAS_CALLED in tracked_step.__code__.co_names


def has_step_hooks(optimizer: Any) -> bool:
    """Whether any code is registered to run before or after this optimizer's ``step``."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    return any((*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks))


def run_first(hook: Any) -> None:
    """Move a hook, given by its handle, before those that were registered earlier."""
    hook.hooks_dict_ref().move_to_end(hook.id, last=False)


def ask_grad_scaler(
    scaler: Any, optimizer: torch.optim.Optimizer
) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """The scale that the gradients still carry, and each device's count of non-finite ones.

    GradScaler has no public way to tell this to an optimizer whose ``step`` takes ``grad_scaler``.
    """
    if scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED":
        return None, list(scaler._found_inf_per_device(optimizer).values())
    return scaler._get_scale_async(), list(scaler._check_inf_per_device(optimizer).values())
