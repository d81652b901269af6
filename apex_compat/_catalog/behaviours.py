"""Calls that worked in apex's day and now raise, or now give another value."""

from typing import NamedTuple

__all__ = ["CHANGES", "CURES", "KEYWORDS", "Change", "Cure", "Keyword"]


class Cure(NamedTuple):
    """A call that now raises. ``run`` makes it work again."""

    what: str
    #: The edit that makes the cure unnecessary.
    fix: str
    #: As ``module.name`` in ``apex_compat._legacy.cures``. With an ``error``, it is called in place
    #: of a target that has raised it. Without, it makes its own patches when torch is imported.
    function: str
    error: str = ""
    targets: tuple[str, ...] = ()
    #: By which ``doctor`` spots a likely use. Most uses cannot be told from the source.
    pattern: str = ""
    #: Libraries catch some of these errors on purpose, and must go on getting them.
    in_packages: bool = True


class Keyword(NamedTuple):
    """A keyword argument that was renamed, or with no ``new`` one that only printed."""

    targets: tuple[str, ...]
    old: str
    new: str = ""

    @property
    def fix(self) -> str:
        return f"write {self.new}=" if self.new else "drop it"


class Change(NamedTuple):
    """A call that now gives another value. ``run --as-torch`` gives the old one."""

    what: str
    #: The last release with the old value.
    until: tuple[int, int]
    #: In ``apex_compat._legacy.old_values``. It is called with the target and its arguments.
    function: str
    targets: tuple[str, ...]
    pattern: str = ""
    #: Whether it also counts when one of torch's layers makes the call for the user's code.
    through_torch: bool = False


def _in(owner: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names.split())


_T, _F = "torch.Tensor", "torch.nn.functional"
_NO_CAST = "can't be cast to the desired output type"
_TRANSFORMS = "torchvision.transforms"

