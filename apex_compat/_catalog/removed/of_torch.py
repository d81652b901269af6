"""What torch and torchvision have removed."""

from apex_compat._catalog.removed.row import Removed, moved, ours

__all__ = ["MEMBERS", "MODULES", "NAMES"]

_SIX = {
    "FileNotFoundError": Removed("FileNotFoundError"),
    "PY2": Removed("False"),
    "PY3": Removed("True"),
    "PY37": Removed("True"),
    "StringIO": moved("io.StringIO"),
    "builtins": Removed("builtins", "builtins"),
    "container_abcs": Removed("collections.abc", "collections.abc"),
    "imap": Removed("map"),
    "inf": moved("math.inf"),
    "int_classes": Removed("int"),
    "nan": moved("math.nan"),
    "queue": Removed("queue", "queue"),
    "string_classes": Removed("(str, bytes)"),
    "with_metaclass": ours("stdlib.with_metaclass", "use class C(Base, metaclass=Meta)"),
}
#: Scripts also took some of those from the modules that imported them.
_SIX_IMPORTED_BY = {
    "container_abcs": """
        autograd.gradcheck nn.modules.container nn.modules.utils optim.optimizer
        utils.data._utils.collate utils.data._utils.pin_memory
    """,
    "inf": "nn.utils.clip_grad",
    "int_classes": "utils.data._utils.collate",
    "string_classes": """
        distributed utils.data._utils.collate utils.data._utils.pin_memory utils.data.dataloader
    """,
}
#: Functions that were methods of tensors too, with what replaces each.
_FUNCTIONS = {
    "btrifact": moved("torch.linalg.lu_factor", "use torch.linalg.lu_factor(A)"),
    "btrisolve": moved("torch.lu_solve", "use torch.linalg.lu_solve(LU, pivots, B)"),
    "cholesky": ours("linalg.cholesky", "use torch.linalg.cholesky(A, upper=upper)"),
    "eig": ours("linalg.eig", "use torch.linalg.eig(A), whose results are complex"),
    "gels": ours("linalg.lstsq", "use torch.linalg.lstsq(A, B).solution: A comes first"),
    "gesv": ours("linalg.solve", "use torch.linalg.solve(A, B): A comes first, with one result"),
    "ifft": ours("fourier.ifft", "use torch.fft.ifftn, which takes and gives complex tensors"),
    "irfft": ours("fourier.irfft", "use torch.fft.irfftn, which takes a complex tensor"),
    "lstsq": ours("linalg.lstsq", "use torch.linalg.lstsq(A, B).solution: A comes first"),
    "matrix_rank": ours(
        "linalg.matrix_rank", "use torch.linalg.matrix_rank(A, hermitian=symmetric)"
    ),
    "potrf": ours("linalg.potrf", "use torch.linalg.cholesky(A, upper=True)"),
    "potri": ours("linalg.potri", "use torch.cholesky_inverse(U, upper=True)"),
    "potrs": ours("linalg.potrs", "use torch.cholesky_solve(B, U, upper=True)"),
    "qr": ours("linalg.qr", 'use torch.linalg.qr(A), with mode="complete" for some=False'),
    "rfft": ours("fourier.rfft", "use torch.fft.rfftn, whose result is complex"),
    "solve": ours("linalg.solve", "use torch.linalg.solve(A, B): A comes first, with one result"),
    "symeig": ours("linalg.symeig", 'use torch.linalg.eigh(A, UPLO="U"), or "L" for upper=False'),
    "trtrs": moved("torch.triangular_solve", "use torch.linalg.solve_triangular(A, B)"),
}
#: The private modules in which torch 2.16 still defines TorchScript's entry points.
_TORCHSCRIPT = {
    "_async": "fork wait",
    "_freeze": "freeze",
    "_script": "interface script script_method",
    "_serialization": "load save",
    "_trace": "trace trace_module",
}
_SCRIPT_ADVICE = "torch 2.16 lacks it, so keep using `run` there, or move to torch.compile"
_CLASSIFIERS = """
    alexnet densenet googlenet inception mobilenet resnet shufflenetv2 squeezenet vgg video.resnet
""".split()
_DETECTORS = [f"detection.{n}" for n in ("faster_rcnn", "keypoint_rcnn", "mask_rcnn", "retinanet")]
_URL_ADVICE = "use get_model_weights(name), whose members have a url"
_BACKBONE = "torchvision.models.detection.backbone_utils.resnet_fpn_backbone"
_IMAGE_SIZE = moved("torchvision.transforms.functional.get_image_size")

