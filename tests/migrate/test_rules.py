"""Each rule's rewritten cases, left-alone cases and reports. Every case is also run twice."""

from pathlib import Path

import pytest

from apex_compat.migrate.files import migrate_bytes

NP = "import numpy as np\n"
TORCH = "import torch\n"
MASKS = TORCH + "from apex_compat.masks import as_mask\n"
SCHEDULERS = "from torch.optim import lr_scheduler as s\n"

REWRITTEN = [
    # apex
    ("import apex", "import apex_compat as apex"),
    ("import os, apex as a  # apex", "import os, apex_compat as a  # apex"),
    ("import apex.amp as amp", "import apex_compat.amp as amp"),
    ("import apex.parallel.LARC", "import apex_compat.parallel.LARC, apex_compat as apex"),
    ("import apex, apex.amp", "import apex_compat as apex, apex_compat.amp"),
    ("from apex import amp, parallel", "from apex_compat import amp, parallel"),
    ("from apex.fp16_utils import *", "from apex_compat.fp16_utils import *"),
    ("from \\\n apex . amp import (\n init)", "from \\\n apex_compat . amp import (\n init)"),
    ("if x: import apex; y = 1", "if x: import apex_compat as apex; y = 1"),
    ("s = 'é日本'; import apex", "s = 'é日本'; import apex_compat as apex"),
    ("@d\ndef f():\n\tfrom apex import amp", "@d\ndef f():\n\tfrom apex_compat import amp"),
    # extensions
    ("import amp_C", "from apex_compat import amp_C"),
    ("import amp_C, apex_C as c", "import apex_compat.amp_C as amp_C, apex_compat.apex_C as c"),
    ("from amp_C import multi_tensor_scale", "from apex_compat.amp_C import multi_tensor_scale"),
    ("from dcn_v2 import DCN", "from apex_compat.ops.dcn_v2 import DCN"),
    ("from .DCNv2.dcn_v2 import DCN", "from apex_compat.ops.dcn_v2 import DCN"),
    ("from.dcn_v2 import DCN", "from apex_compat.ops.dcn_v2 import DCN"),
    ("import depthwise_conv3d", "from apex_compat.ops import depthwise as depthwise_conv3d"),
    (
        "import _ext as b\nb.dcn_v2_forward(x)",
        "from apex_compat.ops import dcn_v2_ext as b\nb.dcn_v2_forward(x)",
    ),
    # names in strings
    ("__import__('apex')", "__import__('apex_compat')"),
    (
        "import importlib\nimportlib.import_module('.amp', package='apex')",
        "import importlib\nimportlib.import_module('.amp', package='apex_compat')",
    ),
    (
        'from importlib import import_module as load\nload("fused_layer_norm_cuda")',
        'from importlib import import_module as load\nload("apex_compat.fused_layer_norm_cuda")',
    ),
    (
        "import importlib.util\nimportlib.util.find_spec('apex.amp')",
        "import importlib.util\nimportlib.util.find_spec('apex_compat.amp')",
    ),
    ("import sys\n'apex' not in sys.modules", "import sys\n'apex_compat' not in sys.modules"),
    # removed names
    (NP + "x.astype(np.float), np.int(3)", NP + "x.astype(float), int(3)"),
    (NP + "-np.Inf, np.NINF", NP + '-np.inf, float("-inf")'),
    (NP + "f'{np.NaN}'", NP + "f'{np.nan}'"),
    (NP + "@f(np.float)\ndef g(): pass", NP + "@f(float)\ndef g(): pass"),
    ("from numpy import Inf, zeros", "from numpy import zeros\nfrom numpy import inf as Inf"),
    ("from collections import Iterable, Set", "from collections.abc import Iterable, Set"),
    (
        "if x:\n  from collections import deque, Mapping as M",
        "if x:\n  from collections import deque\n  from collections.abc import Mapping as M",
    ),
    (
        "from collections import (Sized,  # a\n    deque)",
        "from collections import (  # a\n    deque)\nfrom collections.abc import Sized",
    ),
    (
        "import collections\ncollections.Mapping, collections.Sized",
        "import collections.abc\nimport collections\n"
        "collections.abc.Mapping, collections.abc.Sized",
    ),
    ("import pipes\npipes.quote(x)", "import shlex\nimport pipes\nshlex.quote(x)"),
    (
        "from torchvision.transforms import Scale",
        "from torchvision.transforms import Resize as Scale",
    ),
    (
        "import inspect\ninspect.getargspec(f).args",
        "import inspect\ninspect.getfullargspec(f).args",
    ),
    (
        "from torch._six import container_abcs, string_classes, inf",
        "import collections.abc as container_abcs\nstring_classes = (str, bytes)\n"
        "from math import inf",
    ),
    (
        "if x: from torch._six import PY3, int_classes",
        "if x: PY3 = True; int_classes = int",
    ),
    (TORCH + "if torch._six.PY3: pass", TORCH + "if True: pass"),
    ("import torch._six\ntorch._six.string_classes", "import torch\n(str, bytes)"),
    (
        TORCH + "torch.qr(a), torch.cholesky(a)",
        TORCH + "torch.linalg.qr(a), torch.linalg.cholesky(a)",
    ),
    (TORCH + "torch.symeig(a, eigenvectors=True)", TORCH + 'torch.linalg.eigh(a, UPLO="U")'),
    # idioms
    ("x.cuda(0, async=True)", "x.cuda(0, non_blocking=True)"),
    ("x.to(d, async = f('async=1'))", "x.to(d, non_blocking = f('async=1'))"),
    *(
        (TORCH + before, MASKS + after)
        for before, after in [
            ("x.masked_fill_(m, 0)", "x.masked_fill_(as_mask(m), 0)"),
            ("torch.masked_select(x, m)", "torch.masked_select(x, as_mask(m))"),
            ("x.masked_fill(value=0, mask=1 - m)", "x.masked_fill(value=0, mask=~as_mask(m))"),
            ("x.masked_fill(1 - a - b, 0)", "x.masked_fill(as_mask(1 - a - b), 0)"),
            ("x.masked_fill(1 - a * b, 0)", "x.masked_fill(as_mask(1 - a * b), 0)"),
            ("x.masked_fill((~m)[0].t(), 0)", "x.masked_fill((~as_mask(m))[0].t(), 0)"),
            ("x.masked_fill(~a | b, 0)", "x.masked_fill(~as_mask(a) | as_mask(b), 0)"),
            ("x.masked_fill(flags & ~4, 0)", "x.masked_fill(as_mask(flags & ~4), 0)"),
            ("m = ~m\nx.masked_fill(m, 1)", "m = ~m\nx.masked_fill(as_mask(m), 1)"),
            ("m = p.byte()\nx[m & q] = y[~m]", "m = p.byte()\nx[as_mask(m & q)] = y[~as_mask(m)]"),
            ("x[m.to(torch.uint8)] = 0", "x[as_mask(m.to(torch.uint8))] = 0"),
        ]
    ),
    ("x.masked_fill(1. - (a > b), 0)", "x.masked_fill(~(a > b), 0)"),
    ("x.masked_fill(m, 0)", "x.masked_fill(__import__('apex_compat').masks.as_mask(m), 0)"),
    (TORCH + "torch.optim.Adam(p, 1, (0, 0.9))", TORCH + "torch.optim.Adam(p, 1, (0.0, 0.9))"),
    (
        TORCH + "a, b = 0, 0.9\ntorch.optim.AdamW(p, betas=[a, b])",
        TORCH + "a, b = 0, 0.9\ntorch.optim.AdamW(p, betas=[float(a), b])",
    ),
    (
        TORCH + "torch.stft(x, (8))",
        TORCH + "torch.view_as_real(torch.stft(x, (8), onesided=True, return_complex=True))",
    ),
    (
        TORCH + "torch.stft(x, n_fft=8,  # a\n)",
        TORCH
        + "torch.view_as_real(torch.stft(x, n_fft=8,  # a\nonesided=True, return_complex=True))",
    ),
    (
        SCHEDULERS + "s.ReduceLROnPlateau(o, 'min', 0.5, 3, True, 0.1)",
        SCHEDULERS + "s.ReduceLROnPlateau(o, 'min', 0.5, 3, 0.1)",
    ),
    (
        SCHEDULERS + "class S(s._LRScheduler):\n  def f(e): super().__init__(o, e, verbose)",
        SCHEDULERS + "class S(s._LRScheduler):\n  def f(e): super().__init__(o, e)",
    ),
    ("c = a.eq(b)\nf(c[:k].view(-1))", "c = a.eq(b)\nf(c[:k].reshape(-1))"),
    ("criterion(y, t[:, 1:].view(-1))", "criterion(y, t[:, 1:].reshape(-1))"),
    ("c[:k].view(-1).float().sum(0)", "c[:k].reshape(-1).float().sum(0)"),
    ("t = c[:, 1:]\nt.view(-1)", "t = c[:, 1:]\nt.reshape(-1)"),
    ("n = c[:k].view(-1).sum(0)\nn.mul_(2)", "n = c[:k].reshape(-1).sum(0)\nn.mul_(2)"),
    ("import yaml\nyaml.load(open(f))", "import yaml\nyaml.full_load(open(f))"),
    (
        "from collections import (\n  deque,\n  Set,\n)",
        "from collections import (\n  deque,\n\n)\nfrom collections.abc import Set",
    ),
    (
        "from torchvision.models.utils import load_state_dict_from_url",
        "from torch.hub import load_state_dict_from_url",
    ),
    (
        TORCH + "class S(torch.utils.data.Sampler):\n  def f(s, d): super(S, s).__init__(d)",
        TORCH + "class S(torch.utils.data.Sampler):\n  def f(s, d): super(S, s).__init__()",
    ),
    ("x = iter(loader).next()", "x = next(iter(loader))"),
    ("it = iter(loader)\nx = it.next()", "it = iter(loader)\nx = next(it)"),
    (
        "self.b = None\nself.b = iter(a)\nself.b.next()",
        "self.b = None\nself.b = iter(a)\nnext(self.b)",
    ),
    (
        "p.add_argument('--local_rank', type=int)",
        "p.add_argument('--local_rank', '--local-rank', type=int)",
    ),
    (
        "from torch import optim\noptim.lr_scheduler.StepLR(o, verbose=True, gamma=2)",
        "from torch import optim\noptim.lr_scheduler.StepLR(o, gamma=2)",
    ),
]

