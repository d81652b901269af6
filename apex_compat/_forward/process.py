"""What the forward side shares between threads. It keeps no model alive."""

import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import nn

from apex_compat._forward.probe import NonFiniteProbe
from apex_compat._scope.sites import Site, log

MAX_MODELS = 16


class Process:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The 16-bit type of the latest ``initialize``. None turns the function casts off.
        self.half_dtype: torch.dtype | None = None
        #: The modules of all initialized models, by ``id``, since a module may define ``==``.
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        #: The sites of the latest models, for the report.
        self.models: deque[list[Site]] = deque(maxlen=MAX_MODELS)
        self.fp32_classes: weakref.WeakSet[type] = weakref.WeakSet()
        #: Called with the ids of a module's weights before its outermost call, to update them.
        self.before_call: Callable[[list[int]], None] | None = None
        #: torch's norm layers, once the op table has a rule for their ops. The rule is a Python
        #: kernel that takes longer than the layer, so calls that do not need it skip it.
        self.ruled_norms: tuple[type, ...] = ()
        #: Set while the loss is not finite.
        self.probe: NonFiniteProbe | None = None
        log.reset()


process = Process()
