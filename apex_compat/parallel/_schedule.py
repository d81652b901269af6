"""Which gradients travel together, and in what order."""

from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from apex_compat.parallel._bucket import Bucket
from apex_compat.parallel._flat import combine, group_by_type

__all__ = ["Schedule"]

# The order of apex's `allreduce_buffers`, which scripts index.
_DTYPE_ORDER = {torch.float16: 0, torch.float32: 1, torch.float64: 2}


class Schedule:
    """The buckets of one list of parameters. Every rank holds the same schedule.

    *Early* buckets leave during backward, in order. There are none until `learn` has seen a pass.
    Whatever they do not cover leaves in *late* buckets when backward ends.
    """

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        # Tables are keyed by id, since a tensor's own hash is a slow Python function.
        self.params = {id(param): param for param in params}
        self.early: list[Bucket] = []
        #: The position in `early` of each parameter that is there.
        self.position: dict[int, int] = {}
        self._layout = _layout(params)
        self._late: dict[tuple[int, ...], Bucket] = {}

    @property
    def device(self) -> torch.device:
        return next(iter(self.params.values())).device

    def fits(self, params: Sequence[torch.Tensor]) -> bool:
        return self._layout == _layout(params)

    def learn(
        self,
        arrivals: Mapping[int, int],
        message_size: int,
        triggers: Iterable[torch.Tensor] | None,
    ) -> None:
        """Plan the early buckets from how often, and in what order, each gradient arrived.

        Only a gradient that arrived once on every rank leaves early. One that arrived twice, from
        two checkpoint segments, is not final at first, and one that did not arrive would hold up
        every bucket behind it.
        """
        order = {key: index for index, key in enumerate(arrivals)}
        rows = [(arrivals.get(key) != 1, order.get(key, 0)) for key in self.params]
        agreed = combine(rows, dist.ReduceOp.MAX, self.device).tolist()
        params = list(self.params.values())
        once = sorted((when, index) for index, (late, when) in enumerate(agreed) if not late)
        ordered = [params[index] for _, index in once]
        groups = _split(ordered, message_size, triggers)
        complete = {id(param): index for index, param in enumerate(ordered)}
        groups.sort(key=lambda group: complete[id(group[-1])])
        self.early = [Bucket(group) for group in groups]
        self.position = {id(param): index for index, group in enumerate(groups) for param in group}
        self._late = {}

    def late(self, params: Sequence[torch.Tensor], message_size: float) -> list[Bucket]:
        """Buckets for ``params``. Those of the last call are used again, with their buffers."""
        groups = _split(params, message_size, None)
        groups.sort(key=lambda group: _DTYPE_ORDER.get(group[0].dtype, len(_DTYPE_ORDER)))
        keyed = {tuple(map(id, group)): group for group in groups}
        self._late = {key: self._late.get(key) or Bucket(group) for key, group in keyed.items()}
        return list(self._late.values())


def _layout(params: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(id(param), param.dtype, param.device, param.shape) for param in params]


def _split(
    params: Sequence[torch.Tensor], message_size: float, triggers: Iterable[torch.Tensor] | None
) -> list[list[torch.Tensor]]:
    """Cut ``params`` into groups of one type, each closed by its size or by a trigger."""
    closing = None if triggers is None else set(triggers)
    groups: list[list[torch.Tensor]] = []
    for same_type in group_by_type(params):
        group, size = [], 0
        for param in same_type:
            group.append(param)
            size += param.numel()
            full = size >= message_size if closing is None else param in closing
            if full or param is same_type[-1]:
                groups.append(group)
                group, size = [], 0
    return groups