LEFT_ALONE = [
    "# import apex\n'''from apex import amp'''\napex = 'apex'",
    "import apexpy, my.apex\nfrom . import apex\nfrom .apex import amp\nfrom apex_x import y",
    "from apex_compat import amp\namp.report(), amp._amp_state.loss_scalers, amp.__dict__",
    "import _ext\n_ext.nms(boxes)",
    "from .dcn_v2 import DCN_sep\nfrom dcn_v2 import DCN_sep",
    NP + "np.float32, np.bool, x.float(), other.float",
    NP + "np.float = float",
    NP + "def f(np):\n  return np.float",
    "try:\n  from collections.abc import Set\nexcept ImportError:\n  from collections import Set",
    "async def f():\n  async with a as b: s = 'async=True'",
    "x.masked_fill(m == 0, 1), x.masked_fill(m.eq(0).unsqueeze(1), 1)",
    "m = x > 0\nx.masked_fill(m, 1)",
    "clear(x[:, :2].view(-1))\nself.flat = x[:, :2].view(-1)\nnn.init.ones_(x[:k].view(-1))",
    "def flat(x): return x[:, :2].view(-1)",
    "import paddle\nx.masked_fill(m, 1)",
    "x.view(-1), x[0].view(-1), x[:2].view(-1, 3)",
    "x[:k].view(-1)[0] = 1\nx[:k].view(-1).zero_()\nf(out=x[:k].view(-1))",
    "flat = x[:k].view(-1)\nflat += 1",
    "prefetcher = Prefetcher(loader)\nprefetcher.next()",
    "p.add_argument('--local_rank')\np.add_argument('--local-rank')",
    "import yaml\nyaml.load(f, yaml.SafeLoader), yaml.load(*arguments)",
    "from ruamel.yaml import YAML\nyaml = YAML()\nyaml.load(f)",
    TORCH + "class S(torch.utils.data.RandomSampler):\n  def f(s, d): super().__init__(d)",
    "MyStepLR(o, verbose=True)",
    "class S(Mine):\n  def f(e): super().__init__(o, e, verbose)",
    SCHEDULERS + "s.ReduceLROnPlateau(o, 'min', 0.5, 3, 0.1)",
    "m = p.byte()\ny = x[m]\nx[i] = x[np.zeros(3, np.uint8)] = 0",
    "m = p.byte()\nm = m.long()\nx[m] = 0",
    TORCH + "torch.optim.Adam(p, betas=(b, 0.9)), Adam(p, betas=(0, 0.9))",
    TORCH + "torch.stft(x, 8, return_complex=False), torch.stft(x, **options), librosa.stft(x)",
    TORCH + "torch.load(f, weights_only=True), json.load(f), torch.hub.load(f)",
    "from apex_compat import amp\namp.initialize(m, opt_level='O1')\n"
    "clip_grad_norm_(m.parameters())",
    "from apex_compat import amp\namp.initialize(m, opt_level=level)\n"
    "if half: clip_grad_norm_(amp.master_params(o))\nelse: clip_grad_norm_(m.parameters())",
]

