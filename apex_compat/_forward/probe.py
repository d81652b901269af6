"""Finding the first module whose output is not finite. It runs only once something is wrong."""

import math
from typing import Any

from torch import nn

from apex_compat import _torch_private
from apex_compat._forward.models import wrapper_of
from apex_compat._forward.nested import tensors_in


class NonFiniteProbe:
    """Looks at every wrapped module's output until it finds one, or until `stop`."""

    def __init__(self) -> None:
        self.has_looked = False
        self._finding: str | None = None
        self._hook = nn.modules.module.register_module_forward_hook(self._look)

    def stop(self) -> str | None:
        """A sentence about what was found, if anything."""
        self._hook.remove()
        return self._finding

    def _look(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.has_looked = True
        wrapper = wrapper_of(module)
        if wrapper is None or _torch_private.in_backward() or _finite(output):
            return
        if not _finite(inputs):
            cause = "its input was not finite either, so check the data and the code before it"
        elif not _finite(list(module.parameters())):
            cause = "its weights are not finite"
        else:
            cause = "its input was finite, so try amp.keep_fp32() on it"
        self._finding = f"The first output that was not finite came from {wrapper.record}: {cause}."
        self._hook.remove()


def _finite(value: Any) -> bool:
    dense = (t for t in tensors_in(value) if t.is_floating_point() and not t.is_sparse)
    return all(bool((tensor < math.inf).all()) for tensor in dense)  # masks use -inf on purpose
