"""The private torch names that cures need. Importing this does not import torch."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from apex_compat._legacy.hooks import Hooks

REPLICATE = "_replicate_for_data_parallel"
#: What a Function's ``save_for_backward``, ``mark_dirty`` and ``mark_non_differentiable`` set.
MARKS = ("to_save", "dirty_tensors", "non_differentiable")
OPTIMIZER_HOOK_TABLES = [
    f"_optimizer_{method}_{moment}_hooks"
    for method in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
]
#: The op that the backward pass of indexing calls.
INDEX_BACKWARD = "_index_put_impl_"

#: TorchScript's table holds only their ids, which no other object may be given later.
_builtins: list[object] = []


def stand_for(hooks: Hooks, torch: Any, wrapper: Any, original: Any) -> None:
    """Have the parts of torch that know a function by identity take the wrapper for it."""
    if inspect.isfunction(original):
        wrapper.__prepare_scriptable__ = getattr(
            original, "__prepare_scriptable__", lambda: original
        )
    if inspect.isbuiltin(original):
        # `with torch.device(...)` is handed the original, and must have that in its cached list.
        __import__("torch.utils._device")
        sys.modules["torch.utils._device"]._device_constructors()
        table = sys.modules["torch.jit._builtins"]
        if name := table._find_builtin(original):
            table._register_builtin(wrapper, name)
            _builtins.append(wrapper)
    allowed = torch.nn.parameter.UninitializedTensorMixin._allowed_methods
    if original in allowed:
        hooks.insert(allowed, 0, wrapper)


def replica_weights(replica: Any, *args: Any) -> Iterator[tuple[str, Any]]:
    """Takes the arguments of ``named_parameters``."""
    return replica._named_members(lambda m: vars(m).get("_former_parameters", {}).items(), *args)


def when_cuda_starts(torch: Any, action: Callable[[], None]) -> None:
    torch.cuda._lazy_call(action)


def before_device_kernel(torch: Any, library: Any, name: str, adapt: Callable[..., Any]) -> None:
    """Have ``adapt`` change an op's arguments, or return None, just before its kernel is chosen."""
    op, key = getattr(torch.ops.aten, name), torch._C.DispatchKey.BackendSelect
    op = op.Tensor if name == "index" else op.default

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if (adapted := adapt(*args)) is not None:
            return op(*adapted, **kwargs)
        return op.redispatch(keyset.remove(key), *args, **kwargs)  # your op, unchanged

    library.impl(op, kernel, "BackendSelect", with_keyset=True)
