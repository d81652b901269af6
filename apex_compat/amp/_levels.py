"""The opt levels, and how overrides turn one into a policy."""

import os
from typing import Any

import torch

from apex_compat._policy import HALF_DTYPES, Policy
from apex_compat._update.scale import checked_scale

OPTIONS = (
    "cast_model_type",
    "patch_torch_functions",
    "keep_batchnorm_fp32",
    "master_weights",
    "loss_scale",
)
_FP16, _BF16, _FP32 = torch.float16, torch.bfloat16, torch.float32

#: Each level's summary, its defaults in the order of OPTIONS, and the type it autocasts to.
LEVELS: dict[str, tuple[str, tuple[Any, ...], torch.dtype | None]] = {
    "O0": ("plain fp32", (_FP32, False, None, False, 1.0), None),
    "O1": ("fp32 weights, ops autocast to fp16", (None, True, None, None, "dynamic"), _FP16),
    "O2": (
        "fp16 weights, fp32 batch norm and masters",
        (_FP16, False, True, True, "dynamic"),
        None,
    ),
    "O3": ("fp16 throughout", (_FP16, False, False, False, 1.0), None),
    "O4": ("fp32 weights, ops autocast to bf16", (None, True, None, None, 1.0), _BF16),
    "O5": ("bf16 weights, fp32 batch norm and masters", (_BF16, False, True, True, 1.0), None),
}
_IN_BF16 = {"O1": "O4", "O2": "O5"}


class Properties:
    """``opt_properties``: the options, as attributes and in the dict ``options``."""

    options: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        blank = {"enabled": False, "opt_level": None, **dict.fromkeys(OPTIONS), "loss_scale": 1.0}
        vars(self)["options"] = {**blank, "patch_torch_functions": False, **options}

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["options"][name]
        except KeyError:
            raise AttributeError(f"opt_properties has no option {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self.options[name] = value

    def table(self) -> str:
        return "\n".join(f"{name:22} : {value}" for name, value in self.options.items())


def level_named(typed: Any) -> str:
    """The level's name, after ``--bf16``. Accepts lower case, and a zero for the letter O."""
    name = typed.strip().upper() if isinstance(typed, str) else ""
    name = "O" + name[1:] if name.startswith("0") else name
    if name not in LEVELS:
        raise RuntimeError(
            f"Unexpected optimization level {typed!r}. Use one of {', '.join(LEVELS)}: "
            "the letter O, then a digit."
        )
    return _IN_BF16.get(name, name) if os.environ.get("APEX_COMPAT_BF16") == "1" else name


def defaults(level: str) -> Properties:
    values = dict(zip(OPTIONS, LEVELS[level][1], strict=True))
    return Properties(enabled=True, opt_level=level, **values)


def with_overrides(level: str, overrides: dict[str, Any]) -> tuple[Properties, list[str]]:
    """The final options, and a message for each override that contradicts the level."""
    properties = defaults(level)
    given = {name: _parsed(name, value) for name, value in overrides.items() if value is not None}
    if os.environ.get("APEX_COMPAT_BF16") == "1" and given.get("cast_model_type") is _FP16:
        given["cast_model_type"] = _BF16 if level in _IN_BF16.values() else _FP16
    properties.options.update(given)
    if LEVELS[level][2] is None:
        wrong = ["patch_torch_functions"] if given.get("patch_torch_functions") else []
        reason = 'casts no single ops. Drop that argument, or use opt_level="O1"'
    else:
        wrong = [name for name in ("keep_batchnorm_fp32", "master_weights") if name in given]
        if given.get("cast_model_type") not in (None, False, _FP32):
            wrong.insert(0, "cast_model_type")
        reason = 'keeps all weights in fp32. Drop that argument, or use opt_level="O2"'
    return properties, [
        f"{name}={given[name]} does not fit {level}, which {reason}." for name in wrong
    ]


def policy_for(properties: Properties, cast_model_outputs: Any) -> Policy:
    model_dtype = properties.cast_model_type or None
    output_dtype = _FP32 if model_dtype is not None else None
    if cast_model_outputs is not None:
        output_dtype = _floating("cast_model_outputs", cast_model_outputs)
    autocast_dtype = LEVELS[properties.opt_level][2] or (
        model_dtype if model_dtype in HALF_DTYPES else _FP16
    )
    return Policy(
        model_dtype=model_dtype,
        autocast_dtype=autocast_dtype if properties.patch_torch_functions else None,
        output_dtype=output_dtype,
        keep_batchnorm_fp32=bool(properties.keep_batchnorm_fp32),
        master_weights=bool(properties.master_weights),
        loss_scale=properties.loss_scale,
    )


def _parsed(name: str, value: Any) -> Any:
    if name == "loss_scale":
        return (
            value if isinstance(value, str) and value == "dynamic" else checked_scale(name, value)
        )
    if name == "cast_model_type":
        return value if value is False else _floating(name, value)
    if value not in (True, False, "True", "False"):
        # apex raised an AssertionError for a bad keep_batchnorm_fp32.
        error = AssertionError if name == "keep_batchnorm_fp32" else ValueError
        raise error(f'{name} must be True, False, "True", "False" or None, but is {value!r}.')
    return value in (True, "True")


def _floating(name: str, value: Any) -> torch.dtype:
    if value not in (*HALF_DTYPES, _FP32, torch.float64):
        raise TypeError(f"{name} is {value!r}. Use a floating dtype, such as torch.float16.")
    return value  # type: ignore[no-any-return]
