"""Names that Python, torch, numpy and their neighbours have removed since apex's day."""

from typing import NamedTuple

__all__ = ["REMOVED", "REMOVED_MODULES", "Removed"]

#: Modules that are gone altogether. They come back empty, but for their names in `REMOVED`.
REMOVED_MODULES = ("torch._six", "torchvision.models.utils")


class Removed(NamedTuple):
    """One removed name. ``run`` restores it, and ``migrate`` rewrites or reports it."""

    #: An expression with the old value. It starts with ``module``, or uses only builtins.
    value: str
    module: str = ""
    #: What to do by hand, where putting ``value`` in the source would not be right.
    advice: str = ""
    #: False for a name that came back with another meaning, so that its use proves nothing.
    reported: bool = True

    @property
    def fix(self) -> str:
        return self.advice or f"use {self.value}"


def _moved(name: str, advice: str = "") -> Removed:
    return Removed(name, name.rpartition(".")[0], advice)


def _linalg(name: str, advice: str) -> Removed:
    return _moved(f"apex_compat._legacy.linalg.{name}", f"use {advice}")


def _helper(name: str, advice: str) -> Removed:
    module = "apex_compat._legacy.helpers"
    return Removed(f"{module}.{name}", module, f"use {advice}")


def _stdlib(name: str, advice: str) -> Removed:
    return _moved(f"apex_compat._legacy.stdlib.{name}", f"use {advice}")


_ABCS = (
    "AsyncGenerator AsyncIterable AsyncIterator Awaitable Callable Collection Container Coroutine "
    "Generator Hashable ItemsView Iterable Iterator KeysView Mapping MappingView MutableMapping "
    "MutableSequence MutableSet Reversible Sequence Set Sized ValuesView"
)
_NUMPY_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "cfloat": "complex128",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "int0": "intp",
    "longfloat": "longdouble",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "typeDict": "sctypeDict",
    "unicode_": "str_",
}

