"""Each line of the census is restored, has a hint, or is left out for a stated reason."""

import collections
import re
from pathlib import Path

import numpy
import pytest

from apex_compat._catalog import hints
from apex_compat._catalog.behaviours import KEYWORDS
from apex_compat._catalog.removed import EMPTIED_MODULES, MEMBERS, REMOVED, REMOVED_MODULES
from apex_compat._legacy.hinting import hint_for

LINES = Path(__file__).with_name("gone.txt").read_text().splitlines()
NUMPY = {*dir(numpy), *(name.removeprefix("numpy.") for name in REMOVED)}

#: Why a training script would not use a name, with a pattern for those names.
LEFT_OUT = {
    "private, and not seen in scripts": r".*\._(?!_)",
    "only imported there, from its own module": r".* imported$",
    "deployment: quantization, ONNX, mobile, TorchScript's compiler": (
        r"torch\.(quantization|nn\.(quantized|qat|intrinsic)|onnx|jit|utils\.(mobile|mkldnn|bundled)"
        r"|[A-Z_]+$|Block\.|Graph\.|ExtraFilesMap|MobileOptimizerType|StaticRuntime)|torchvision\.models\.quantization"
    ),
    "remote procedure calls": r"torch\.distributed\.(rpc|nn|optim|autograd)",
    "torch's own machinery": (
        r"torch\.(\w+StorageBase|Set|name|empty_meta|mkldnn_\w+|typename\(|types\.|overrides\.|futures\."
        r"|autograd\.(profiler\.|has_torch|gradcheck\.(get_|make_)|Function\.is_traceable)"
        r"|backends\.|cuda\.(PIPE|error|find_|nvtx\.|profiler\.cuda|amp\.)|distributions\.constraints"
        r"|distributed\.(Allgather|ProcessGroup|Reduce|distributed_c10d\.(dist_b|str|\w+_multigpu))"
        r"|functional\.(inf|align)|hub\.(MASTER|import_)|multiprocessing\.|serialization\."
        r"|nn\.(RNNBase|Unflatten|modules\.module)|utils\.(collect_env|cpp_extension\.[A-Zc])"
        r"|utils\.data\.\w+\.T(_co)?$|optim\.lr_scheduler\.\w+\.print_lr)"
    ),
    "torchvision's own machinery": (
        r"torchvision\.(os|warnings|datasets\.(PhotoTour|mnist\.open|utils\.PY3|video_utils)"
        r"|transforms\.functional\.(cos|sin|tan)$"
        r"|io\.(Timebase|VideoMetaData|image\.|video\.)|models\.detection\.(roi_heads|transform)\.)"
    ),
    "numpy's own machinery, and its rarely used corners": (
        r"numpy\.(core|ma|matlib|polynomial|ctypeslib|lib|__config__|generic|ndindex|[A-Z_]+$"
        r"|(array2string|double)\(|DataSource|add_\w*doc|byte_bounds|compare_chararrays|disp$"
        r"|deprecate_with_doc|fastCopy|format_parser|get_array_wrap|[gs]eterrobj|kernel_version"
        r"|lookfor|numarray|oldnumeric|sctypeNA|set_numeric_ops|source|tracemalloc|typeNA|use_huge|who)"
    ),
}


def fate(line):
    name = line.removesuffix(" imported")
    keywords = {
        f"{target.removesuffix('.__init__')}({row.old}=)"
        for row in KEYWORDS
        for target in row.targets
    }
    module, _, last = name.rpartition(".")
    forwards = (REMOVED_MODULES | EMPTIED_MODULES).get(module) == "numpy" and last in NUMPY
    if name in REMOVED | MEMBERS or name in REMOVED_MODULES or name in keywords or forwards:
        return "restored"
    if name.removeprefix("torch.Tensor.") in {n[6:] for n, row in REMOVED.items() if row.method}:
        return "restored"
    if name in hints.NAMES:
        return "hinted"
    return next((reason for reason, pattern in LEFT_OUT.items() if re.match(pattern, line)), None)


def test_every_line_is_accounted_for_and_every_reason_is_in_use():
    fates = {line: fate(line) for line in LINES}
    assert [line for line in fates if fates[line] is None] == []
    assert set(fates.values()) == {"restored", "hinted", *LEFT_OUT}
    assert fate("torch.nn.functional.some_loss") is None


@pytest.mark.parametrize("name", hints.NAMES)
def test_the_error_of_a_hinted_name_gets_its_hint(name):
    callee, _, keyword = name.removesuffix("=)").partition("(")
    owner, _, last = callee.rpartition(".")
    if keyword:
        is_method = owner.rpartition(".")[2][0].isupper()
        shown = ".".join(callee.split(".")[-1 - is_method :])
        error = TypeError(f"{shown}() got an unexpected keyword argument '{keyword}'")
    elif owner.rpartition(".")[2][:1].isupper() or owner == "numpy.ndarray":
        error = AttributeError(f"'{owner.rpartition('.')[2]}' object has no attribute '{last}'")
    elif owner:
        error = ImportError(f"cannot import name '{last}' from '{owner}' (unknown location)")
    else:
        error = ModuleNotFoundError(f"No module named '{last}'")
    assert hints.NAMES[name] in hint_for(error, as_torch=False)


if __name__ == "__main__":
    for reason, count in collections.Counter(map(fate, LINES)).most_common():
        print(count, reason)
