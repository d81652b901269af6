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
        self.params = params
        self.early: list[Bucket] = []
        #: The position in `early` of each parameter that is there.
        self.position: dict[torch.Tensor, int] = {}
        self._layout = _layout(params)
        self._late: dict[tuple[int, ...], Bucket] = {}

    def fits(self, params: Sequence[torch.Tensor]) -> bool:
        return self._layout == _layout(params)

    def learn(
        self,
        arrivals: Mapping[torch.Tensor, int],
        message_size: int,
        triggers: Iterable[torch.Tensor] | None,
    ) -> None:
        """Plan the early buckets from how often, and in what order, each gradient arrived.

        Only a gradient that arrived once on every rank leaves early. One that arrived twice, from
        two checkpoint segments, is not final at first, and one that did not arrive would hold up
        every bucket behind it.
        """
        order = {param: index for index, param in enumerate(arrivals)}
        rows = [(arrivals.get(param) != 1, order.get(param, 0)) for param in self.params]
        agreed = combine(rows, dist.ReduceOp.MAX, self.params[0].device).tolist()
        once = sorted((when, index) for index, (late, when) in enumerate(agreed) if not late)
        groups = _split([self.params[index] for _, index in once], message_size, triggers)
        self.early = [Bucket(group) for group in groups]
        self.position = {param: index for index, group in enumerate(groups) for param in group}
        self._late = {}

    def late(self, params: Iterable[torch.Tensor]) -> list[Bucket]:
        """One bucket for each dtype of ``params``. Those of the last call are used again."""
        groups = group_by_type(params)
        groups.sort(key=lambda group: _DTYPE_ORDER.get(group[0].dtype, len(_DTYPE_ORDER)))
        keyed = {tuple(map(id, group)): group for group in groups}
        self._late = {key: self._late.get(key) or Bucket(group) for key, group in keyed.items()}
        return list(self._late.values())


def _layout(params: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(id(param), param.dtype, param.device, param.shape) for param in params]


def _split(
    params: Sequence[torch.Tensor], message_size: int, triggers: Iterable[torch.Tensor] | None
) -> list[list[torch.Tensor]]:
    """Cut ``params`` into groups of one type, ordered by the arrival of their last member."""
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
    arrival = {param: index for index, param in enumerate(params)}
    return sorted(groups, key=lambda group: arrival[group[-1]])