REPORTED = [
    ("\nfrom apex.transformer import parallel_state", 2, "Megatron"),
    ("from apex.contrib import sparsity", 1, "torchao"),
    ("import apex_compat as apex\n\napex.pyprof.nvtx.init()", 3, "torch.profiler"),
    ("from apex_compat.optimizers import FusedLion", 1, "apex.optimizers.FusedLion"),
    ("import mlp_cuda", 1, "apex_compat.mlp"),
    ("import importlib\nimportlib.import_module(f'apex.{x}')", 2, "computed"),
    ("__import__('amp_C')", 1, "import_module"),
    ("run(['python', '-m', 'apex.parallel.multiproc'])", 1, "apex_compat.parallel.multiproc"),
    ("from torch.utils.ffi import create_extension", 1, "cpp_extension"),
    (TORCH + "torch.load(f)", 2, "weights_only"),
    (TORCH + "torch.solve(b, a)", 2, "A comes first"),
    (TORCH + "torch.symeig(a, True, upper=False)", 2, "eigh"),
    (TORCH + 'f"{torch.symeig(a, True)}"', 2, "f-string"),
    (NP + "def f(float):\n  return np.float", 3, "use float"),
    ("import fractions\nfractions.gcd(1, -2)", 2, "never negative"),
    ("import pipes\nshlex = 1\npipes.quote(x)", 3, "shlex.quote"),
    (TORCH + "torch.stft(x, 8, onesided=False)", 2, "if this signal is real"),
    ("from numpy.lib.arraysetops import isin", 1, "import it from numpy"),
    (TORCH + "@torch.jit.script\ndef f(): pass", 2, "torch 2.16"),
    ("import inspect\na, b, c, d = inspect.getargspec(f)", 2, "varkw"),
    ("from torch._six import raise_from", 1, "standard library"),
    ("f(async=True)", 1, "keyword"),
    ("def f(train_iter):\n  train_iter.next()", 2, "next(iterator)"),
    (
        "from apex_compat import amp\namp.initialize(m, o, opt_level='O2')\n"
        "nn.utils.clip_grad_norm_(m.parameters(), 1)",
        3,
        "amp.master_params",
    ),
]


def migrate(text, path=Path("nowhere/train.py")):
    after, findings = migrate_bytes(text.encode(), path)
    return after.decode(), findings


@pytest.mark.parametrize(("before", "after"), REWRITTEN)
def test_rewrites_once(before, after):
    assert migrate(before) == (after, ())
    assert migrate(after) == (after, ())


@pytest.mark.parametrize("text", LEFT_ALONE)
def test_leaves_alone(text):
    assert migrate(text) == (text, ())


@pytest.mark.parametrize(("text", "line", "step"), REPORTED)
def test_reports_the_line_and_the_next_step(text, line, step):
    after, (finding,) = migrate(text)
    assert after == text
    assert finding.line == line
    assert step in finding.message


@pytest.mark.parametrize("name", ["apex", "amp_C", "dcn_v2"])
def test_an_import_of_the_users_own_module_stays(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("def mine(): pass")
    assert migrate(f"import {name}", tmp_path / "train.py")[0] == f"import {name}"
