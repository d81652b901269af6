"""What ``run`` does not restore, and what it says when a script dies of it."""

from typing import NamedTuple

__all__ = ["ERRORS", "NAMES", "Error"]


class Error(NamedTuple):
    """An error of Python's, numpy's or torch's. docs/migration.md lists them."""

    #: Words of the error, as the docs quote them.
    text: str
    cause: str
    fix: str
    #: What the error's text must match, if not just those words.
    matches: str = ""
    #: By which ``doctor`` spots it in the source.
    pattern: str = ""
    #: Whether the fix is ``--as-torch``, and so says nothing to someone who has passed it.
    as_torch: bool = False


def _each(owner: str, names: str, advice: str) -> dict[str, str]:
    return {f"{owner}.{name}": advice for name in names.split()}


_DDP = "torch.nn.parallel.DistributedDataParallel"
_MULTIGPU = "all_gather all_reduce broadcast reduce reduce_scatter"
_VIDEO = "use the torchcodec or av package"

#: A module, ``module.name``, ``module.Class.member`` or ``callable(keyword=)``, with the edit.
NAMES: dict[str, str] = {
    "cgi": "use html.escape, or email.message",
    "distutils.core": "use setuptools",
    "distutils.extension": "use setuptools",
    "distutils.sysconfig": "use sysconfig",
    "inspect.formatargspec": "use str(inspect.signature(f))",
    **_each(
        "numpy",
        "fv ipmt irr mirr nper npv pmt ppmt pv rate",
        "it moved to the numpy-financial package",
    ),
    **_each("numpy", "mafromtxt ndfromtxt recfromcsv recfromtxt", "use numpy.genfromtxt"),
    **_each("numpy", "issctype maximum_sctype obj2sctype sctype2char", "use numpy.dtype(x)"),
    **_each("numpy", "histogram(normed=) histogram2d(normed=)", "write density="),
    **_each("numpy", "corrcoef(bias=) corrcoef(ddof=) save(fix_imports=)", "drop it"),
    "numpy.MachAr": "use numpy.finfo",
    "numpy.compat": "use the builtins, such as int for long",
    "numpy.core.umath_tests": "write inner1d(a, b) as (a * b).sum(-1)",
    "numpy.deprecate": "use warnings.warn",
    "numpy.find_common_type": "use numpy.result_type",
    "numpy.histogramdd(normed=)": "write density=",
    "numpy.issubclass_": "use issubclass",
    "numpy.linalg.matrix_rank(M=)": "pass it by position",
    "numpy.loads": "use pickle.loads",
    "numpy.nbytes": "use numpy.dtype(x).itemsize",
    "numpy.ndarray.itemset": "write a[index] = value",
    "numpy.ndarray.newbyteorder": "use a.view(a.dtype.newbyteorder())",
    "numpy.ndarray.ptp": "use numpy.ptp(a)",
    "numpy.ndarray.tostring": "use tobytes()",
    "numpy.reshape(newshape=)": "pass it by position",
    "numpy.safe_eval": "use ast.literal_eval",
    "numpy.set_string_function": "use numpy.set_printoptions(formatter=...)",
    "torch.Assert": "use assert, or torch._assert in traced code",
    **_each(
        "torch.Tensor",
        "align_as align_to has_names names refine_names rename rename_ unflatten(namedshape=)",
        "named tensors are gone, so use positions",
    ),
    "torch.align_tensors": "named tensors are gone, so use positions",
    "torch._thnn": "use the functions of torch.nn.functional",
    "torch._np": "import numpy",
    "torch._six.raise_from": "write `raise error from cause`",
    "torch.autograd.gradcheck(check_sparse_nnz=)": "write masked=",
    "torch.autograd.profiler.profile(use_cuda=)": 'write use_device="cuda"',
    "torch.cuda.profiler.init": "drop the call, and start the profiler from outside",
    **{
        f"torch.distributed.{name}_multigpu": f"run one process for each GPU, and use {name}"
        for name in _MULTIGPU.split()
    },
    "torch.distributed.Backend.TCP": 'use "gloo"',
    "torch.distributed.distributed_c10d._default_pg": "use torch.distributed.group.WORLD",
    "torch.distributed.deprecated": "use torch.distributed",
    "torch.einsum(equation=)": "pass it by position",
    **_each("torch.functional", "isinf lu_unpack", "take it from torch"),
    "torch.hub.hub_dir": "use torch.hub.get_dir()",
    "torch.legacy": "it went in torch 1.0, so port the model to torch.nn",
    **_each(
        "torch.nn",
        "AdaptiveLogSoftmaxWithLoss.forward(input=) AdaptiveLogSoftmaxWithLoss.forward(target=) "
        "ParameterList.append(parameter=) ParameterList.extend(parameters=)",
        "pass it by position",
    ),
    **_each("torch.nn.RNNCellBase", "check_forward_hidden check_forward_input", "drop the call"),
    "torch.nn.functional._pad": "use F.pad",
    "torch.nn.functional._smooth_l1_loss": 'use F.smooth_l1_loss(x, y, reduction="none")',
    "torch.nn.grad._grad_input_padding": "use torch.nn.grad.conv2d_input",
    **_each(
        _DDP,
        "_sync_params _sync_params_and_buffers parallel_apply",
        "let the subclass call super().forward(), which broadcasts the buffers",
    ),
    f"{_DDP}._register_comm_hook": "use register_comm_hook",
    "torch.optim.functional": "use torch.optim.adam.adam and its siblings",
    **_each(
        "torch.optim.lr_scheduler", "CyclicLR._format_param OneCycleLR._format_param", "copy it"
    ),
    **_each(
        "torch.utils.cpp_extension",
        "include_paths(cuda=) library_paths(cuda=)",
        'pass "cuda" by position',
    ),
    "torch.utils.data.Sampler(data_source=)": "drop it: it was never used",
    "torch.utils.ffi": "port the extension to torch.utils.cpp_extension",
    "torch.utils.serialization.load_lua": "use the torchfile package",
    **_each("torch.onnx", "_export export_to_pretty_string set_training", "use torch.onnx.export"),
    "torchvision.datasets.Kinetics400": 'use Kinetics(..., num_classes="400")',
    "torchvision.datasets.DatasetFolder._find_classes": "use find_classes",
    "torchvision.datasets.kinetics.Kinetics400": 'use Kinetics(..., num_classes="400")',
    "torchvision.datasets.voc.download_extract": "use utils.download_and_extract_archive",
    **_each(
        "torchvision.io",
        "VideoReader VideoReader(path=) read_video read_video_timestamps video write_video",
        _VIDEO,
    ),
    **_each(
        "torchvision.models",
        "GoogLeNet._initialize_weights MNASNet._initialize_weights VGG._initialize_weights "
        "video.resnet.VideoResNet._initialize_weights",
        "drop the call: __init__ does it",
    ),
    "torchvision.models.densenet._load_state_dict(model_url=)": "pass weights=",
    "torchvision.models.detection._utils.smooth_l1_loss": "use F.smooth_l1_loss(x, y, beta=beta)",
    "torchvision.models.detection.rpn.AnchorGenerator.cached_grid_anchors": "use grid_anchors",
    **_each(
        "torchvision.ops.MultiScaleRoIAlign",
        "convert_to_roi_format infer_scale setup_scales",
        "use the function of that name, with a leading underscore, in torchvision.ops.poolers",
    ),
}

