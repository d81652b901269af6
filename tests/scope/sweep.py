"""Every op of torch's own operator database, inside a model, at each half level, on both devices.

    python -m tests.virtual_gpu -m tests.scope.sweep [op ...]

prints each fault and the counts. ``test_sweep.py`` runs the same on fewer samples.
"""

import collections
import itertools
import sys
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from apex_compat import amp
from apex_compat._scope.sites import log

# Importing the operator database forbids setting backend flags, which later tests need to do.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True

DEVICES = ("cpu", "cuda")
LEVELS = {"O1": torch.float16, "O2": torch.float16, "O4": torch.bfloat16, "O5": torch.bfloat16}
#: Whether the floating operand at a position is half. The others are fp32.
MIXES = {
    "half": lambda position: True,
    "fp32": lambda position: False,
    "first half": lambda position: position == 0,
    "first fp32": lambda position: position > 0,
}
#: Operands this much larger take an exponential, a square and a sum out of the range of fp16.
FACTORS = (8.0, 256.0, 4096.0)
LEFT_OUT = {
    "half": "it is asked for fp16",
    "chalf": "it is asked for ComplexHalf",
    "_softmax_backward_data": "its samples name their operands' dtype, which the sweep changes",
    "torch.ops.aten._safe_softmax.default": "torch never calls it as its samples do",
}
#: Differences between the devices that are torch's own, and that we leave.
KNOWN = {
    # The CPU returns the mean and the deviation in half. Changing that would change O2's bits.
    ("native_layer_norm", "devices disagree"),
    # On the CPU, its backward refuses an fp32 bias that has no weight beside it.
    ("native_layer_norm", "crash"),
    # These follow each device's autocast, and differ only where the result itself overflows fp16.
    ("nn.functional.avg_pool3d", "devices disagree"),
    ("nn.functional.layer_norm", "devices disagree"),
    # Its samples use dropout, whose masks differ. Without it, the values agree.
    ("nn.functional.multi_head_attention_forward", "devices disagree"),
    # Its chunked form, new in torch 2.14, is outside autocast. It is repaired, with a warning.
    ("nn.functional.linear_cross_entropy", "fails first on CUDA"),
}
FAULTS = ("crash", "ComplexHalf", "fp16 at a bf16 level", "fails first on CUDA", "devices disagree")


class Outcome(NamedTuple):
    """``dtypes`` are those of the results, and ``used`` adds all that was saved for backward."""

    results: list
    used: set
    repaired: bool
    error: Exception | None

    @property
    def dtypes(self):
        return [result.dtype for result in self.results]


class Calls(nn.Module):
    """A model whose forward pass is the given function."""

    def forward(self, function):
        function()


class Case(NamedTuple):
    op: object
    function: object
    sample: object

    def operands(self, device, half, mix, factor):
        positions = itertools.count()

        def convert(value):
            if not isinstance(value, torch.Tensor):
                return device if isinstance(value, str) and value == "cpu" else value
            differentiable = value.requires_grad
            value = value.detach().to(device, copy=True)
            if value.dtype is torch.float32:
                value = (value * factor).to(half)  # each mix gets the same numbers
                value = value if MIXES[mix](next(positions)) else value.float()
            return value.requires_grad_().clone() if differentiable else value

        return tree_map(convert, (self.sample.input, self.sample.args, self.sample.kwargs))

    def run(self, device, level=None, mix="fp32", factor=1.0):
        """Forward and backward, inside a model at this level, or without amp."""
        first, args, kwargs = self.operands(device, LEVELS.get(level, torch.float16), mix, factor)
        results, used = [], set()

        def save(tensor):
            used.add(tensor.dtype)
            return tensor.detach()

        def forward():
            with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
                returned = tree_leaves(self.function(first, *args, **kwargs))
            results.extend(value for value in returned if isinstance(value, torch.Tensor))

        model = amp.initialize(Calls(), opt_level=level, verbosity=0) if level else Calls()
        error = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                model(forward)
                _backward(results)
            except Exception as raised:
                error = raised
        repaired = any("refused its dtypes" in str(warning.message) for warning in caught)
        _forget_repairs()
        return Outcome(results, used | {result.dtype for result in results}, repaired, error)

    def mixes(self):
        leaves = tree_leaves((self.sample.input, self.sample.args, self.sample.kwargs))
        floats = sum(getattr(leaf, "dtype", None) is torch.float32 for leaf in leaves)
        return list(MIXES)[: 4 if floats > 1 else 2] if floats else ["fp32"]

    def judge(self, level, mix):
        """A verdict, and for a fault what shows it."""
        cpu, cuda = outcomes = [self.run(device, level, mix) for device in DEVICES]
        for device, outcome in zip(DEVICES, outcomes, strict=True):
            if "does not fit the fp16 tensor" in str(outcome.error):
                return "in-place overflow refused", ""
            if outcome.error is not None:
                return "crash", f"{device}: {str(outcome.error).splitlines()[0][:160]}"
            if torch.complex32 in outcome.used:
                return "ComplexHalf", device
            if torch.float16 in outcome.used and LEVELS[level] is torch.bfloat16:
                return "fp16 at a bf16 level", device
        if cuda.repaired and not cpu.repaired:
            return "fails first on CUDA", ""
        if cpu.repaired:
            return "repaired on both" if cuda.repaired else "repaired on the CPU", ""
        if cpu.dtypes == cuda.dtypes:
            return "same dtypes", ""
        larger = ([self.run(d, level, mix, factor) for d in DEVICES] for factor in FACTORS)
        if all(_agree(*pair, LEVELS[level]) for pair in (outcomes, *larger)):
            return "other dtypes, same values", ""
        return "devices disagree", f"{cpu.dtypes} on the CPU, {cuda.dtypes} on CUDA"


