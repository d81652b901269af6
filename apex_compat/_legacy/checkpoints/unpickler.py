"""Runs a pickle of any protocol, building only plain data.

Python's own unpickler cannot be made safe by a list of names. It allocates what a length or a memo
index says, hashes any key, and sets attributes on classes. Here pickletools splits the bytes into
instructions, which has no such effects, and `Objects` carries them out.
"""

import io
import pickletools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from apex_compat._legacy.checkpoints import standard, tensors
from apex_compat._legacy.checkpoints.objects import Allowed, Objects, Unfinished
from apex_compat._legacy.checkpoints.refusals import Damaged, NotPlain, Refused, Truncated
from apex_compat._legacy.checkpoints.window import Window

__all__ = ["PlainUnpickler", "allows", "next_pickle"]

#: Instructions whose argument is their value.
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT UNICODE SHORT_BINUNICODE
    BINUNICODE BINUNICODE8 SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8""".split()
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
#: How many values an instruction takes from the stack, where it does not take all since a mark.
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_EMPTY: dict[str, type] = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
#: What builders, and the constructors under them, raise for arguments that they do not take.
_BAD_ARGUMENTS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def next_pickle(window: Window) -> bytes:
    """Read up to the end of the pickle that starts here, and run none of it."""
    start = window.tell()
    for _ in _instructions(window):
        pass
    size = window.tell() - start
    window.seek(start)
    return window.exactly(size)


def _instructions(file: Any) -> Iterator[tuple[Any, Any, Any]]:
    # Without `tell`, pickletools does not ask for the position of each instruction.
    source: Any = types.SimpleNamespace(read=file.read, readline=file.readline)
    try:
        yield from pickletools.genops(source)
    except UnicodeDecodeError:
        raise NotPlain("it holds a name or text in an unknown encoding") from None
    except (ValueError, OverflowError):
        if not file.read(1):
            raise Truncated("it ends in the middle of a pickle") from None
        raise Damaged("its pickle has an invalid instruction") from None


def allows(code: Any) -> bool:
    """Whether this is a class or a function that plain data may name."""
    is_named = isinstance(code, (type, types.FunctionType, types.BuiltinFunctionType))
    return is_named and _lookup(f"{code.__module__}.{code.__qualname__}") is not None


def _lookup(name: str) -> Allowed | None:
    if name.startswith("numpy."):
        from apex_compat._legacy.checkpoints import arrays  # numpy is optional

        return arrays.lookup(name)
    return (tensors if name.startswith("torch.") else standard).lookup(name)


class PlainUnpickler:
    """``load_stored`` is pickle's ``persistent_load``: it gives what lies outside the pickle."""

    def __init__(
        self,
        pickled: bytes,
        options: Mapping[str, Any],
        load_stored: Callable[[Any], Any] | None = None,
    ) -> None:
        self.objects = Objects(_lookup, len(pickled), options)
        self._pickled = pickled
        self._load_stored = load_stored
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        #: Where the memo has each `Unfinished`, by its id.
        self._unfinished: dict[int, list[int]] = {}

    def load(self) -> Any:
        push = self._stack.append
        for instruction, argument, _ in _instructions(io.BytesIO(self._pickled)):
            name = instruction.name
            if name in _LITERALS:
                push(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                self._remember(len(self._memo) if argument is None else argument)
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                if argument not in self._memo:
                    raise Damaged("its pickle refers to a value that it does not have")
                if id(self._memo[argument]) in self._unfinished:
                    raise NotPlain("it holds an array or a tensor that contains itself")
                push(self._memo[argument])
            elif name in _CONSTANTS:
                push(_CONSTANTS[name])
            elif name == "MARK":
                self._marks.append(len(self._stack))
            elif name not in ("PROTO", "FRAME", "STOP"):
                self._step(name, argument)
        if self._unfinished:
            raise NotPlain("it holds an array or a tensor that has no content")
        self.objects.check_text()
        return self._take(1)[0]

    def _step(self, name: str, argument: Any) -> None:
        objects, push = self.objects, self._stack.append
        if name in _EMPTY:
            push(self._made(_EMPTY[name]()))
        elif name.startswith("TUPLE"):
            items = self._take(_COUNTS.get(name))
            push(self._made(tuple(items), items))
        elif name in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"):
            items = self._take(_COUNTS.get(name))
            self._checked(self._top(), self._fill, name, self._top(), items)
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            function, args, *keywords = self._take(3 if name == "NEWOBJ_EX" else 2)
            self._call(function, args, name != "REDUCE", *keywords)
        elif name == "BUILD":
            self._build(*self._take(2))
        elif name in ("BINPERSID", "PERSID") and self._load_stored:
            push(self._load_stored(argument if name == "PERSID" else self._take(1)[0]))
        elif name == "GLOBAL":
            push(objects.find(*argument.split(" ", 1)))
        elif name == "STACK_GLOBAL":
            parts = self._take(2)
            if any(type(part) is not str for part in parts):
                raise Damaged("its pickle has a name that is not text")
            push(objects.find(*parts))
        elif name.endswith("STRING"):
            push(objects.python2_string(argument.encode("latin-1")))
        else:
            self._rare_step(name, argument)

    def _rare_step(self, name: str, argument: Any) -> None:
        if name in ("LIST", "DICT", "FROZENSET"):
            items = self._take()
            value = self._made({"LIST": list, "DICT": dict, "FROZENSET": set}[name]())
            filling = {"LIST": "APPENDS", "DICT": "SETITEMS", "FROZENSET": "ADDITEMS"}[name]
            self._checked(value, self._fill, filling, value, items)
            self._stack.append(self._made(frozenset(value), items) if name[0] == "F" else value)
        elif name == "INST":
            self._call(self.objects.find(*argument.split(" ", 1)), tuple(self._take()), True)
        elif name == "OBJ":
            kind, *args = self._take() or [None]
            self._call(kind, tuple(args), True)
        elif name in ("POP", "POP_MARK"):
            at_mark = self._marks[-1:] == [len(self._stack)]
            self._take(None if at_mark or name == "POP_MARK" else 1)
        else:
            raise NotPlain(f"its pickle has the instruction {name}, which plain data does not need")

    def _fill(self, name: str, target: Any, items: list[Any]) -> None:
        if name.startswith("APPEND"):
            self.objects.append(target, items)
        elif name.startswith("SETITEM"):
            self.objects.set_items(target, items[::2], items[1::2])
        else:
            self.objects.add(target, items)

    def _call(self, function: Any, *details: Any) -> None:
        value = self._checked(function, self.objects.call, function, *details)
        if type(value) is Unfinished:
            self._unfinished[id(value)] = []
        self._stack.append(value)

    def _build(self, target: Any, state: Any) -> None:
        value = self._checked(target, self.objects.set_state, target, state)
        for index in self._unfinished.pop(id(target), ()):
            self._memo[index] = value
        self._stack.append(value)

    def _checked(self, subject: object, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Refused:
            raise
        except _BAD_ARGUMENTS as error:
            name = self.objects.name_of(subject)
            raise NotPlain(f"it holds {name} in a form that is not plain data") from error

    def _made(self, container: Any, items: Any = ()) -> Any:
        self.objects.limits.holding(container, items)
        return container

    def _remember(self, index: int) -> None:
        if not 0 <= index < 1 << 32:
            raise Damaged("its pickle has an invalid instruction")
        value = self._memo[index] = self._top()
        if id(value) in self._unfinished:
            self._unfinished[id(value)].append(index)

    def _top(self) -> Any:
        if not self._stack:
            raise Damaged("its pickle uses a value that it does not have")
        return self._stack[-1]

    def _take(self, count: int | None = None) -> list[Any]:
        """Remove the last ``count`` values, or all since the last mark."""
        stack, marks = self._stack, self._marks
        start = len(stack) - count if count else marks.pop() if marks else -1
        if start < (marks[-1] if marks else 0):
            raise Damaged("its pickle uses a value that it does not have")
        items = stack[start:]
        del stack[start:]
        return items
