"""The reduction of the gradients of one backward pass."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from apex_compat.parallel._bucket import Bucket, Formula
from apex_compat.parallel._flat import combine
from apex_compat.parallel._schedule import Schedule

__all__ = ["Reduction"]


class Reduction:
    """Sends each early bucket when its gradients have arrived, and the rest in `finish`.

    Whichever gradients a rank computes, it issues the same collectives in the same order: the
    early buckets, a census of the gradients that are missing or outdated, and the late buckets.
    """

    def __init__(
        self, schedule: Schedule, formula: Formula, groups: Sequence[dist.ProcessGroup | None]
    ) -> None:
        #: How often each gradient was accumulated, by parameter id, in order of first arrival.
        self.arrivals: dict[int, int] = {}
        #: The ids of the parameters whose gradient grew after its bucket had left.
        self.outdated: set[int] = set()
        self._schedule = schedule
        self._formula = formula
        self._groups = groups
        self._awaited = [len(bucket.params) for bucket in schedule.early]
        self._sent: list[Bucket] = []
        self._streams: set[torch.cuda.Stream] = set()

    def arrive(self, param: torch.Tensor) -> None:
        """Note that autograd has just accumulated into ``param.grad``."""
        if param.is_cuda:
            self._streams.add(torch.cuda.current_stream(param.device))
        key = id(param)
        times = self.arrivals[key] = self.arrivals.get(key, 0) + 1
        position = self._schedule.position.get(key)
        if position is None:
            return
        if position < len(self._sent):
            self.outdated.add(key)
        elif times == 1:
            self._awaited[position] -= 1
            if not self._awaited[position]:
                self._send_complete_buckets()

    def finish(self, message_size: float) -> list[torch.Tensor]:
        """Leave the reduced gradients in ``.grad``, and return the flat buffers."""
        schedule = self._schedule
        for bucket in schedule.early[len(self._sent) :]:
            self._send(bucket)
        unused = self._census()
        rest = [
            param
            for key, param in schedule.params.items()
            if key in self.outdated or not (key in schedule.position or key in unused)
        ]
        # Sent before any result is written, so that they read local gradients.
        for bucket in schedule.late(rest, message_size):
            self._send(bucket)
        return [bucket.finish(self._formula, unused) for bucket in self._sent]

    def _send_complete_buckets(self) -> None:
        for position in range(len(self._sent), len(self._awaited)):
            if self._awaited[position]:
                return
            self._send(self._schedule.early[position])

    def _send(self, bucket: Bucket) -> None:
        # Each gradient was accumulated on the stream of its forward, not always the current one.
        for stream in self._streams:
            current = torch.cuda.current_stream(stream.device)
            if stream != current:
                current.wait_stream(stream)
        bucket.start(self._formula, self._groups[len(self._sent) % len(self._groups)])
        self._sent.append(bucket)

    def _census(self) -> set[int]:
        """The ids of the parameters that have a gradient on no rank."""
        params = self._schedule.params
        mine = [param.grad is None for param in params.values()]
        rows = [mine, [key in self.outdated for key in params]]
        totals = combine(rows, dist.ReduceOp.SUM, self._schedule.device)
        if not (self.outdated or any(mine)):
            return set()  # The totals could change nothing here, so do not wait for the GPU.
        ranks = dist.get_world_size()
        missing, outdated = totals.tolist()
        if any(0 < count < ranks for count in outdated):
            raise RuntimeError(
                "A gradient was accumulated again after it had been sent, on some ranks only: a "
                "parameter is now used in more checkpoint segments than in the first backward "
                "pass. Pass delay_allreduce=True to DistributedDataParallel."
            )
        return {key for key, count in zip(params, missing, strict=True) if count == ranks}
