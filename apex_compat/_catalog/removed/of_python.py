"""What the standard library, numpy and Pillow have removed."""

from apex_compat._catalog.removed.row import Removed, moved, ours

__all__ = ["EMPTIED", "MEMBERS", "MODULES", "NAMES"]

_ABCS = """
    AsyncGenerator AsyncIterable AsyncIterator Awaitable Callable Collection Container Coroutine
    Generator Hashable ItemsView Iterable Iterator KeysView Mapping MappingView MutableMapping
    MutableSequence MutableSet Reversible Sequence Set Sized ValuesView
""".split()
_NUMPY_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "bool8": "bool_",
    "bytes0": "bytes_",
    "cfloat": "complex128",
    "clongfloat": "clongdouble",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "int0": "intp",
    "longcomplex": "clongdouble",
    "longfloat": "longdouble",
    "mat": "asmatrix",
    "object0": "object_",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "singlecomplex": "complex64",
    "sometrue": "any",
    "str0": "str_",
    "string_": "bytes_",
    "typeDict": "sctypeDict",
    "uint0": "uintp",
    "unicode_": "str_",
    "void0": "void",
}
_NUMPY_EXCEPTIONS = """
    AxisError ComplexWarning ModuleDeprecationWarning RankWarning TooHardError
    VisibleDeprecationWarning
""".split()
_NUMPY_LIB = """
    arraypad arraysetops function_base histograms index_tricks nanfunctions polynomial shape_base
    twodim_base type_check ufunclike utils
""".split()
_IMP = """
    C_EXTENSION PKG_DIRECTORY PY_SOURCE find_module load_module load_source new_module
""".split()

MODULES = {
    "distutils": "",
    **dict.fromkeys([f"distutils.{name}" for name in ("dir_util", "spawn", "util", "version")], ""),
    "imp": "",
    "pipes": "",
    "numpy.dual": "numpy.linalg",
    "numpy.fft.helper": "numpy.fft",
    **{f"numpy.lib.{name}": "numpy" for name in _NUMPY_LIB},
    "numpy.linalg.linalg": "numpy.linalg",
}
EMPTIED = dict.fromkeys(["numpy.lib", "numpy.lib.npyio", "numpy.lib.stride_tricks"], "numpy")

NAMES: dict[str, Removed] = {
    "base64.decodestring": moved("base64.decodebytes"),
    "base64.encodestring": moved("base64.encodebytes"),
    **{f"collections.{name}": moved(f"collections.abc.{name}") for name in _ABCS},
    "configparser.SafeConfigParser": moved("configparser.ConfigParser"),
    "distutils.dir_util.copy_tree": ours(
        "stdlib.copy_tree", "use shutil.copytree(src, dst, dirs_exist_ok=True)"
    ),
    "distutils.spawn.find_executable": ours("stdlib.find_executable", "use shutil.which"),
    "distutils.util.strtobool": ours("stdlib.strtobool", "compare with the words that you accept"),
    "distutils.version.LooseVersion": ours("stdlib.LooseVersion", "use packaging.version.Version"),
    "distutils.version.StrictVersion": ours("stdlib.StrictVersion", "use packaging.version"),
    "fractions.gcd": ours("stdlib.gcd", "use math.gcd, whose result is never negative"),
    **{f"imp.{name}": ours(f"importing.{name}", "use importlib.util") for name in _IMP},
    "imp.reload": moved("importlib.reload"),
    "inspect.getargspec": ours(
        "stdlib.getargspec", "use inspect.getfullargspec, in which `keywords` is called `varkw`"
    ),
    "pipes.quote": moved("shlex.quote"),
    "time.clock": moved("time.perf_counter"),
    **{f"numpy.{name}": Removed(name) for name in ("complex", "float", "int", "object", "str")},
    **{f"numpy.{old}": moved(f"numpy.{new}") for old, new in _NUMPY_RENAMED.items()},
    **{
        f"numpy.{name}": moved(f"numpy.exceptions.{name}", "use numpy.exceptions")
        for name in _NUMPY_EXCEPTIONS
    },
    **{f"numpy.{name}": Removed(name, name) for name in ("math", "os", "sys", "warnings")},
    "numpy.NINF": Removed('float("-inf")'),
    "numpy.NZERO": Removed("-0.0"),
    "numpy.PZERO": Removed("0.0"),
    "numpy.alen": Removed("len"),
    "numpy.asfarray": ours("arrays.asfarray", "use numpy.asarray(a, dtype=float)"),
    "numpy.asscalar": Removed("lambda a: a.item()", advice="use a.item()"),
    "numpy.bool": Removed("bool", reported=False),
    "numpy.cast": ours("arrays.cast", "use numpy.asarray(a, dtype)"),
    "numpy.chararray": moved("numpy.char.chararray", "use numpy.char.chararray"),
    "numpy.in1d": Removed(
        "lambda *a, **k: numpy.isin(*a, **k).ravel()", "numpy", "use numpy.isin(a, b).ravel()"
    ),
    "numpy.issubsctype": ours("arrays.issubsctype", "use numpy.issubdtype"),
    "numpy.lib.pad": moved("numpy.pad"),
    "numpy.long": Removed("int", reported=False),
    "numpy.msort": Removed("lambda a: numpy.sort(a, 0)", "numpy", "use numpy.sort(a, axis=0)"),
    "numpy.sctypes": ours("arrays.sctypes", "list the dtypes that you mean"),
    "numpy.trapz": moved("numpy.trapezoid", "use numpy.trapezoid, which needs numpy 2"),
    "numpy.unicode": Removed("str"),
    "PIL.Image.ANTIALIAS": moved("PIL.Image.LANCZOS"),
    "PIL.Image.CUBIC": moved("PIL.Image.BICUBIC"),
    "PIL.Image.LINEAR": moved("PIL.Image.BILINEAR"),
    "PIL.PILLOW_VERSION": moved("PIL.__version__"),
}

MEMBERS: dict[str, Removed] = {
    "PIL.ImageDraw.ImageDraw.textsize": ours("text.textsize", "use textbbox((0, 0), text)[2:]"),
    "PIL.ImageFont.FreeTypeFont.getsize": ours("text.getsize", "use getbbox(text)[2:]"),
    "PIL.ImageFont.ImageFont.getsize": ours("text.getsize", "use getbbox(text)[2:]"),
    "threading.Thread.isAlive": Removed("lambda thread: thread.is_alive()", advice="use is_alive"),
}
