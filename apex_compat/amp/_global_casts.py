"""The casts of ``amp.init()``, which never sees a model."""

import warnings
import weakref
from typing import Any

import torch
from torch import nn

from apex_compat import _patches
from apex_compat._forward import models, op_policy, replay, state
from apex_compat._forward.nested import Mapper, tensors_in, widen
from apex_compat._forward.records import process
from apex_compat._policy import HALF_DTYPES, Policy


class GlobalCasts:
    """Autocast for the rest of this thread, and wrappers for each model once it is called."""

    def __init__(self, policy: Policy, device_type: str, allow_banned: bool) -> None:
        assert policy.autocast_dtype is not None
        self._policy, self._allow_banned = policy, allow_banned
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        replay.install()
        op_policy.install(autocast=True)
        _patches.wrap(nn.Module, "__call__", self._adopt)
        _patches.wrap(nn.functional, "binary_cross_entropy", self._binary_cross_entropy)
        self._before = state.CastState.current(device_type)
        state.casting(device_type, policy.autocast_dtype).apply()
        process.half_dtype = policy.autocast_dtype

    def stop(self) -> None:
        self._before.apply()
        process.half_dtype = None
        _patches.undo(_patches.key_of(nn.Module, "__call__"))
        _patches.undo(_patches.key_of(nn.functional, "binary_cross_entropy"))
        for model in self._adopted:
            models.unwrap(model)

    def _adopt(self, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if state.local.state.record is None and module not in self._seen:
            self._seen.add(module)
            wraps_a_model = isinstance(module, nn.DataParallel)
            if models.wrapper_of(module) is None and not wraps_a_model:
                models.prepare(module, self._policy)
                self._adopted.add(module)
        return call(*args, **kwargs)

    def _binary_cross_entropy(self, run: Any, _: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """CUDA's autocast refuses it, and outside a module nothing would repair that."""
        if not self._allow_banned and any(
            t.dtype in HALF_DTYPES for t in tensors_in((args, kwargs))
        ):
            warnings.warn(
                "apex_compat: binary_cross_entropy runs in fp32, but its half input has already "
                "lost precision. Use BCEWithLogitsLoss, or pass allow_banned=True to amp.init.",
                stacklevel=3,
            )
        args, kwargs = Mapper(widen)((args, kwargs))
        with state.paused():
            return run(*args, **kwargs)  # type: ignore[no-any-return]
