"""apex's loss scaler: its constructor, its private fields and its pickled form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex_compat._kernels import step as kernels
from apex_compat._update.scale import LossScale, checked_scale, new_flag

__all__ = ["LossScaler"]


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, new: setattr(self, name, new))


class LossScaler(LossScale):
    """A static scale if ``loss_scale`` is a number, and a dynamic one if it is "dynamic"."""

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        dynamic = isinstance(loss_scale, str) and loss_scale == "dynamic"
        if max_loss_scale != float("inf"):
            max_loss_scale = checked_scale("max_loss_scale", max_loss_scale)
        # As in apex, min_loss_scale=0 means no minimum.
        floor = checked_scale("min_loss_scale", min_loss_scale) if min_loss_scale else None
        if floor is not None and floor > max_loss_scale:
            raise ValueError(
                f"min_loss_scale={floor} is above max_loss_scale={max_loss_scale}. Change one."
            )
        if not scale_factor > 1 or not scale_window >= 1:
            raise ValueError(
                f"scale_factor={scale_factor!r} and scale_window={scale_window!r} would not move "
                "the scale. Use a factor above 1 and a window of at least 1."
            )
        if dynamic:
            value = min(checked_scale("init_scale", init_scale), max_loss_scale)
        else:
            value = checked_scale("loss_scale", loss_scale)
        super().__init__(
            value,
            dynamic=dynamic,
            factor=scale_factor,
            window=int(scale_window),
            minimum=floor,
            maximum=max_loss_scale,
        )

    _loss_scale = _alias("value")
    _unskipped = _alias("unskipped")
    _scale_seq_len = _alias("window")
    _min_loss_scale = _alias("minimum")
    _max_loss_scale = _alias("maximum")
    _overflow_buf = _alias("overflow")

    @property
    def _has_overflow(self) -> bool:
        return bool(self.overflow.item())

    @_has_overflow.setter
    def _has_overflow(self, overflowed: bool) -> None:
        self.overflow = torch.full_like(self.overflow, bool(overflowed))

    def loss_scale(self) -> float:
        return self.value

    def clear_overflow_state(self) -> None:
        self.overflow = new_flag(self.overflow.device)

    def update_scale(self) -> bool:
        """Update the scale after a backward pass, and return whether to skip the step."""
        self.update()
        self.overrides += 1
        return self.dynamic and self._has_overflow

    def unscale(
        self,
        model_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        unused_scale: Any,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """Unscale each model gradient into its master gradient. The two may be one tensor."""
        pairs = [
            pair for pair in zip(model_grads, master_grads, strict=True) if pair[0] is not None
        ]
        if pairs:
            grads, outs = zip(*pairs, strict=True)
            scale = self.value if scale_override is None else scale_override
            kernels.unscale(grads, outs, scale, self._flag_on(grads[0].device))

    def unscale_with_stashed(
        self,
        model_grads: Sequence[Tensor],
        stashed_master_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        scale_override: tuple[float, float, float] | None = None,
    ) -> None:
        """Like `unscale`, and add the stashed gradients.

        ``scale_override`` gives the scales of the model, the stashed and the resulting gradients.
        """
        if not model_grads:
            return
        new, stashed, out = scale_override or (self.value, 1.0, 1.0)
        olds = [old if stashed == out else old * (out / stashed) for old in stashed_master_grads]
        flag = self._flag_on(model_grads[0].device)
        kernels.unscale(model_grads, master_grads, new / out, flag, olds)

    def _flag_on(self, device: torch.device) -> Tensor | None:
        self.overflow = self.overflow.to(device, copy=True)  # a pending step may need the old flag
        return self.overflow if self.dynamic else None

    def __getstate__(self) -> dict[str, Any]:
        names = "_loss_scale _unskipped _scale_seq_len _min_loss_scale _max_loss_scale".split()
        fields = {name: getattr(self, name) for name in (*names, "_has_overflow", "dynamic")}
        return {**fields, "_scale_factor": self.factor}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Also loads scalers that apex pickled. Those of early releases lack a few fields."""
        super().__init__(
            checked_scale("The saved loss scale", saved["_loss_scale"]),
            dynamic=saved["dynamic"],
            factor=saved.get("_scale_factor", 2.0),
            window=saved.get("_scale_seq_len", 2000),
            minimum=saved.get("_min_loss_scale"),
            maximum=saved.get("_max_loss_scale", 2.0**24),
        )
        self.unskipped = saved["_unskipped"]
        self._has_overflow = saved.get("_has_overflow", False)


# FP16_Optimizer's state dict holds a LossScaler. That is only data, so let torch.load accept it.
torch.serialization.add_safe_globals([LossScaler])
