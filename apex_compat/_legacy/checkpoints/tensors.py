"""Builders for torch's values. Each view is checked against its storage before torch makes it."""

import functools
import math
from typing import Any

import torch

from apex_compat._legacy import _torch_private
from apex_compat._legacy.checkpoints.objects import Allowed, Objects, Unfinished, require
from apex_compat._legacy.checkpoints.refusals import Damaged, TooCostly

__all__ = ["lookup", "view"]

_MOST_DIMENSIONS = 64
#: torch stores these two several elements to a byte.
_PACKED = {torch.quint4x2: 2, torch.quint2x4: 4}
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, *_PACKED}


def lookup(name: str) -> Allowed | None:
    return _table().get(name)


@functools.cache
def _table() -> dict[str, Allowed]:
    known = _torch_private.weights_only_globals()
    table = {name: Allowed(value) for name, value in known.items() if name.startswith("torch.")}
    for name, build in _BUILDERS.items():
        if name in known:
            table[name] = Allowed(known[name], functools.partial(build, known[name]))
    return table | {
        "torch.Tensor": Allowed(torch.Tensor, _begin_variable),
        "torch.autograd.variable.Variable": Allowed(torch.autograd.Variable, _begin_variable),
        "torch.nn.parameter.Parameter": Allowed(torch.nn.Parameter, _begin_parameter),
    }


def view(storage: Any, offset: Any, size: Any, stride: Any) -> torch.Tensor:
    require(type(storage) is torch.TypedStorage)
    memory, dtype = _torch_private.untyped(storage), storage.dtype
    _check_view(storage, dtype, offset, size, stride)
    return torch.empty(0, dtype=dtype, device=memory.device).set_(memory, offset, size, stride)


def _check_view(
    storage: Any, dtype: Any, offset: Any, size: Any, stride: Any, quantized: bool = False
) -> None:
    """``set_`` would grow the storage to fit, and fill the rest with whatever was in memory."""
    require(type(storage) is torch.TypedStorage and (dtype in _QUANTIZED) == quantized)
    require(type(offset) is int and len(_integers(size)) == len(_integers(stride)))
    capacity = _torch_private.untyped(storage).nbytes() // dtype.itemsize * _PACKED.get(dtype, 1)
    if all(0 <= number < 1 << 63 for number in (offset, *size, *stride)):
        last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        if 0 in size or last < capacity:
            return
    raise Damaged(f"a tensor reaches outside its storage of {capacity} elements")


def _integers(values: Any) -> Any:
    require(type(values) in (tuple, list, torch.Size) and len(values) <= _MOST_DIMENSIONS)
    require(all(type(value) is int and value.bit_length() <= 64 for value in values))
    return values


def _touching(objects: Objects, count: int) -> None:
    """Pay for reading or allocating elements, of which a stride of 0 gives any number for free."""
    objects.elements -= count
    if objects.elements < 0:
        raise TooCostly("its tensors have far more elements than its size accounts for")


def _dense(value: Any) -> torch.Tensor:
    require(isinstance(value, torch.Tensor) and value.layout is torch.strided)
    return value


def _no_hooks(hooks: Any) -> Any:
    """torch saves none. The result is a new dict, which the rest of the pickle cannot fill."""
    require(hooks is None or (isinstance(hooks, dict) and not hooks))
    return None if hooks is None else type(hooks)()


def _tensor(rebuild: Any, objects: Objects, *args: Any) -> Any:
    """All three versions: a view, then ``requires_grad`` and hooks, then a dtype or flags."""
    storage, offset, size, stride, *rest = args
    require(type(storage) is torch.TypedStorage)
    has_dtype = rebuild.__name__.endswith("v3")
    require(not has_dtype or isinstance(rest[2], torch.dtype))
    _check_view(storage, rest[2] if has_dtype else storage.dtype, offset, size, stride)
    if rest:
        require(type(rest[0]) is bool)
        rest[1] = _no_hooks(rest[1])
    for flags in rest[2 + has_dtype :]:
        require(flags is None or all(type(flag) is bool for flag in dict.values(flags)))
        require(flags is None or all(type(name) is str for name in flags))
    return rebuild(storage, offset, size, stride, *rest)


def _quantized(rebuild: Any, objects: Objects, *args: Any) -> Any:
    storage, offset, size, stride, quantizer, requires_grad, hooks = args
    require(type(storage) is torch.TypedStorage and type(quantizer) is tuple)
    _check_view(storage, storage.dtype, offset, size, stride, quantized=True)
    _touching(objects, math.prod(size))
    require(isinstance(quantizer[0], torch.qscheme) and type(requires_grad) is bool)
    for value in quantizer[1:]:
        if isinstance(value, torch.Tensor):
            _touching(objects, value.numel())
        else:
            numbers = value if type(value) is list else [value]
            objects.limits.copying((numbers,))
            require(all(type(number) in (int, float) for number in numbers))
    return rebuild(storage, offset, size, stride, quantizer, requires_grad, _no_hooks(hooks))


