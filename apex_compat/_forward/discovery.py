"""Finding a model's modules, also those kept in plain containers."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

#: Bounds on the search of one attribute, which may hold a vocabulary or a data set.
MAX_DEPTH = 8
MAX_ITEMS = 20_000
MAX_PLAIN_ITEMS = 1_000  # in a row, before a container is taken for data

_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


class Found(NamedTuple):
    name: str
    module: nn.Module
    hidden: bool  # whether `.parameters()` and `.half()` miss it


def modules_of(model: nn.Module) -> list[Found]:
    """Each module once: the registered ones first, in ``named_modules`` order."""
    found: dict[int, Found] = {}
    trees = deque([(type(model).__name__, model)])
    while trees:
        prefix, tree = trees.popleft()
        for name, module in tree.named_modules(prefix=prefix):
            if id(module) not in found:
                found[id(module)] = Found(name, module, hidden=tree is not model)
                trees.extend(_in_containers(name, module))
    return list(found.values())


def _in_containers(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, attribute in vars(module).items():
        if name not in _TORCH_ATTRIBUTES and isinstance(attribute, _CONTAINERS):
            yield from _search(f"{prefix}.{name}", attribute)


def _search(path: str, container: Any) -> Iterator[tuple[str, nn.Module]]:
    queue, seen, budget = deque([(path, container, 1)]), {id(container)}, MAX_ITEMS
    while queue:
        path, container, depth = queue.popleft()
        items = dict.items(container) if isinstance(container, dict) else enumerate(container)
        plain = 0
        for key, item in items:
            budget, plain = budget - 1, plain + 1
            if budget < 0:
                return
            if isinstance(item, nn.Module):
                plain = 0
                yield f"{path}[{key!r}]", item
            elif isinstance(item, _CONTAINERS) and depth < MAX_DEPTH and id(item) not in seen:
                plain = 0
                seen.add(id(item))
                queue.append((f"{path}[{key!r}]", item, depth + 1))
            elif plain > MAX_PLAIN_ITEMS:
                break
