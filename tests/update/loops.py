"""Seeded training loops, run on the package and on `rules`, which must agree bit for bit.

python -m tests.update.loops [COUNT [DEVICE]]
"""

import contextlib
import copy
import functools
import random
import sys
import warnings

import torch
from torch import nn

from apex_compat import amp as package
from apex_compat.optimizers import FusedAdagrad, FusedAdam, FusedSGD
from tests.conformance.support import INF, NAN, corrupted, grid, prepare
from tests.update import rules

OPTIMIZERS = [
    functools.partial(torch.optim.SGD, momentum=0.5, weight_decay=0.01),
    functools.partial(torch.optim.Adam, eps=0.01),
    functools.partial(FusedAdam, eps=0.01, weight_decay=0.01),
    functools.partial(FusedAdam, eps=0.01, materialize_master_grads=False),
    functools.partial(FusedSGD, momentum=0.5, materialize_master_grads=False),
    functools.partial(FusedAdagrad, eps=0.01, materialize_master_grads=False),
]
ROUNDS = 8


class Interrupted(Exception):
    pass


class Loop:
    """One script. Its choices follow from the seed alone, so both sides make the same ones."""

    def __init__(self, seed, amp, device):
        self.random = choice = random.Random(seed)
        self.amp, self.device, self.seen = amp, device, []
        self.options = {
            "opt_level": choice.choice(["O0", "O1", "O1", "O2", "O2", "O2", "O2", "O3", "O5"]),
            "loss_scale": choice.choice(["dynamic", "dynamic", "dynamic", 128.0]),
            "num_losses": choice.randint(1, 3),
            "max_loss_scale": 1024.0,
            "verbosity": 0,
        }
        self.norms = [choice.random() < 0.5 for _ in range(choice.randint(1, 3))]
        count = choice.randint(1, 3)
        # Which optimizer holds each layer: one may span models, and a model may have several.
        owners = [choice.randrange(count) for _ in range(3 * len(self.norms))]
        self.owners, self.makers = owners, [choice.choice(OPTIMIZERS) for _ in range(count)]
        self.build()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        near_growth = {"loss_scale": 256.0, "unskipped": 2000 - choice.randint(1, 6)}
        if self.options["loss_scale"] == "dynamic":
            amp.load_state_dict(dict.fromkeys(amp.state_dict(), near_growth))

    def build(self):
        self.models = []
        for seed, norm in enumerate(self.norms):
            middle = nn.BatchNorm1d(3) if norm else nn.Identity()
            layers = nn.Sequential(nn.Linear(3, 3), middle, nn.Linear(3, 3), nn.Tanh())
            self.models.append(prepare(layers, self.device, seed=seed))
        layers = [layer for model in self.models for layer in model[:3]]
        held = [[] for _ in self.makers]
        for layer, owner in zip(layers, self.owners, strict=True):
            held[owner] += layer.parameters()
        pairs = [(make, params) for make, params in zip(self.makers, held, strict=True) if params]
        self.optimizers = [make(params, lr=2.0**-7) for make, params in pairs]
        self.weights = [params for _, params in pairs]
        self.amp.initialize(self.models, self.optimizers, **self.options)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, items):
        return self.random.sample(list(items), self.random.randint(1, len(items)))

    def run(self):
        for _ in range(ROUNDS):
            self.one_round()
        self.see([model(grid((4, 3), 0, self.device)) for model in self.models])
        self.see([value for model in self.models for value in model.state_dict().values()])
        return self.seen

    def see(self, tensors):
        self.seen.append([tensor.detach().float().flatten().tolist() for tensor in tensors])

    def one_round(self):
        """Passes for some optimizers and their steps. Others' weights may get gradients too."""
        block, loss_id = (
            self.some(self.optimizers),
            self.random.randrange(self.options["num_losses"]),
        )
        self.zero(block)
        delayed = self.masters_edited = False
        with_closure = len(block) == 1 and self.chance(0.3)
        passes = self.random.randint(0 if with_closure else 1, 4)
        for _ in range(passes):
            # apex needs the passes of a delayed group to have one scale.
            loss_id = loss_id if delayed else self.random.randrange(self.options["num_losses"])
            given = block if delayed or self.chance(0.8) else block[:1]
            delayed = self.one_pass(given, block, loss_id)
            delayed = self.between(block, loss_id, delayed)
        if with_closure:
            closure = functools.partial(self.one_pass, block, block, loss_id, may_zero=not passes)
            block[0].step(torch.enable_grad()(lambda: closure()))
        else:
            for optimizer in self.random.sample(block, len(block)):
                self.step(optimizer)
        if self.masters_edited:  # a skipped step may leave it to the model's next call to show that
            self.call_models()
        self.see([p for optimizer in block for p in optimizer.param_groups[0]["params"]])
        scalers = self.amp.state_dict().values()
        if self.options["loss_scale"] == "dynamic":
            self.seen.append([dict(scaler) for scaler in scalers])
        if self.chance(0.15):
            self.resume()

    def zero(self, block, through_the_model=True):
        ways = [(), (True,), (False,), *["model", "model in place"] * through_the_model]
        how = self.random.choice(ways)
        for optimizer in block if isinstance(how, tuple) else ():
            optimizer.zero_grad(*how)
        for model in () if isinstance(how, tuple) else self.models:
            model.zero_grad(set_to_none=how == "model")

    def loss(self, others):
        """``others`` are the optimizers of this round that the pass must not reach."""
        x = grid((4, 3), self.random.randrange(9), self.device).requires_grad_()
        frozen = [p for other in others for p in self.weights[self.optimizers.index(other)]]
        loss = sum((model(x) - x.detach()).square().mean() for model in self.some(self.models))
        if self.chance(0.2):
            (slope,) = torch.autograd.grad(loss, x, retain_graph=True)
            self.see([slope])
        self.see([loss])
        return loss, [x, *(p for ps in self.weights for p in ps if all(p is not f for f in frozen))]

    def one_pass(self, given, block, loss_id, may_zero=True):
        """Returns whether the model is left with scaled gradients."""
        delay = self.chance(0.25) and len(given) == len(block)
        options = {"delay_unscale": delay, "delay_overflow_check": self.chance(0.15)}
        fault = None
        if self.options["loss_scale"] == "dynamic" and self.chance(0.15):
            weights = self.weights[self.optimizers.index(self.random.choice(given))]
            fault = self.random.choice(weights), self.random.choice([INF, NAN])
        for trouble in [self.random.choice(["before", "after"])] * self.chance(0.1) + [None]:
            with self.perturbed(), corrupted(fault), contextlib.suppress(Interrupted):
                loss, inputs = self.loss([each for each in block if each not in given])
                with self.amp.scale_loss(loss, given, loss_id=loss_id, **options) as scaled:
                    if trouble is None and may_zero and self.chance(0.1):
                        for optimizer in given:
                            optimizer.zero_grad()
                    if trouble != "before":
                        scaled.backward(inputs=inputs)
                    if trouble is not None:
                        raise Interrupted
        return delay

    @contextlib.contextmanager
    def perturbed(self):
        """Sometimes, a weight is changed for one pass and then put back."""
        weight = self.random.choice(self.random.choice(self.weights))
        how = self.random.choice(["rebound", "in place", None, None, None, None])
        how = None if self.masters_edited else how  # the weight's edit would hide the master's
        backup = weight.data.clone()
        if how == "rebound":
            weight.data = weight.data + 0.125
        elif how == "in place":
            weight.data.add_(0.125)
        if how is not None and self.chance(0.5):
            self.look(self.random.choice(self.optimizers))
        yield
        if how == "rebound":
            weight.data = backup
        elif how == "in place":
            weight.data.copy_(backup)

    def look(self, optimizer):
        self.see(self.amp.master_params(optimizer))
        optimizer.state_dict()

    def between(self, block, loss_id, delayed):
        """What scripts do between passes. Returns as `one_pass` does."""
        optimizer, action = self.random.choice(block), self.random.randrange(12)
        if action == 0 and not delayed:
            for param in self.amp.master_params(optimizer):
                if param.grad is not None:
                    param.grad.clamp_(-0.03, 0.03)
        elif action == 1:
            self.random.choice(self.random.choice(self.weights)).data.clamp_(-0.125, 0.125)
        elif action == 2:
            self.random.choice(list(self.amp.master_params(optimizer))).data.mul_(0.96875)
            self.masters_edited = True
        elif action == 3:
            self.look(optimizer)
        elif action == 4:  # the batch is dropped, and another takes its place
            # Without master gradients the model's are the only ones, so zeroing those differs.
            self.zero(block, all(getattr(o, "materialize_master_grads", True) for o in block))
            return self.one_pass(block, block, loss_id)
        return delayed

    def step(self, optimizer):
        if self.chance(0.1):  # an edit that amp is not told of
            self.random.choice(optimizer.param_groups[0]["params"]).data.mul_(0.96875)
            self.masters_edited = True
        optimizer.step()

    def call_models(self):
        for optimizer in self.optimizers:
            list(self.amp.master_params(optimizer))
        self.see([model(grid((4, 3), 0, self.device)) for model in self.models])

    def resume(self):
        """The package goes on from its checkpoint. The rules just go on, less the gradients."""
        self.call_models()
        order = self.random.random()
        if self.amp is package:
            holders = [*self.models, *self.optimizers, package]
            saved = copy.deepcopy([holder.state_dict() for holder in holders])
            self.build()
            loads = list(zip([*self.models, *self.optimizers, package], saved, strict=True))
            for holder, state in random.Random(order).sample(loads, len(loads)):
                holder.load_state_dict(state)
        for model in self.models:
            model.zero_grad()


def first_difference(seed, device="cpu"):
    """None, or where the package first departs from the rules."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = Loop(seed, package, device).run()
    expected = Loop(seed, rules.Amp(), device).run()
    pairs = enumerate(zip(ours, expected, strict=True))
    return next((f"seed {seed}, at {i}: {a} for {b}" for i, (a, b) in pairs if a != b), None)


if __name__ == "__main__":
    count, *device = sys.argv[1:] or ["5000"]
    torch.set_num_threads(1)
    found = (first_difference(seed, *device) for seed in range(int(count)))
    differences = [print(difference[:400], flush=True) for difference in found if difference]
    print(f"{len(differences)} of {count} loops differ")
    sys.exit(bool(differences))