def _sparse(rebuild: Any, objects: Objects, layout: Any, parts: Any) -> Any:
    require(isinstance(layout, torch.layout) and type(parts) is tuple)
    make: Any
    if layout is torch.sparse_coo:
        tensors, size, coalesced = parts[:2], parts[2], parts[3] if parts[3:] else None
        require(coalesced is None or type(coalesced) is bool)
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=coalesced)
    else:
        tensors, size = parts[:3], parts[3]
        make = functools.partial(torch.sparse_compressed_tensor, layout=layout)
    *indices, values = map(_dense, tensors)
    _touching(objects, sum(index.numel() for index in indices))
    # torch would convert other indices, and the copy would not be the one that is checked.
    require(all(index.device == values.device for index in indices))
    require(layout is not torch.sparse_coo or indices[0].dtype is torch.int64)

    def check() -> None:
        try:
            make(*tensors, size, check_invariants=not values.is_meta)
        except (IndexError, RuntimeError, ValueError):
            raise Damaged("a sparse tensor's indices do not fit its size") from None

    size = tuple(_integers(size))
    objects.later.append(check)
    return make(*tensors, size, check_invariants=False)


def _nested(rebuild: Any, objects: Objects, buffer: Any, *tables: Any) -> Any:
    require(objects.storages_are_filled and _dense(buffer).is_contiguous())
    require(all(_dense(table).dtype is torch.int64 for table in tables))
    _touching(objects, sum(max(table.numel(), len(table)) for table in tables))
    sizes, strides, offsets = (table.tolist() for table in tables)
    storage = _torch_private.typed(buffer.untyped_storage(), buffer.dtype)
    for size, stride, offset in zip(sizes, strides, offsets, strict=True):
        _check_view(storage, buffer.dtype, offset, size, stride)
    return rebuild(buffer, *tables)


def _on_device(rebuild: Any, objects: Objects, data: Any, *rest: Any) -> Any:
    """A tensor of a device without storages, such as XLA, saved as a CPU tensor or an array."""
    is_tensor = isinstance(data, torch.Tensor)
    require(objects.storages_are_filled or not is_tensor)
    if is_tensor:
        _touching(objects, data.numel())
    else:
        objects.limits.spend(data.nbytes)
    require(all(isinstance(value, (torch.dtype, torch.device, str, bool)) for value in rest))
    return rebuild(data, *rest)


def _meta(rebuild: Any, objects: Objects, dtype: Any, size: Any, stride: Any, grad: Any) -> Any:
    require(isinstance(dtype, torch.dtype) and dtype not in _QUANTIZED and type(grad) is bool)
    return rebuild(dtype, _integers(size), _integers(stride), grad)


def _parameter(rebuild: Any, objects: Objects, data: Any, grad: Any, hooks: Any, *rest: Any) -> Any:
    _no_hooks(hooks)
    require(isinstance(data, torch.Tensor) and type(grad) is bool)
    parameter = torch.nn.Parameter(data, grad)
    for attributes in rest:
        objects.set_attributes(parameter, attributes)
    return parameter


def _subclass(rebuild: Any, objects: Objects, make: Any, kind: Any, args: Any, state: Any) -> Any:
    """A tensor that has attributes, or is of a class that the program vouches for."""
    tensor = objects.call(make, args)
    require(isinstance(tensor, torch.Tensor))
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        require(objects.is_vouched_for(kind))
        return rebuild(lambda: tensor, kind, (), state)
    tensor = tensor if type(tensor) is kind else tensor.as_subclass(kind)
    objects.set_attributes(tensor, state)
    return tensor


def _wrapper_subclass(rebuild: Any, objects: Objects, kind: Any, *rest: Any) -> Any:
    require(objects.is_vouched_for(kind))
    return rebuild(kind, *rest)


def _begin_parameter(objects: Objects, data: Any = None, requires_grad: Any = True) -> Any:
    if data is not None:
        return _parameter(None, objects, data, requires_grad, None)

    def finish(state: Any) -> Any:
        tensor = _variable(state)
        return torch.nn.Parameter(tensor, tensor.requires_grad)

    return Unfinished(finish)


def _begin_variable(objects: Objects) -> Unfinished:
    return Unfinished(_variable)


def _variable(state: Any) -> torch.Tensor:
    """The state of a tensor or a Variable before torch 0.4."""
    require(type(state) is tuple)
    if len(state) == 4:
        return view(*state)
    data, _grad, hooks, requires_grad, _volatile = state
    _no_hooks(hooks)
    require(type(requires_grad) is bool)
    return _dense(data).detach().requires_grad_(requires_grad)


def _size(kind: Any, objects: Objects, lengths: Any) -> Any:
    require(type(lengths) in (tuple, list) and all(type(length) is int for length in lengths))
    return kind(lengths)


def _named(make: Any, objects: Objects, name: Any, *index: Any) -> Any:
    require(all(type(number) is int for number in index))
    return make(objects.text(name), *index)


#: By the name in the pickle. Each builder takes torch's own function of that name first.
_BUILDERS: dict[str, Any] = {
    "torch.Size": _size,
    "torch.device": _named,
    "torch.serialization._get_layout": _named,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _on_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _on_device,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
}
