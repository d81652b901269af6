"""Other libraries that have dropped what old scripts use. ``run`` restores nothing of theirs.

Each pin was installed and imported under ``run``, with Python 3.11 and torch 2.14, and with Python
3.13 and torch 2.16.
"""

from typing import NamedTuple

__all__ = ["LIBRARIES", "Library"]


class Library(NamedTuple):
    #: The distribution's name.
    name: str
    #: The modules and names that are gone, with all that is in them.
    gone: str
    #: The first version that lacks them.
    since: str
    #: What to write instead. Without it, the fix is to install an earlier version.
    edit: str = ""
    #: More arguments for pip.
    also: str = ""
    #: For a call that changed: the text of the error, and a pattern for the source.
    error: str = ""
    pattern: str = ""

    @property
    def fix(self) -> str:
        return self.edit or f"pip install '{self.name}<{self.since}' {self.also}".strip()


_OLD_MODELS = " ".join(
    f"transformers.{kind}_{model}"
    for kind in ("configuration", "modeling", "tokenization")
    for model in "albert auto bert distilbert gpt2 openai roberta xlm xlnet".split()
)

#: Where two rows are of one library, the older comes first.
LIBRARIES = (
    Library(
        "transformers",
        " ".join(
            f"transformers.{module}Warmup{kind}Schedule"
            for module in ("", "optimization.")
            for kind in ("Constant", "Cosine", "Linear")
        ),
        "2.2",
        also="six",
    ),
    Library(
        "transformers",
        f"{_OLD_MODELS} transformers.file_utils.cached_path transformers.cached_path",
        "2.4",
        also="six",
    ),
    Library("transformers", "transformers.AdamW transformers.optimization.AdamW", "4.50"),
    Library(
        "librosa",
        "",
        "0.10",
        also="'setuptools<81'",
        error=r"\b(mel|stft|pad_center|resample|melspectrogram)\(\) takes \d+ positional",
        pattern=r"(filters\.mel|librosa_mel_fn|pad_center|librosa\.(core\.)?(stft|resample))"
        r"\([^=()]*,\s*[\w.]+\s*[,)]",
    ),
    Library(
        "matplotlib", "", "3.10", error="no attribute 'tostring_rgb'", pattern=r"\.tostring_rgb\("
    ),
    Library(
        "matplotlib",
        "",
        "3.8",
        "call ax.sharey(other) or ax.sharex(other)",
        error="'GrouperView' object has no attribute 'join'",
        pattern=r"get_shared_[xy]_axes\(\)\.join",
    ),
    Library(
        "matplotlib",
        "",
        "3.5",
        "give subplot integers, as in int(np.ceil(n))",
        error="Number of (rows|columns) must be a positive integer",
    ),
    Library(
        "scipy",
        "scipy.misc.imread scipy.misc.imresize scipy.misc.imsave scipy.misc.toimage",
        "1.3",
        "use Pillow, as in np.asarray(Image.open(path))",
    ),
    Library(
        "scipy",
        "scipy.signal.hann scipy.signal.hamming scipy.signal.kaiser scipy.signal.gaussian",
        "1.13",
        "take it from scipy.signal.windows",
    ),
    Library("setuptools", "pkg_resources", "81"),
    Library(
        "pytorch-ignite",
        "",
        "0.3",
        error="save_interval",
        pattern=r"ModelCheckpoint\(.*\bsave_interval\s*=",
    ),
    Library("timm", "timm.data.transforms._pil_interp timm.models.layers.helpers", "0.5"),
    Library("protobuf", "", "3.21", error="Descriptors cannot (not )?be created directly"),
    Library(
        "scikit-learn",
        "sklearn.utils.linear_assignment_",
        "0.23",
        "use scipy.optimize.linear_sum_assignment",
    ),
    Library(
        "tensorflow",
        "tensorflow.contrib",
        "2",
        "TensorFlow 1 does not install on this Python. For tf.contrib.training.HParams, write "
        "argparse.Namespace with the same arguments",
    ),
)
