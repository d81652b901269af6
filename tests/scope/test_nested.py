import collections
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch
from torch import nn

from apex_compat._scope.nested import floats_to, tensors_in
from tests.training import wrap

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Derived:
    value: object
    extra: int = dataclasses.field(init=False, default=3)


class Attributes(dict):
    __getattr__ = dict.get


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Store(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


CONTAINERS = {
    "list": (lambda t: [1, [t]], lambda c: c[1][0]),
    "namedtuple": (lambda t: Pair(t, "text"), lambda c: c.first),
    "tuple subclass": (lambda t: Point(t, 2), lambda c: c[0]),
    "set": (lambda t: {t}, lambda c: next(iter(c))),
    "deque": (lambda t: collections.deque([t], maxlen=2), lambda c: c[0]),
    "defaultdict": (lambda t: collections.defaultdict(list, a=t), lambda c: c["a"]),
    "attribute dict": (lambda t: Attributes(a=t), lambda c: c.a),
    "UserDict": (lambda t: collections.UserDict(a=t), lambda c: c["a"]),
    "UserList": (lambda t: collections.UserList([t]), lambda c: c[0]),
    "ChainMap": (lambda t: collections.ChainMap({}, {"a": t}), lambda c: c["a"]),
    "mapping": (lambda t: Store(a=t), lambda c: c["a"]),
    "read-only mapping": (lambda t: types.MappingProxyType({"a": t}), lambda c: c["a"]),
    "frozen dataclass": (Frozen, lambda c: c.value),
    "dataclass": (Derived, lambda c: c.value),
    "namespace": (lambda t: types.SimpleNamespace(a=t), lambda c: c.a),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_keeps_its_type_and_the_callers_stays_as_it_was(kind):
    make, get = CONTAINERS[kind]
    original = make(torch.ones(1))
    cast = floats_to(torch.float16)(original)
    assert type(cast) is type(original)
    assert (get(cast).dtype, get(original).dtype) == (torch.float16, torch.float32)
    assert floats_to(torch.float32)(original) is original


def test_other_things_pass_untouched():
    generator, module = (i for i in range(3)), nn.Linear(1, 1)
    values = [range(10**12), generator, module, nn.Linear, "text", b"bytes", torch.Size([1]), torch]
    assert floats_to(torch.float16)(values) is values
    assert (list(generator), module.weight.dtype) == ([0, 1, 2], torch.float32)


def test_a_cycle_leads_back_to_the_copy():
    original = {"x": torch.ones(1)}
    original["children"] = [original]
    cast = floats_to(torch.float16)(original)
    assert cast["children"][0] is cast
    assert [t.dtype for t in (cast["x"], *tensors_in(original))] == [torch.float16, torch.float32]


def test_the_caller_sees_what_forward_writes_into_a_container_that_was_cast():
    class Writes(nn.Module):
        def forward(self, batch):
            batch["out"] = batch["x"] * 2
            batch["history"].append(7)
            del batch["used"]

    x = torch.ones(1)
    batch = {"x": x, "history": [x], "used": 1}
    wrap(Writes(), "O2")(batch)
    assert list(batch) == ["x", "history", "out"]
    assert batch["x"] is batch["history"][0] is x
    assert (batch["history"][1], batch["out"].item()) == (7, 2.0)


@pytest.mark.parametrize("make", [Derived, lambda x: types.SimpleNamespace(value=x, extra=3)])
def test_the_caller_sees_attributes_that_forward_sets(make):
    class Counts(nn.Module):
        def forward(self, state):
            state.extra += 1

    state = make(torch.ones(1))
    wrap(Counts(), "O2")(state)
    assert (state.extra, state.value.dtype) == (4, torch.float32)
