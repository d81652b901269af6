"""Finding the end of the outermost backward pass."""

import functools
from collections.abc import Callable

from torch.utils.hooks import RemovableHandle

from apex_compat._torch_private import current_node, graph_task_id, queue_callback

__all__ = ["BackwardEnd"]


class BackwardEnd:
    """Calls ``action`` when the backward pass ends, after every pass nested in it.

    Reentrant checkpoints and reversible layers call ``backward`` inside a node of the outer pass,
    and the engine runs a queued callback as soon as that inner pass is over. Such a callback sees
    the node that is still running, and hands the watch on to the nodes that follow it. It sees no
    node if the inner pass ends on another device's thread, so then the outer pass must be watched
    before the inner one starts.

    Only the engine and the graph refer to this object, so it goes away with a pass that fails.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._open: set[int] = set()
        self._handles: list[RemovableHandle] = []

    def watch(self, *_: object) -> None:
        """Make sure that the pass which is running reports its end."""
        task = graph_task_id()
        if task not in self._open:
            self._open.add(task)
            queue_callback(functools.partial(self._pass_ended, task))

    def _pass_ended(self, task: int) -> None:
        self._open.discard(task)
        if any(other < task for other in self._open):  # a pass that began earlier encloses this one
            return
        enclosing = current_node()
        edges = () if enclosing is None else enclosing.next_functions
        following = [node for node, _ in edges if node is not None]
        if following:
            self._handles += [node.register_prehook(self.watch) for node in following]
            return
        for handle in self._handles:
            handle.remove()
        self._action()