ERRORS = (
    Error(
        "tensors used as indices must be long",
        "`/` on integer tensors truncated until torch 1.5, and now gives floats",
        "Pass `--as-torch 1.4` to `run`, or write `//`",
        "tensors used as indices must be long|Expected dtype int\\S*( or int64)? for index"
        "|Expected tensor for argument #1 'indices'.*(Float|Half)|Index is supposed to be"
        "|only integer tensors of a single element|(indices|index) must be .*not float"
        "|one_hot is only applicable|expected scalar type Long but found Float"
        "|expected target dtype to be Long|argument 'size'.*(type|got) Tensor",
        as_torch=True,
    ),
    Error(
        "Found dtype Long but expected Float",
        "`torch.full` with an integer gave floats until torch 1.5",
        "Pass `--as-torch 1.4` to `run`, or write `torch.full(shape, 1.0)`",
        "Found dtype Long but expected"
        "|not implemented for 'Long'|Got: Long|expected scalar type Float but found Long"
        "|(long int|Long) (!=|and) [Ff]loat",
        as_torch=True,
    ),
    Error(
        "can't be cast to the desired output type Long",
        "Until torch 1.5, `div(out=)` of integers truncated, and `torch.full` made float labels",
        'Pass `--as-torch 1.4` to `run`, or write `rounding_mode="trunc"` or `.float()`',
        "can't be cast to the desired output type [Ll]ong",
        as_torch=True,
    ),
    Error(
        "a view of a leaf Variable that requires grad",
        "A parameter's slice is edited by an op that `run` does not restore",
        "Make the edit under `torch.no_grad()`",
    ),
    Error(
        "Subtraction, the `-` operator, with a bool tensor is not supported",
        "Comparisons gave uint8 until torch 1.1. `run` restores only `number - mask`",
        "Write `a & ~b` for masks, or `.float()` for numbers",
        "Subtraction.* bool tensor",
    ),
    Error(
        "only supports boolean masks",
        "A mask is uint8, where `run` does not convert it",
        "Call `.bool()` where the mask is made",
        "only supports boolean masks|expected (BoolTensor|mask dtype to be Bool)",
    ),
    Error(
        "view size is not compatible",
        "Many ops now keep their input's strides, so their result is not contiguous",
        "Write `.reshape`, unless the result is then edited in place",
    ),
    Error(
        "invalid index of a 0-dim tensor",
        "`loss.data[0]` is from before torch 0.5",
        "Write `loss.item()`",
        pattern=r"(?i)loss(_?[a-z])?\.data\[0\]",
    ),
    Error(
        "is a view and is being modified inplace",
        "The results of `chunk`, `split` and `unbind` may no longer be edited in place",
        "Write `x = x * y` for `x *= y`, or take slices",
    ),
    Error(
        "modified by an inplace operation",
        "Since torch 1.5, an optimizer's step between forward and backward is noticed",
        "Run all backward passes before any `step()`, or find the edit with anomaly mode",
    ),
    Error(
        "but found invalid values",
        "Distributions check their arguments since torch 1.8",
        "If the values are not NaN, pass `validate_args=False`",
    ),
    Error(
        "linspace() received an invalid combination",
        "`steps` was 100 by default, and could be a float",
        "Pass it, as an int",
        pattern=r"torch\.linspace\([^,()]+,[^,()]+\)",
    ),
    Error(
        "_conv_forward() missing 1 required positional argument",
        "It takes the bias since torch 1.8",
        "Pass `self.bias`",
    ),
    Error(
        "only 0-dimensional arrays can be converted to Python scalars",
        "`float(a)` took an array of one element",
        "Write `a.item()`",
    ),
    Error(
        "are valid indices",
        "numpy took a list of slices as a tuple until 1.22",
        "Write `a[tuple(slices)]`. For a float index, write `int(i)`",
    ),
    Error(
        "inhomogeneous shape",
        "numpy made object arrays of ragged rows. `run` restores that for `array` and `asarray` in "
        "your files",
        "Pass `np.array(rows, dtype=object)` in place of the list",
    ),
    Error(
        "out of bounds for uint8",
        "numpy 2 no longer widens an array to fit a Python integer",
        "Cast the array first, with `.astype(np.int64)`",
        r"Python integer -?\d+ out of bounds",
    ),
    Error(
        "cannot be loaded when allow_pickle=False",
        "`np.load` no longer unpickles by default",
        "Pass `allow_pickle=True`, if you trust the file",
    ),
    Error(
        "invalid mode: 'rU'",
        "Python 3.11 removed that mode",
        'Write `"r"`',
        pattern=r"\bopen\(.*['\"]rU['\"]",
    ),
    Error(
        "fatal error: THC/THC.h",
        "An extension is written against an API that torch removed",
        "`apex-compat doctor PATH` says which have a stand-in. Port the others to ATen",
        r"THC\w*\.h: No such file|AT_CHECK.* (was not declared|is undefined)",
    ),
)