MODULES = {
    "torch._six": "",
    "torch.nn._VF": "torch._VF",
    "torch.tensor": "torch._tensor",
    "torchvision.models.segmentation.segmentation": "torchvision.models.segmentation",
    "torchvision.models.utils": "",
    "torchvision.ops.new_empty_tensor": "",
    "torchvision.transforms.functional_pil": "torchvision.transforms._functional_pil",
    "torchvision.transforms.functional_tensor": "torchvision.transforms._functional_tensor",
}

_TORCH = {
    **{f"_six.{name}": row for name, row in _SIX.items()},
    **{
        f"{module}.{name}": _SIX[name]
        for name, modules in _SIX_IMPORTED_BY.items()
        for module in modules.split()
    },
    **{name: row._replace(method=True) for name, row in _FUNCTIONS.items()},
    **{
        f"jit.{name}": moved(f"torch.jit.{module}.{name}", _SCRIPT_ADVICE)
        for module, names in _TORCHSCRIPT.items()
        for name in names.split()
    },
    **{
        f"cuda.comm.{name}": moved(f"torch._utils.{name}")
        for name in ("_flatten_dense_tensors", "_take_tensors", "_unflatten_dense_tensors")
    },
    "_utils._accumulate": moved("itertools.accumulate"),
    "autograd.function.traceable": Removed("lambda cls: cls", advice="drop it: it did nothing"),
    "autograd.gradcheck.iter_tensors": ours("training.iter_tensors", "walk the tensors yourself"),
    "autograd.gradcheck.zero_gradients": ours("training.zero_gradients", "use x.grad = None"),
    "distributed._backend": Removed('"undefined"', advice="use get_backend()"),
    "distributed.dist_backend": moved("torch.distributed.Backend"),
    "hub._download_url_to_file": moved("torch.hub.download_url_to_file"),
    "is_deterministic": moved("torch.are_deterministic_algorithms_enabled"),
    "nn.functional._pointwise_loss": ours("training.pointwise_loss", "reduce the loss yourself"),
    "nn.modules.linear._LinearWithBias": moved("torch.nn.Linear"),
    "nn.modules.module.ModuleAttributeError": Removed("AttributeError"),
    "optim.adamw.Optimizer": moved("torch.optim.Optimizer"),
    "optim.lr_scheduler.SAVE_STATE_WARNING": Removed('""'),
    "optim.sgd.required": Removed(
        '__import__("torch.optim.optimizer", fromlist=["required"]).required',
        advice="import it from torch.optim.optimizer",
    ),
    "set_deterministic": moved("torch.use_deterministic_algorithms"),
    "utils.data.dataloader._DataLoaderIter": ours(
        "training.dataloader_iterator", "use iter(loader)"
    ),
    "utils.data.dataset._accumulate": moved("itertools.accumulate"),
    "utils.model_zoo.HASH_REGEX": moved("torch.hub.HASH_REGEX"),
    "utils.model_zoo._download_url_to_file": moved("torch.hub.download_url_to_file"),
    "utils.model_zoo.urlparse": moved("urllib.parse.urlparse"),
}
_TORCHVISION = {
    **{
        f"models.{family}.model_urls": ours(f"vision.model_urls({family!r})", _URL_ADVICE)
        for family in (*_CLASSIFIERS, *_DETECTORS, "segmentation.segmentation")
    },
    **{
        f"models.{module}.load_state_dict_from_url": moved("torch.hub.load_state_dict_from_url")
        for module in (*_CLASSIFIERS, *_DETECTORS, "mnasnet", "utils")
    },
    **{f"models.{family}.resnet_fpn_backbone": moved(_BACKBONE) for family in _DETECTORS},
    **{
        f"{module}._new_empty_tensor": ours("vision.new_empty_tensor", "use x.new_empty(shape)")
        for module in ("ops", "ops.misc", "ops.new_empty_tensor")
    },
    **{
        f"ops.misc.{name}": moved(f"torch.nn.{name}")
        for name in ("BatchNorm2d", "Conv2d", "ConvTranspose2d")
    },
    **{
        f"{module}.{old}": moved(f"torchvision.transforms.{new}")
        for module in ("transforms", "transforms.transforms")
        for old, new in (("RandomSizedCrop", "RandomResizedCrop"), ("Scale", "Resize"))
    },
    "datasets.utils.gen_bar_updater": ours("vision.gen_bar_updater", "use download_url"),
    "datasets.utils.makedir_exist_ok": Removed(
        "lambda path: os.makedirs(path, exist_ok=True)", "os", "use os.makedirs"
    ),
    "models.mnasnet._MODEL_URLS": ours("vision.model_urls('mnasnet')", _URL_ADVICE),
    "models.mobilenet.ConvBNReLU": ours("vision.ConvBNReLU", "use ops.Conv2dNormActivation"),
    "models.mobilenet.InvertedResidual": moved("torchvision.models.mobilenetv2.InvertedResidual"),
    "models.mobilenet._make_divisible": moved("torchvision.models._utils._make_divisible"),
    "ops.misc._NewEmptyTensorOp": ours("vision.NewEmptyTensorOp", "use x.new_empty(shape)"),
    "ops.misc._output_size": ours("vision.output_size", "F.interpolate takes empty batches now"),
    "transforms.functional.PILLOW_VERSION": moved("PIL.__version__"),
    "transforms.functional._get_image_num_channels": moved(
        "torchvision.transforms.functional.get_image_num_channels"
    ),
    "transforms.functional._get_image_size": _IMAGE_SIZE,
    "transforms.functional._is_tensor_image": Removed(
        "lambda x: torch.is_tensor(x) and x.dim() == 3", "torch", "test x.dim() == 3"
    ),
    "transforms.functional.scale": moved("torchvision.transforms.functional.resize"),
    "transforms.transforms._get_image_size": _IMAGE_SIZE,
    "transforms.transforms._pil_interpolation_to_str": ours(
        "vision.INTERPOLATIONS", "use InterpolationMode, whose members have a value"
    ),
}
NAMES = {f"torch.{name}": row for name, row in _TORCH.items()}
NAMES |= {f"torchvision.{name}": row for name, row in _TORCHVISION.items()}

MEMBERS = {
    "torch.Tensor.fft": ours("fourier.fft", "use torch.fft.fftn on a complex tensor"),
    "torch.nn.Conv2d.conv2d_forward": Removed(
        "lambda conv, x, weight: conv._conv_forward(x, weight, conv.bias)",
        advice="use _conv_forward(x, weight, self.bias)",
    ),
    "torch.nn.SyncBatchNorm._specify_ddp_gpu_num": Removed(
        "lambda norm, count: None", advice="drop the call"
    ),
    "torch.optim.lr_scheduler.ReduceLROnPlateau.is_better": Removed(
        "lambda scheduler, a, best: scheduler._is_better(a, best)", advice="use _is_better"
    ),
    "torch.utils.data.dataloader._BaseDataLoaderIter.next": Removed(
        "next", advice="use next(iterator)"
    ),
}