def _backward(results):
    ends = [result for result in results if result.requires_grad]
    if ends:
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])


def _forget_repairs():
    """amp warns of each repair once."""
    log.repairs.clear()
    log.warned.clear()


def _agree(one, other, half):
    """Whether the results differ by no more than rounding to half, at the scale of each tensor."""
    for left, right in zip(one.results, other.results, strict=False):
        if left.shape != right.shape:  # scratch results, which each device sizes in its own way
            continue
        left, right = (tensor.detach().cpu().to(torch.complex128) for tensor in (left, right))
        finite = left[left.isfinite()].abs()
        allowed = 4 * torch.finfo(half).eps * (finite.max().item() if finite.numel() else 0)
        if not torch.allclose(left, right, rtol=0, atol=allowed, equal_nan=True):
            return False
    return True


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def operators():
    """Those that take fp32 on both devices."""
    takes_fp32 = (op for op in op_db if all(op.supports_dtype(torch.float32, d) for d in DEVICES))
    return [op for op in takes_fp32 if op.name not in LEFT_OUT]


def cases(op, limit):
    """Up to ``limit`` calls of the op, and of its in-place form, that run without amp."""
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
    samples = [s for s in itertools.islice(samples, 64) if _is_worth_trying(s)]
    for function in filter(None, (op.get_op(), op.get_inplace())):
        candidates = (Case(op, function, sample) for sample in _spread(samples, limit))
        valid = (c for c in candidates if all(c.run(d).error is None for d in DEVICES))
        yield from itertools.islice(valid, limit)


def _is_worth_trying(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return all(t.layout is torch.strided and 0 < t.numel() < 20_000 for t in tensors)


def _spread(samples, limit):
    """Evenly spaced ones first, from the end, where the samples with every option are."""
    stride = max(1, len(samples) // limit)
    return [sample for start in range(stride) for sample in samples[::-1][start::stride]]


def sweep(op, limit):
    """(verdict, description) for each case of this op at each level."""
    for case in cases(op, limit):
        for level, mix in itertools.product(LEVELS, case.mixes()):
            verdict, detail = case.judge(level, mix)
            verdict = "known difference" if (op.name, verdict) in KNOWN else verdict
            in_place = " in place" * (case.function is not op.get_op())
            yield verdict, f"{name_of(op)}{in_place} at {level}, {mix}: {verdict}. {detail}"


def main(names):
    warnings.simplefilter("ignore")
    counts, ops = collections.Counter(), collections.defaultdict(set)
    for op in operators():
        for verdict, description in sweep(op, limit=6) if not names or op.name in names else ():
            if verdict in FAULTS and name_of(op) not in ops[verdict]:
                print(description, flush=True)
            counts[verdict] += 1
            ops[verdict].add(name_of(op))
    for verdict, count in counts.most_common():
        listed = f": {' '.join(sorted(ops[verdict]))}" if len(ops[verdict]) < 100 else ""
        print(f"{verdict}: {count} calls of {len(ops[verdict])} ops{listed}")
    print(f"In all: {counts.total()} calls of {len(set().union(*ops.values()))} ops")
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
