"""Finding the first module whose output is not finite, after a loss that was not finite."""

import math
from typing import Any

import torch
from torch import nn

from apex_compat import _torch_private
from apex_compat._scope.nested import tensors_in
from apex_compat._scope.sites import Site


class NonFiniteProbe:
    """The wrappers pass it each module's output, until it finds one that is not finite."""

    def __init__(self) -> None:
        self.has_looked = False
        self.finding: str | None = None

    def look(self, module: nn.Module, site: Site, inputs: Any, output: Any) -> None:
        self.has_looked = True
        if self.finding is not None or _torch_private.in_backward() or _finite(output):
            return
        if not _finite(inputs):
            cause = "its input was not finite either, so check the data and the code before it"
        elif not _finite(list(module.parameters())):
            cause = "its weights are not finite"
        else:
            cause = "its input was finite, so try amp.keep_fp32() on it"
        self.finding = f"The first output that was not finite came from {site}: {cause}."


def _finite(value: Any) -> bool:
    """A tensor that cannot be read, as under vmap or in a graph capture, counts as finite."""
    dense = [t for t in tensors_in(value) if t.is_floating_point() and not t.is_sparse]
    if any(tensor.is_cuda for tensor in dense) and torch.cuda.is_current_stream_capturing():
        return True
    try:
        return all(bool((tensor < math.inf).all()) for tensor in dense)  # masks use -inf on purpose
    except RuntimeError:
        return True
