"""apex's rules in plain torch, with the differences that docs/migration.md lists.

It extends the statement of apex that the recordings check. It shares no code with the package, and
where that uses fingerprints and flags on the device, this keeps copies and reads values.
"""

import contextlib
from dataclasses import dataclass

import torch

from tests.conformance import reference


@dataclass
class Pass:
    scaler: reference.Scaler
    overflow: bool
    counted: bool = False


class Managed(reference.Managed):
    def __init__(self, optimizer, use_masters):
        super().__init__(optimizer, use_masters, report_skip=lambda loss_id: None)
        self.agreed = {}  # each half weight as it was when it last equalled its rounded master
        self.passes, self.delayed, self.had_gradients = [], None, False

    def params(self):
        params = super().params()
        for master, weight in self.weights.items():
            self.agreed.setdefault(master, weight.detach().clone())
        return params

    def in_model(self):
        return [self.weights.get(param, param) for param in self.params()]

    def show_master_edits(self, model):
        for master, weight in self.weights.items():
            if any(weight is p for p in model.parameters()) and weight.equal(self.agreed[master]):
                self.agreed[master] = weight.data.copy_(master.detach()).clone()

    def adopt_weight_edits(self):
        for master, weight in self.weights.items():
            if not weight.equal(self.agreed[master]):
                rounds_to_it = master.to(weight.dtype) == weight
                master.data = torch.where(rounds_to_it, master.data, weight.data.float())
            self.agreed[master] = weight.detach().clone()

    def begin(self):
        """Returns a function that goes back to this moment."""
        has_gradients = any(param.grad is not None for param in self.in_model())
        zeroed = self.had_gradients and not has_gradients and not self.delayed
        if zeroed and (not self.weights or self.overflowed()):
            self.forget()
        kept = self.in_model() if self.delayed else self.params()
        grads = [None if param.grad is None else param.grad.clone() for param in kept]
        if self.delayed:  # the model holds all but the masters' totals
            self.earlier = {p: p.grad if p in self.weights else None for p in self.params()}
        self.set_gradients_aside()

        def undo():
            for param in self.in_model():
                param.grad = None
            for param, grad in zip(kept, grads, strict=True):
                param.grad = grad
            self.earlier, self.had_gradients = None, self.any_gradient()

        return undo

    def delay(self, block, scaler):
        for param, earlier in self.earlier.items():
            if earlier is not None and param not in self.weights:
                new = 0 if param.grad is None else param.grad.float()
                param.grad = (earlier.float() * scaler.loss_scale + new).to(param.dtype)
        self.earlier, self.delayed = None, (block, scaler)

    def any_gradient(self):
        return any(param.grad is not None for param in self.in_model())

    def overflowed(self):
        return any(each.overflow for each in self.passes)

    def step(self, closure=None):
        self.adopt_weight_edits()
        if closure is not None:
            closure()
        if self.delayed:
            block, scaler = self.delayed
            for each in (block := [each for each in block if each.delayed]):
                each.begin()
            _unscale(block, scaler)
        _count(self.passes)
        self.skip_for = 0 if self.overflowed() else None
        super().step()
        self.agreed = {master: weight.detach().clone() for master, weight in self.weights.items()}
        self.forget()

    def zero_grad(self, set_to_none=None):
        if not self.use_masters:
            self._zero_grad(*[set_to_none] * (set_to_none is not None))
        for param in self.params() if self.use_masters else ():
            weight = self.weights.get(param, param)
            if set_to_none or (set_to_none is None and param in self.weights):
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.zero_()
        if self.earlier is not None:
            self.earlier = dict.fromkeys(self.earlier)
        self.forget()

    def forget(self):
        self.passes, self.delayed, self.had_gradients = [], None, False
        for master in self.weights:
            master.grad = None


def _unscale(block, scaler):
    finite = [each.unscale(scaler.loss_scale) for each in block]
    this = Pass(scaler, scaler.dynamic and not all(finite))
    for each in block:
        each.passes += [this] * scaler.dynamic
        each.delayed, each.had_gradients = None, each.any_gradient()


def _count(passes):
    """The passes that have not moved their scale yet move it once."""
    fresh = [each for each in passes if not each.counted]
    for scaler in {id(each.scaler): each.scaler for each in fresh}.values():
        scaler.update(any(each.overflow for each in fresh if each.scaler is scaler))
    for each in fresh:
        each.counted = True


class Amp(reference.Amp):
    def initialize(self, models, optimizers, opt_level, loss_scale, num_losses, **options):
        half = torch.bfloat16 if opt_level == "O5" else torch.float16
        managed = [Managed(optimizer, opt_level in ("O2", "O5")) for optimizer in optimizers]
        for model in models:
            if opt_level == "O1":
                model.forward = _under_autocast(model.forward, next(model.parameters()).device.type)
            elif opt_level != "O0":
                reference.cast(model, half, keep_batchnorm=opt_level != "O3")
            model.register_forward_pre_hook(
                lambda model, _: [each.show_master_edits(model) for each in managed] and None
            )
        dynamic, highest = loss_scale == "dynamic", options["max_loss_scale"]
        first = highest if dynamic else loss_scale
        self.scalers = [reference.Scaler(dynamic, first, 0.0, highest) for _ in range(num_losses)]

    @contextlib.contextmanager
    def scale_loss(self, loss, optimizers, loss_id, delay_unscale, delay_overflow_check):
        block, scaler = [each.managed for each in optimizers], self.scalers[loss_id]
        undos = [each.begin() for each in block]
        try:
            yield loss.float() * scaler.loss_scale
        except BaseException:
            for undo in undos:
                undo()
            raise
        if delay_unscale:
            for each in block:
                each.delay(block, scaler)
            return
        _unscale(block, scaler)
        if not delay_overflow_check:
            _count([p for each in block for p in each.passes if p.scaler is scaler])

    def master_params(self, optimizer):
        return optimizer.managed.params()


def _under_autocast(forward, device_type):
    def run(x):
        with torch.autocast(device_type, torch.float16, cache_enabled=False):
            return forward(x).float()

    return run
