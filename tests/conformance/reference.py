"""apex.amp at O0, O2 and O3, stated in plain torch. It shares no code with the package.

The recordings hold it to apex. The package is then held to it bit for bit, on any machine.
"""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn

_OPTIONS = ("cast_model_type", "keep_batchnorm_fp32", "master_weights", "loss_scale")
_LEVELS = {
    "O0": (torch.float32, False, False, 1.0),
    "O2": (torch.float16, True, True, "dynamic"),
    "O3": (torch.float16, False, False, 1.0),
}


@dataclass
class Scaler:
    dynamic: bool
    loss_scale: float
    lowest: float
    highest: float
    unskipped: int = 0

    def update(self, overflow):
        self.unskipped += 1
        if overflow:
            self.loss_scale, self.unskipped = max(self.loss_scale / 2, self.lowest), 0
        elif self.dynamic and self.unskipped == 2000:
            self.loss_scale, self.unskipped = min(self.loss_scale * 2, self.highest), 0


class Managed:
    """What apex adds to an optimizer."""

    def __init__(self, optimizer, use_masters, report_skip):
        self.optimizer, self.use_masters, self.report_skip = optimizer, use_masters, report_skip
        self.weights = {}  # of each master
        self.earlier = None  # the gradients that were set aside, while the model's are scaled
        self.skip_for = None  # the loss whose overflow cancels the next step
        self._step, self._zero_grad = optimizer.step, optimizer.zero_grad
        optimizer.step, optimizer.zero_grad = _method(optimizer, self.step), self.zero_grad
        optimizer.managed = self

    def params(self):
        """Masters take their weights' places at first use, and start from the rounded values."""
        for group in self.optimizer.param_groups if self.use_masters else ():
            for index, weight in enumerate(group["params"]):
                if weight.dtype in (torch.float16, torch.bfloat16) and weight.requires_grad:
                    group["params"][index] = weight.detach().float().requires_grad_()
                    self.weights[group["params"][index]] = weight
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def set_gradients_aside(self):
        if self.earlier is None:
            self.earlier = {param: param.grad for param in self.params()}
            for param in self.earlier:
                self.weights.get(param, param).grad = None

    def unscale(self, scale):
        """Add this pass's gradients to the earlier ones. Returns whether all are finite."""
        finite = True
        for param, earlier in self.earlier.items():
            new = self.weights.get(param, param).grad
            if new is None:
                param.grad = earlier
                continue
            finite &= bool(new.isfinite().all())
            total = new.float() * (1 / scale)
            param.grad = (total if earlier is None else total + earlier.float()).to(param.dtype)
        self.earlier = None
        return finite

    def step(self):
        if self.skip_for is None:
            self._step()
            for master, weight in self.weights.items():
                weight.data.copy_(master.detach())
        else:
            self.report_skip(self.skip_for)
        self.skip_for = None
        for master in self.weights:
            master.grad = None

    def zero_grad(self):
        if not self.use_masters:
            return self._zero_grad()
        for param in self.params():
            if (grad := self.weights.get(param, param).grad) is not None:
                grad.zero_()
            if param in self.weights:
                param.grad = None
        return None


class Amp:
    """Takes the place of the module ``apex.amp``."""

    def initialize(self, models, optimizers, opt_level, **options):
        self.verbosity = options.get("verbosity", 1)
        chosen = dict(zip(_OPTIONS, _LEVELS[opt_level], strict=True)) | options
        for model in _listed(models):
            cast(model, chosen["cast_model_type"], chosen["keep_batchnorm_fp32"] in (True, "True"))
        for optimizer in _listed(optimizers):
            Managed(optimizer, chosen["master_weights"], self._report_skip)
        dynamic = chosen["loss_scale"] == "dynamic"
        limits = options.get("min_loss_scale", 0.0), options.get("max_loss_scale", 2.0**24)
        first = min(2.0**16, limits[1]) if dynamic else float(chosen["loss_scale"])
        self.scalers = [Scaler(dynamic, first, *limits) for _ in range(chosen.get("num_losses", 1))]
        return models, optimizers

    @contextlib.contextmanager
    def scale_loss(
        self, loss, optimizers, loss_id=0, delay_unscale=False, delay_overflow_check=False
    ):
        managed, scaler = [each.managed for each in _listed(optimizers)], self.scalers[loss_id]
        if not scaler.dynamic and scaler.loss_scale == 1 and not managed[0].use_masters:
            yield loss.float()
            return
        for each in managed:
            each.set_gradients_aside()
        yield loss.float() * scaler.loss_scale
        if delay_unscale:
            return
        finite = [each.unscale(scaler.loss_scale) for each in managed]
        overflow = scaler.dynamic and not all(finite)
        if not delay_overflow_check:
            scaler.update(overflow)
            for each in managed:
                each.skip_for = loss_id if overflow and each.skip_for is None else each.skip_for

    def master_params(self, optimizer):
        return (param for group in optimizer.param_groups for param in group["params"])

    def state_dict(self):
        return {
            f"loss_scaler{index}": {"loss_scale": scaler.loss_scale, "unskipped": scaler.unskipped}
            for index, scaler in enumerate(self.scalers)
        }

    def load_state_dict(self, saved):
        for scaler, entry in zip(self.scalers, saved.values(), strict=True):
            vars(scaler).update(entry)

    def _report_skip(self, loss_id):
        if self.verbosity:
            scale = self.scalers[loss_id].loss_scale
            print(
                f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to "
                f"{scale}"
            )


def _listed(value):
    return value if isinstance(value, list) else [value]


def _method(optimizer, function):
    """LR schedulers need ``step`` to be bound to the optimizer."""
    return (lambda _, *arguments: function(*arguments)).__get__(optimizer)


def _to(value, dtype):
    if isinstance(value, tuple):
        return tuple(_to(item, dtype) for item in value)
    return value.to(dtype) if value.is_floating_point() else value


def cast(model, dtype, keep_batchnorm):
    for module in model.modules():
        if not (keep_batchnorm and isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d))):
            module._apply(lambda tensor: _to(tensor, dtype), recurse=False)
    forward = model.forward
    model.forward = lambda *inputs: _to(forward(*_to(inputs, dtype)), torch.float32)
    save = model.state_dict
    model.state_dict = lambda: {key: _to(value, torch.float32) for key, value in save().items()}
