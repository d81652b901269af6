"""What a pickle may do with the names in it: look them up, call them, and set an object's state.

A name gives the real class or function, since a checkpoint may hold one as a value. But a call of
it goes to its builder, which checks the arguments. Nothing is imported by a name from the file.
"""

import _compat_pickle
import collections
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from apex_compat._legacy import _torch_private
from apex_compat._legacy.checkpoints.limits import Limits
from apex_compat._legacy.checkpoints.refusals import NotPlain, shown

__all__ = ["Allowed", "Objects", "Unfinished", "require"]


class Allowed(NamedTuple):
    """One name. Its functions take the `Objects` first, and then what the pickle gives."""

    value: Any
    build: Callable[..., Any] | None = None
    set_state: Callable[..., None] | None = None


class Unfinished:
    """Stands for an object that is made only once its state has been checked."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish


def require(condition: object) -> None:
    """For a builder's arguments. The unpickler turns the error into a refusal that has the name."""
    if not condition:
        raise ValueError


class Objects:
    """The state of one pickle, as its builders see it."""

    def __init__(
        self, lookup: Callable[[str], Allowed | None], size: int, options: Mapping[str, Any]
    ) -> None:
        self.limits = Limits(size)
        #: Checks of tensors' values, which the format before torch 1.6 has after the pickle.
        self.later: list[Callable[[], object]] = []
        self.storages_are_filled = True
        #: How many tensor elements a builder may still read or allocate. Each storage adds to it.
        self.elements = 1 << 20
        self._lookup = lookup
        self._options = options
        self._allowed: dict[int, Allowed] = {}
        self._names: dict[int, str] = {}
        self._safe_globals = _torch_private.safe_globals()
        self._vouched = {id(value) for value in self._safe_globals.values()}
        self._raw: dict[int, tuple[object, bytes]] = {}
        self._undecoded: dict[int, UnicodeDecodeError] = {}

    def find(self, module: str, name: str) -> Any:
        self.limits.copying((module, name))
        if self._options.get("fix_imports", True):
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        path = f"{module}.{name}"
        if allowed := self._lookup(path):
            value = allowed.value
            self._allowed[id(value)] = allowed
        elif path in self._safe_globals:
            value = self._safe_globals[path]
        else:
            raise NotPlain(f"it holds {shown(path)}, which is not plain data")
        self._names[id(value)] = path
        return value

    def name_of(self, value: object) -> str:
        """The name of a class or function, or of the class of anything else."""
        return self._names.get(id(value)) or self._names.get(id(type(value)), type(value).__name__)

    def is_vouched_for(self, value: object) -> bool:
        """Whether the program has given this to ``torch.serialization.add_safe_globals``."""
        return id(value) in self._vouched

    def call(self, function: Any, args: Any, new: bool = False, keywords: Any = None) -> Any:
        """``function(*args)``, or with ``new`` an instance whose ``__init__`` has not run."""
        require(type(args) is tuple)
        self.limits.copying((args, *args))
        allowed = self._allowed.get(id(function))
        if allowed and allowed.build:
            require(not keywords)
            result = allowed.build(self, *args)
        else:
            require(self.is_vouched_for(function))
            result = self._call_vouched(function, args, keywords or {}, new)
        self.limits.holding(result, args)
        if type(result) is Unfinished:
            self._names[id(result)] = self.name_of(function)
        return result

    def _call_vouched(self, function: Any, args: Any, keywords: Any, new: bool) -> Any:
        if not new:
            return function(*args)
        if type(function).__name__ != "pybind11_type":
            return function.__new__(function, *args, **keywords)

        def finish(state: object) -> object:  # without its state, a C++ object is raw memory
            instance = function.__new__(function, *args, **keywords)
            instance.__setstate__(state)
            return instance

        return Unfinished(finish)

    def set_state(self, target: Any, state: Any) -> Any:
        """Returns the finished object, which for an `Unfinished` is another."""
        require(self.limits.was_made(target) and not _is_code(target))
        self.limits.copying((state, *state) if type(state) is tuple else (state,))
        allowed = self._allowed.get(id(type(target)))
        if type(target) is Unfinished:
            target = target.finish(state)
        elif allowed and allowed.set_state:
            allowed.set_state(self, target, state)
        else:
            require(self.is_vouched_for(type(target)))
            self._set_vouched_state(target, state)
        self.limits.holding(target, (state,))
        return target

    def _set_vouched_state(self, target: Any, state: Any) -> None:
        if hasattr(type(target), "__setstate__"):
            target.__setstate__(state)
            return
        attributes, slots = state if type(state) is tuple else (state, None)
        self.set_attributes(target, attributes)
        for name, value in dict.items(slots or {}):
            object.__setattr__(target, name, value)

    def set_attributes(self, target: object, attributes: Any) -> None:
        """Write to ``__dict__``, so that no property or ``__setattr__`` runs."""
        if attributes is None:
            return
        require(isinstance(attributes, dict))
        self.limits.copying((attributes,))
        for key, value in dict.items(attributes):
            name = self.text(key)
            self.limits.hashing(target, (name,))
            _check_attribute(type(target), name, value)
            vars(target)[name] = value

    def set_items(self, target: Any, keys: list[Any], values: list[Any]) -> None:
        require(isinstance(target, dict) and self.limits.was_made(target))
        self.limits.holding(target, keys + values)
        self.limits.hashing(target, keys)
        if hasattr(type(target), "__getattr__"):  # a config, whose items are its attributes too
            for key, value in zip(keys, values, strict=True):
                require(not (callable(value) and isinstance(key, str) and key[:2] == "__"))
        # An OrderedDict keeps a list of its keys, which dict's own method would leave behind.
        kind: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
        kind = type(target) if self.is_vouched_for(type(target)) else kind
        for key, value in zip(keys, values, strict=True):
            kind.__setitem__(target, key, value)

    def append(self, target: Any, items: list[Any]) -> None:
        require(isinstance(target, (list, collections.deque)) and self.limits.was_made(target))
        self.limits.holding(target, items)
        type(target).extend(target, items)

    def add(self, target: Any, items: Any) -> None:
        require(type(target) is set)
        self.limits.holding(target, items)
        self.limits.hashing(target, items)
        target.update(items)

    def python2_string(self, raw: bytes) -> str | bytes:
        """Python 2 wrote text and an array's data alike. `binary` gets the data back undecoded."""
        encoding = self._options["encoding"]
        if encoding == "bytes":
            return raw
        try:
            text = raw.decode(encoding, self._options.get("errors", "strict"))
        except UnicodeDecodeError as error:
            self._undecoded[id(raw)] = error
            self._raw[id(raw)] = raw, raw
            return raw
        if not raw.isascii():
            self._raw[id(text)] = text, raw
        return text

    def binary(self, value: Any) -> bytes:
        self._undecoded.pop(id(value), None)
        if type(value) is str:
            return self._raw[id(value)][1] if id(value) in self._raw else value.encode("latin-1")
        require(type(value) in (bytes, bytearray))
        return value

    def text(self, value: Any) -> str:
        """A name, which is bytes in a Python 2 pickle under ``encoding="bytes"``."""
        self.limits.copying((value,) if type(value) is bytes else ())
        require(type(value) in (str, bytes))
        return value if type(value) is str else value.decode()

    def check_text(self) -> None:
        """Raise what Python would for undecodable text: scripts catch it and try latin1."""
        for error in self._undecoded.values():
            raise error


def _check_attribute(kind: type, name: str, value: object) -> None:
    """Nothing may stand in for a method or a property, which using or saving the object calls."""
    require(name not in ("__class__", "__dict__"))
    require(not inspect.isdatadescriptor(getattr(kind, name, None)))
    require(not callable(value) or not (name[:2] == "__" or hasattr(kind, name)))


def _is_code(value: object) -> bool:
    """Whether this is a class or a function, whose attributes the whole program shares."""
    return inspect.isclass(value) or inspect.isroutine(value)