CURES = (
    Cure(
        "`1 - mask` on a bool tensor",
        "write ~mask",
        "tensors.subtract_mask",
        "Subtraction.* bool tensor",
        _in(_T, "__rsub__"),
        r"\b1(\.0?)?\s*-\s*\([^()]*(==|!=|<|>)",
    ),
    Cure(
        "a uint8 mask, also in an installed package",
        "call .bool() where the mask is made",
        "tensors.byte_mask",
        "only supports boolean masks|expected (BoolTensor|mask dtype to be Bool)",
        _in(_T, "__setitem__ masked_fill masked_fill_ masked_scatter_ masked_select"),
    ),
    Cure(
        "`clamp_` of an integer tensor by a float",
        "make the bounds integers",
        "tensors.clamp_integers",
        _NO_CAST,
        _in(_T, "clamp_ clamp_max_ clamp_min_"),
    ),
    Cure(
        "`/=` and `div_` of integers",
        'use div_(n, rounding_mode="trunc")',
        "tensors.divide_integers",
        _NO_CAST,
        _in(_T, "__itruediv__ div_"),
    ),
    Cure(
        "an in-place edit of a parameter's view or slice",
        "make it under torch.no_grad()",
        "tensors.edit_view",
        "a view of a leaf Variable",
        _in(_T, "__iadd__ __imul__ __isub__ __itruediv__ __setitem__ add_ clamp_ copy_ div_")
        + _in(_T, "fill_ masked_fill_ mul_ neg_ normal_ sub_ uniform_ zero_"),
    ),
    Cure(
        "a write to a CPU tensor at GPU indices",
        "move the indices with .cpu()",
        "devices.write_at_gpu_indices",
        "indices should be either on cpu",
        _in(_T, "__setitem__"),
    ),
    Cure("a CPU tensor indexed by a GPU tensor", "move the index with .cpu()", "devices.indexing"),
    Cure(
        "`pack_padded_sequence` with lengths on the GPU",
        "pass lengths.cpu()",
        "devices.pack_with_gpu_lengths",
        "'lengths' argument should be a 1D CPU",
        ("torch.nn.utils.rnn.pack_padded_sequence",),
    ),
    Cure(
        "`next(self.parameters())` in a DataParallel replica",
        "take the dtype and device from an input",
        "devices.replica_parameters",
        pattern=r"next\(\s*self\.parameters\(\)",
    ),
    Cure(
        "an integer target in binary cross entropy, as `torch.full(shape, 1)` now makes",
        "make the target float: an integer tensor drops the fraction of a label such as 0.9",
        "losses.integer_target",
        f"Found dtype (Long|Int) but expected|{_NO_CAST}|expected scalar type",
        _in(_F, "binary_cross_entropy binary_cross_entropy_with_logits"),
    ),
    Cure(
        "`(N, 1)` against `(N,)` in binary cross entropy",
        "give the target the input's shape",
        "losses.squeezed_target",
        "different to the input size",
        _in(_F, "binary_cross_entropy"),
    ),
    Cure(
        "`torch.fft(...)` as a function",
        "use torch.fft.fftn on a complex tensor",
        "signals.fft_function",
        pattern=r"torch\.fft\(",
    ),
    Cure(
        "`stft` without `return_complex`",
        "pass return_complex=True, and take torch.view_as_real of the result",
        "signals.real_stft",
        "stft requires the return_complex",
        ("torch.stft",),
    ),
    Cure(
        "`istft` of real pairs",
        "pass torch.view_as_complex of them",
        "signals.real_istft",
        "istft requires a complex",
        ("torch.istft",),
    ),
    Cure(
        "an optimizer that skips `Optimizer.__init__`",
        "call super().__init__(params, defaults)",
        "classes.optimizer_without_init",
    ),
    Cure(
        "an instance of `autograd.Function` with ordinary methods",
        "make forward and backward static, and call .apply",
        "classes.function_instances",
    ),
    Cure(
        "`_ConvNd.__init__` without `padding_mode`",
        'pass "zeros"',
        "classes.zero_padding",
        "required positional argument: 'padding_mode'",
        ("torch.nn.modules.conv._ConvNd.__init__",),
    ),
    Cure(
        "`prefetch_factor` with no workers",
        "pass None",
        "classes.no_prefetch",
        "prefetch_factor option could only",
        ("torch.utils.data.DataLoader.__init__",),
    ),
    Cure(
        "an integer among Adam's `betas`",
        "write it as a float",
        "classes.float_betas",
        "betas must be either both floats",
        _in("torch.optim", "Adam.__init__ Adamax.__init__ NAdam.__init__ RAdam.__init__"),
    ),
    Cure(
        "a port above 65535, which wrapped around",
        "use a port below 65536",
        "ports.wrapped_port",
        "(?i)port.*(65535|out of range)",
        ("torch.distributed.init_process_group",),
        r"MASTER_PORT.*\b(6[6-9]\d{3}|[7-9]\d{4}|\d{6})\b",
    ),
    Cure(
        "an array of ragged rows",
        "pass dtype=object",
        "arrays.ragged",
        "inhomogeneous shape",
        _in("numpy", "array asarray"),
        in_packages=False,
    ),
    Cure(
        "`np.array(copy=False)` where a copy is needed",
        "use numpy.asarray",
        "arrays.copy_if_needed",
        "Unable to avoid copy",
        ("numpy.array",),
        r"\.array\(.*copy\s*=\s*False",
        in_packages=False,
    ),
    Cure(
        "`np.linspace` with a float count",
        "pass int(count)",
        "arrays.float_count",
        "cannot be interpreted as an integer",
        _in("numpy", "linspace logspace"),
    ),
    Cure(
        "stacking a generator",
        "pass a list",
        "arrays.stack_generator",
        "arrays to stack must be passed as a",
        _in("numpy", "column_stack dstack hstack stack vstack"),
    ),
    Cure(
        "`np.fromstring` of bytes",
        "use numpy.frombuffer(...).copy()",
        "arrays.from_bytes",
        "binary mode of fromstring",
        ("numpy.fromstring",),
        r"\b(np|numpy)\.fromstring\((?!.*sep)",
    ),
    Cure(
        "`random.sample` of a set",
        "pass a list",
        "randomness.sample_set",
        "Population must be a sequence",
        _in("random", "sample Random.sample"),
    ),
    Cure(
        "`random.seed` of a numpy integer",
        "pass int(seed)",
        "randomness.seed_with_hash",
        "only supported seed types",
        _in("random", "seed Random.seed"),
    ),
    Cure(
        "`random.randint` with whole floats",
        "pass integers",
        "randomness.whole_floats",
        "cannot be interpreted as an integer",
        _in("random", "randint Random.randint Random.randrange"),
    ),
)

_SCHEDULERS = """
    CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LRScheduler LambdaLR
    MultiStepLR MultiplicativeLR OneCycleLR ReduceLROnPlateau StepLR
"""
_AFFINE = _in(_TRANSFORMS, "RandomAffine.__init__ functional.affine")
_ROTATION = _in(_TRANSFORMS, "RandomRotation.__init__ functional.rotate")

