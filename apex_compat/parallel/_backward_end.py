"""Finding the end of the outermost backward pass."""

from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from apex_compat._torch_private import current_node, graph_task_id, queue_callback

__all__ = ["BackwardEnd", "require_engine_support"]


def require_engine_support() -> None:
    # An error, not a warning: going on without reduction would train a different model per rank.
    if None in (graph_task_id, queue_callback, current_node):
        raise RuntimeError(
            f"DistributedDataParallel needs an internal name that torch {torch.__version__} lacks. "
            "Upgrade apex_compat, or use torch.nn.parallel.DistributedDataParallel."
        )


class BackwardEnd:
    """Calls ``action`` when the backward pass ends, after every pass nested in it.

    Reentrant checkpoints and reversible layers call ``backward`` inside a node of the outer pass,
    and the engine runs a queued callback as soon as that inner pass is over. Such a callback sees
    the node that is still running, and hands the watch on to the nodes that follow it.

    Only the engine and the graph refer to this object, so it goes away with a pass that fails.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._watched: set[int] = set()
        self._handles: list[RemovableHandle] = []

    def watch(self, *_: object) -> None:
        """Make sure that the pass which is running reports its end."""
        task = graph_task_id()
        if task not in self._watched:
            self._watched.add(task)
            queue_callback(self._pass_ended)

    def _pass_ended(self) -> None:
        enclosing = current_node()
        edges = () if enclosing is None else enclosing.next_functions
        following = [node for node, _ in edges if node is not None]
        if following:
            self._handles += [node.register_prehook(self.watch) for node in following]
            return
        for handle in self._handles:
            handle.remove()
        self._action()
