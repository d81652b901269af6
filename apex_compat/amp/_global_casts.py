"""The casts of ``amp.init()``, which unlike ``initialize`` is given no model."""

import warnings
import weakref
from typing import Any

import torch
from torch import nn

from apex_compat import _patches
from apex_compat._forward import models, user_functions
from apex_compat._forward.casts import casts_of
from apex_compat._forward.process import process
from apex_compat._patches import HANDLE
from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._scope import blocks, op_table, patching, state
from apex_compat._scope.nested import Mapper, tensors_in, widen
from apex_compat._scope.sites import Opener


class GlobalCasts:
    """Turns autocast on in this thread until `stop`, and wraps each model at its first call."""

    def __init__(self, policy: Policy, device_type: str, allow_banned: bool) -> None:
        assert policy.autocast_dtype is not None
        self._policy, self._allow_banned = policy, allow_banned
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        patching.install()
        op_table.install(autocast=True)
        user_functions.patch_registered()
        HANDLE.wrap(nn.Module, "__call__", self._adopt)
        HANDLE.wrap(nn.functional, "binary_cross_entropy", self._binary_cross_entropy)
        blocks.leave_script()
        scope = state.here().but(device_type=device_type).casting(policy.autocast_dtype)
        self._change: state.Change | None = state.Change(scope)
        self._change.apply()
        process.half_dtype = policy.autocast_dtype

    def stop(self) -> None:
        if self._change is not None:
            self._change.undo()
        self._change = process.half_dtype = None
        for model in self._adopted:
            models.unwrap(model)
        _patches.undo(HANDLE)
        models.undo_patches_if_unused()

    def _adopt(self, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        site = state.local.state.site
        outermost = site is None or site.opener is not Opener.WRAPPER
        if outermost and self._change is not None and module not in self._seen:
            self._seen.add(module)
            wraps_a_model = isinstance(module, nn.DataParallel)
            if casts_of(module) is None and not wraps_a_model:
                models.prepare(module, self._policy)
                self._adopted.add(module)
        return call(*args, **kwargs)

    def _binary_cross_entropy(self, run: Any, _: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Run this loss in fp32: CUDA's autocast rejects it, and repair acts only in modules."""
        if not self._allow_banned and any(
            t.dtype in HALF_DTYPES for t in tensors_in((args, kwargs))
        ):
            warnings.warn(
                "apex_compat: binary_cross_entropy runs in fp32, but its half input has already "
                "lost precision. Use BCEWithLogitsLoss, or pass allow_banned=True to amp.init.",
                stacklevel=3,
            )
        args, kwargs = Mapper(widen)((args, kwargs))
        return state.here().paused().run(run, *args, **kwargs)  # type: ignore[no-any-return]