KEYWORDS = (
    Keyword(
        tuple(f"torch.optim.lr_scheduler.{s}.__init__" for s in _SCHEDULERS.split()), "verbose"
    ),
    Keyword(("torch.nn.ParameterList.__init__",), "parameters", "values"),
    Keyword(_AFFINE + _ROTATION, "resample", "interpolation"),
    Keyword(_AFFINE, "fillcolor", "fill"),
    Keyword(("torchvision.utils.make_grid",), "range", "value_range"),
    Keyword(("torchvision.datasets.folder.make_dataset",), "dir", "directory"),
    Keyword(("torchvision.ops.misc.FrozenBatchNorm2d.__init__",), "n", "num_features"),
    Keyword(
        _in("numpy", "nanpercentile nanquantile percentile quantile"), "interpolation", "method"
    ),
)

CHANGES = (
    Change("`~` on uint8 is a logical not", (1, 1), "logical_not", _in(_T, "__invert__")),
    Change(
        "`+` adds two masks as integers",
        (1, 1),
        "add_masks",
        (*_in(_T, "__add__ __iadd__ add"), "torch.add"),
    ),
    Change(
        "`+`, `-`, `*` and `/` of an integer tensor and a float truncate the float",
        (1, 2),
        "truncate_operand",
        _in(_T, "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__")
        + _in(_T, "__iadd__ __isub__ __imul__ __itruediv__ add sub mul div add_ sub_ mul_ div_")
        + _in("torch", "add sub mul div"),
    ),
    Change(
        "`grid_sample` and `affine_grid` align corners",
        (1, 3),
        "align_corners",
        _in(_F, "affine_grid grid_sample"),
        r"\b(affine_grid|grid_sample)\((?!.*align_corners)",
    ),
    Change(
        "a loop over a DataParallel replica's parameters finds them",
        (1, 4),
        "replica_parameters",
        ("torch.nn.Module.named_parameters",),
        through_torch=True,
    ),
    Change(
        "a numpy integer as the divisor counts as a float",
        (1, 4),
        "numpy_divisor",
        (*_in(_T, "__truediv__ div"), "torch.div"),
    ),
    Change(
        "`/` and `div` of integers truncate",
        (1, 5),
        "divide",
        (*_in(_T, "__truediv__ div"), "torch.div"),
        # What is named like an index, or comes second out of topk.
        r"\w(_ids?|_?idx|_ix|_?indices|_?index|_?inds)\s*/[^/]|torch\.div\(.*\bout="
        r"|,\s*(\w+)\s*=.*\b(topk|sort)\((?s:.{0,600}?)\b\2\s*/(?!/)",
    ),
    Change(
        "`torch.full` with an integer gives floats",
        (1, 5),
        "full",
        ("torch.full",),
        r"torch\.full\((?!.*(dtype|\d\.|e-?\d|inf|nan|float))",
    ),
    Change(
        "`interpolate` works out its scale from the rounded output size",
        (1, 5),
        "interpolate",
        _in(_F, "interpolate"),
        through_torch=True,
    ),
    Change(
        "an integer divided by an integer tensor truncates", (1, 6), "over", _in(_T, "__rtruediv__")
    ),
    Change(
        "`cross_entropy` and `nll_loss` are 0, not NaN, when every target is ignored",
        (1, 10),
        "all_ignored",
        _in(_F, "cross_entropy nll_loss"),
        through_torch=True,
    ),
    Change(
        "`clamp` of an integer tensor keeps its dtype",
        (1, 11),
        "clamp",
        _in(_T, "clamp clamp_max clamp_min") + _in("torch", "clamp clamp_max clamp_min"),
    ),
    Change(
        "`//` and `floor_divide` round toward zero",
        (1, 12),
        "floor_divide",
        (*_in(_T, "__floordiv__ floor_divide"), "torch.floor_divide"),
    ),
    Change("`//=` rounds toward zero", (1, 12), "floor_divide_", _in(_T, "__ifloordiv__")),
    Change(
        "a number `//` a tensor rounds toward zero", (1, 12), "floor_over", _in(_T, "__rfloordiv__")
    ),
    Change(
        "`zero_grad()` leaves zeros, so that momentum and decay still move unused parameters",
        (1, 13),
        "zero_grad",
        ("torch.nn.Module.zero_grad", "torch.optim.Optimizer.zero_grad"),
        through_torch=True,
    ),
)