REMOVED: dict[str, Removed] = {
    **{f"collections.{name}": _moved(f"collections.abc.{name}") for name in _ABCS.split()},
    "fractions.gcd": _moved("math.gcd"),
    "inspect.getargspec": _stdlib(
        "getargspec", "inspect.getfullargspec, in which `keywords` is called `varkw`"
    ),
    "time.clock": _moved("time.perf_counter"),
    **{f"numpy.{name}": Removed(name) for name in ("complex", "float", "int", "object", "str")},
    **{f"numpy.{old}": _moved(f"numpy.{new}") for old, new in _NUMPY_RENAMED.items()},
    "numpy.NINF": Removed('float("-inf")'),
    "numpy.RankWarning": _moved("numpy.exceptions.RankWarning", "use numpy.exceptions"),
    "numpy.VisibleDeprecationWarning": _moved(
        "numpy.exceptions.VisibleDeprecationWarning", "use numpy.exceptions"
    ),
    "numpy.alen": Removed("len"),
    "numpy.asscalar": Removed("lambda a: a.item()", advice="use a.item()"),
    "numpy.bool": Removed("bool", reported=False),
    "numpy.in1d": Removed(
        "lambda *a, **k: numpy.isin(*a, **k).ravel()", "numpy", "use numpy.isin(a, b).ravel()"
    ),
    "numpy.long": Removed("int", reported=False),
    "numpy.math": Removed("math", "math"),
    "numpy.trapz": _moved("numpy.trapezoid", "use numpy.trapezoid, which needs numpy 2"),
    "numpy.unicode": Removed("str"),
    "numpy.warnings": Removed("warnings", "warnings"),
    "PIL.Image.ANTIALIAS": _moved("PIL.Image.LANCZOS"),
    "PIL.Image.CUBIC": _moved("PIL.Image.BICUBIC"),
    "PIL.Image.LINEAR": _moved("PIL.Image.BILINEAR"),
    "PIL.PILLOW_VERSION": _moved("PIL.__version__"),
    **{
        f"torchvision.models.{family}.model_urls": _helper(
            f"model_urls({family!r})", "get_model_weights(name).IMAGENET1K_V1.url"
        )
        for family in ("alexnet", "densenet", "resnet", "vgg")
    },
    "torchvision.models.resnet.load_state_dict_from_url": _moved(
        "torch.hub.load_state_dict_from_url"
    ),
    "torchvision.models.utils.load_state_dict_from_url": _moved(
        "torch.hub.load_state_dict_from_url"
    ),
    "torchvision.transforms.RandomSizedCrop": _moved("torchvision.transforms.RandomResizedCrop"),
    "torchvision.transforms.Scale": _moved("torchvision.transforms.Resize"),
    "torch._six.FileNotFoundError": Removed("FileNotFoundError"),
    "torch._six.PY2": Removed("False"),
    "torch._six.PY3": Removed("True"),
    "torch._six.PY37": Removed("True"),
    "torch._six.StringIO": _moved("io.StringIO"),
    "torch._six.builtins": Removed("builtins", "builtins"),
    "torch._six.container_abcs": Removed("collections.abc", "collections.abc"),
    "torch._six.imap": Removed("map"),
    "torch._six.inf": _moved("math.inf"),
    "torch._six.int_classes": Removed("int"),
    "torch._six.nan": _moved("math.nan"),
    "torch._six.queue": Removed("queue", "queue"),
    "torch._six.string_classes": Removed("(str, bytes)"),
    "torch._six.with_metaclass": _stdlib("with_metaclass", "class C(Base, metaclass=Meta)"),
    "torch._utils._accumulate": _moved("itertools.accumulate"),
    "torch.autograd.gradcheck.zero_gradients": _helper("zero_gradients", "x.grad = None"),
    "torch.hub._download_url_to_file": _moved("torch.hub.download_url_to_file"),
    "torch.optim.lr_scheduler.SAVE_STATE_WARNING": Removed('""'),
    "torch.irfft": _helper("irfft", "torch.fft.irfftn, which takes a complex tensor"),
    "torch.rfft": _helper("rfft", "torch.fft.rfftn, whose result is complex"),
    "torch.btrifact": _moved("torch.linalg.lu_factor", "use torch.linalg.lu_factor(A)"),
    "torch.btrisolve": _moved("torch.lu_solve", "use torch.linalg.lu_solve(LU, pivots, B)"),
    "torch.cholesky": _linalg("cholesky", "torch.linalg.cholesky(A, upper=upper)"),
    "torch.eig": _linalg("eig", "torch.linalg.eig(A), whose results are complex"),
    "torch.gels": _linalg("lstsq", "torch.linalg.lstsq(A, B).solution: A comes first"),
    "torch.gesv": _linalg("solve", "torch.linalg.solve(A, B): A comes first, with one result"),
    "torch.lstsq": _linalg("lstsq", "torch.linalg.lstsq(A, B).solution: A comes first"),
    "torch.matrix_rank": _linalg("matrix_rank", "torch.linalg.matrix_rank(A, hermitian=symmetric)"),
    "torch.potrf": _linalg("potrf", "torch.linalg.cholesky(A, upper=True)"),
    "torch.potri": _linalg("potri", "torch.cholesky_inverse(U, upper=True)"),
    "torch.potrs": _linalg("potrs", "torch.cholesky_solve(B, U, upper=True)"),
    "torch.qr": _linalg("qr", 'torch.linalg.qr(A), with mode="complete" for some=False'),
    "torch.solve": _linalg("solve", "torch.linalg.solve(A, B): A comes first, with one result"),
    "torch.symeig": _linalg("symeig", 'torch.linalg.eigh(A, UPLO="U"), or "L" for upper=False'),
    "torch.trtrs": _moved("torch.triangular_solve", "use torch.linalg.solve_triangular(A, B)"),
}
