"""The one argument of a kernel: a plain struct, declared here and in C++ and checked to agree."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch

#: Any C++ pointer. `pack` takes a tensor, an address or None for it.
Pointer = ctypes.c_void_p

#: What CUDA allows for the parameters of one kernel, on every architecture.
MAX_BYTES = 4096

_CPP_TYPES: dict[Any, str] = {
    Pointer: "void*",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_uint8: "Type",
    ctypes.c_int32: "int",
    ctypes.c_int64: "Index",
}


def struct(cpp_name: str, /, **fields: Any) -> Any:
    """The ctypes twin of a C++ struct. A field is a number, a pointer, a struct or an array."""
    # An empty struct takes one byte in C++.
    members = list(fields.items()) or [("unused", ctypes.c_uint8)]
    twin = type(cpp_name, (ctypes.Structure,), {"_fields_": members, "fields": fields})
    if ctypes.sizeof(twin) > MAX_BYTES:
        raise ValueError(f"{cpp_name} has {ctypes.sizeof(twin)} bytes; the limit is {MAX_BYTES}.")
    return twin


#: A float that the host knows, or that only the device does. `pack` takes a number or a tensor.
Scalar = struct("Scalar", device=Pointer, host=ctypes.c_float)


def pack(layout: Any, /, **values: Any) -> Any:
    """Fill every field of a struct. The caller keeps the tensors alive until the launch.

    A nested struct is given packed, or else its fields are given beside the others.
    """
    fields = []
    for name, kind in layout.fields.items():
        if name not in values and issubclass(kind, ctypes.Structure):
            value = pack(kind, **values)
        elif isinstance(value := values[name], torch.Tensor):
            value = _tensor_as(kind, value)
        elif kind is Scalar:
            value = (None, value)
        elif kind is ctypes.c_int32 and not -(2**31) <= value < 2**31:
            raise OverflowError(f"{layout.__name__}.{name} is {value}, too large for 32 bits.")
        fields.append(value)
    return layout(*fields)


def _tensor_as(kind: Any, tensor: torch.Tensor) -> Any:
    if kind is Scalar:
        return tensor.data_ptr(), 0.0
    return tensor.data_ptr() if kind is Pointer else tensor.item()


def assertions(layout: Any) -> Iterator[str]:
    """C++ that compiles only if the struct there has the same size, offsets and types."""
    name = layout.__name__
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(layout)}, "size of {name}");'
    for field, kind in layout.fields.items():
        place = getattr(layout, field)
        while issubclass(kind, ctypes.Array):
            kind = kind._type_
        cpp_type = _CPP_TYPES.get(kind, kind.__name__)
        yield f"ASSERT_FIELD({name}, {field}, {place.offset}, {place.size}, {cpp_type});"
        if issubclass(kind, ctypes.Structure):
            yield from assertions(kind)
