"""What the cures must refuse or leave alone, and those that the recordings cannot show."""

import copy
import os
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import apex_compat
from apex_compat.masks import as_mask
from tests import torchscript
from tests.training import Runs, backward, batch, start, wrap

pytestmark = pytest.mark.usefixtures("installed")


def test_a_view_is_not_edited_by_a_value_that_needs_a_gradient():
    weight = nn.Parameter(torch.zeros(2))
    with pytest.raises(RuntimeError, match="view of a leaf"):
        weight[0] = torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match="a leaf Variable"):
        weight += 1
    assert weight.tolist() == [0, 0]


def test_labels_that_have_lost_a_fraction_are_refused():
    label = torch.full((2,), 1)
    assert F.binary_cross_entropy(torch.ones(2), label) == 0
    with pytest.raises(RuntimeError, match="Long"):
        F.binary_cross_entropy(torch.ones(2), label.fill_(0.9))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: F.binary_cross_entropy(torch.rand(2, 3), torch.rand(3, 2)), ValueError),
        (lambda: torch.ones(2).long().clamp_(max=torch.ones(2)), RuntimeError),
        (lambda: torch.ones(2).long().div_(2.5), RuntimeError),
        (lambda: np.array([[1], [1, 2]], float), ValueError),
        (lambda: random.sample({1: 2}, 1), TypeError),
        (lambda: torch.optim.SGD([batch()]).never_existed, AttributeError),
    ],
)
def test_what_was_refused_then_is_refused_now(call, error):
    with pytest.raises(error) as caught:
        call()
    assert caught.value.__context__ is None


def test_a_library_still_gets_numpys_error_for_ragged_rows(write, load, monkeypatch):
    code = "import numpy\ndef array(rows): return numpy.array(rows)"
    monkeypatch.syspath_prepend(write("site-packages/library.py", code).parent)
    with pytest.raises(ValueError, match="inhomogeneous"):
        load("library").array([[1], []])


def test_patched_functions_keep_their_names_and_their_places_in_tables():
    for function in (np.array, np.stack, torch.Tensor.add_, F.binary_cross_entropy, torch.stft):
        assert pickle.loads(pickle.dumps(function)) is function
    assert {np.stack.__wrapped__: 1}[np.stack] == 1 and copy.deepcopy(np.array) is np.array
    assert torch.tensor([torch.tensor(1.0), torch.tensor(2.0)]).tolist() == [1, 2]
    lazy = nn.LazyLinear(2)
    lazy.load_state_dict(nn.Linear(3, 2).state_dict())
    assert lazy.weight.shape == (2, 3)


def uses_patched_calls(x, target):
    y = x * 1
    y += 1
    y[0] = 0.5
    y.mul_(0.25).clamp_(0, 1)
    return F.binary_cross_entropy(1 - y, target) + torch.full((1,), 1.0) / 2


@pytest.mark.slow
@pytest.mark.parametrize("as_torch", [None, "1.1"])
def test_patched_calls_compile_into_one_graph_and_script(as_torch):
    inputs = batch(), batch().abs()
    expected = uses_patched_calls(*inputs)
    torch.compiler.reset()
    with apex_compat.install(as_torch=as_torch):
        compiled = torch.compile(uses_patched_calls, backend="aot_eager", fullgraph=True)
        assert_close(compiled(*inputs), expected)
        assert_close(torchscript.script(uses_patched_calls)(*inputs), expected)
        with torch.device("meta"):
            assert torch.full((1,), 1).is_meta


@pytest.mark.slow
def test_numpys_patched_functions_compile(python, write):
    code = "lambda x: torch.from_numpy(np.stack([x.numpy(), np.array([2.0], np.float32)]))"
    compiled = f"torch.compile({code}, backend='eager', fullgraph=True)"
    script = write("a.py", f"import numpy as np, torch\nprint({compiled}(torch.ones(1)).tolist())")
    assert python("-m", "apex_compat", "run", script).stdout == "[[1.0], [2.0]]\n"


def test_uninstalling_takes_every_cure_back():
    apex_compat.uninstall()
    owners = torch.Tensor, torch.optim.Optimizer, torch.autograd.Function, nn.Module, F, random
    before = [dict(vars(owner)) for owner in owners], np.array, type(torch.fft)
    with apex_compat.install(as_torch="1.0"):
        assert np.array is not before[1]
    assert ([dict(vars(owner)) for owner in owners], np.array, type(torch.fft)) == before
    assert np.array is before[1]


def test_a_convolution_may_leave_out_its_padding_mode():
    layer = nn.modules.conv._ConvNd(1, 2, (3,), (1,), (0,), (1,), False, (0,), 1, True)
    assert (layer.padding_mode, layer.weight.shape) == ("zeros", (2, 1, 3))


def test_text_is_measured_from_the_top_of_its_line():
    from PIL import Image, ImageDraw, ImageFont

    image, font = Image.new("L", (80, 80)), ImageFont.load_default()
    draw = ImageDraw.Draw(image)
    for text in ("Ag", "Ag\nA"):
        draw.text((0, 0), text, 255, font)
        assert draw.textsize(text, font) == pytest.approx(image.getbbox()[2:], abs=1)
    assert font.getsize("Ag") == draw.textsize("Ag")


def test_an_old_function_trains_under_amp(device):
    class Reverse(torch.autograd.Function):
        def forward(self, x):
            assert x.dtype == torch.float32
            return x * 1

        def backward(self, grad):
            return -grad

    model, optimizer = start(Runs(lambda h: Reverse()(h)).to(device), "O1", loss_scale=1)
    with pytest.warns(UserWarning, match="now runs in fp32"):
        backward(model(batch(device)).sum(), optimizer)
    assert_close(model.weight.grad[0], -batch(device).sum(0), atol=1e-2, rtol=0)


@pytest.mark.parametrize("url", [False, True])
def test_a_port_above_65535_wraps_around(url, monkeypatch):
    port = dist.TCPStore("127.0.0.1", 0, is_master=True).port
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port + 2**16))
    method = f"tcp://127.0.0.1:{port + 2**16}" if url else "env://"
    dist.init_process_group("gloo", init_method=method, rank=0, world_size=1)
    dist.destroy_process_group()
    assert url or os.environ["MASTER_PORT"] == str(port)


@pytest.mark.gpu
def test_a_cpu_tensor_takes_gpu_indices_in_both_passes():
    x, mask = torch.arange(3.0, requires_grad=True), torch.tensor([True, False, True]).cuda()
    x[mask].sum().backward()
    written = torch.zeros(2, 3)
    written[torch.ones(1).long().cuda(), mask] = 2
    assert x.grad.tolist() == [1, 0, 1] and written.tolist() == [[0, 0, 0], [2, 0, 2]]
    assert x.cuda()[mask].is_cuda
    apex_compat.uninstall()
    with pytest.raises(RuntimeError, match="indices should be"):
        x[mask]


@pytest.mark.gpu
def test_lengths_may_be_on_the_gpu():
    lengths = torch.tensor([1, 2]).cuda()
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2).cuda(), lengths, False, False)
    assert packed.batch_sizes.tolist() == [2, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_a_replica_lists_its_own_weights(level):
    class Net(nn.Sequential):
        def forward(self, x):
            assert next(self.parameters()).device == x.device
            return super().forward(x) * len(list(self.parameters()))

    model = wrap(Net(nn.Linear(4, 4), nn.Linear(4, 1)).cuda(), level)
    assert_close(nn.DataParallel(model)(batch("cuda")), model(batch("cuda")), atol=1e-2, rtol=0)


KEEP, OTHER = torch.tensor([1, 1, 0, 0]).byte(), torch.tensor([1, 0, 1, 0]).byte()


@pytest.mark.parametrize(
    "mask", [~KEEP, ~KEEP | OTHER, ~KEEP * OTHER, ~KEEP * ~OTHER, ~KEEP + ~OTHER, ~KEEP.long()]
)
def test_a_mask_that_was_inverted_bitwise_is_refused(mask):
    with pytest.raises(RuntimeError, match="as-torch"):
        as_mask(mask)


@pytest.mark.parametrize("mask", [KEEP, KEEP + OTHER, KEEP * 255, KEEP[:2], KEEP.float(), KEEP[:0]])
def test_any_other_mask_is_true_where_it_is_not_zero(mask):
    assert torch.equal(as_mask(mask), mask != 0)


@pytest.mark.parametrize("as_torch", [None, "1.1"])
def test_a_mask_that_is_inverted_out_of_sight_is_right_or_refused(as_torch, write, load):
    code = "import torch\ndef hide(x, m): return x.masked_fill(m, 0)\ndef f(k): return hide(k, ~k)"
    write("old.py", code)
    with apex_compat.install(as_torch=as_torch):
        if as_torch:
            assert load("old").f(KEEP).tolist() == [1, 1, 0, 0]
        else:
            with pytest.raises(RuntimeError, match="inverted with ~"):
                load("old").f(KEEP)


def test_as_torch_leaves_installed_packages_todays_values(write, load, monkeypatch):
    monkeypatch.syspath_prepend(write("site-packages/library.py", "half = lambda x: x / 2").parent)
    with apex_compat.install(as_torch="1.4.0"):
        assert (load("library").half(torch.tensor(3)), torch.tensor(3) / 2) == (1.5, 1)


def test_as_torch_keeps_zeroed_gradients_under_amp():
    with apex_compat.install(as_torch="1.7"):
        model, optimizer = start(Runs(lambda h: h), "O1")
        backward(model(batch()).sum(), optimizer)
        optimizer.zero_grad()
    assert model.weight.grad.eq(0).all()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"as_torch": 1.4}, TypeError),
        ({"as_torch": "0.4"}, ValueError),
        ({"as_torch": "1.14"}, ValueError),
        ({"trust": "no such file"}, ValueError),
        ({"trust": True}, TypeError),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, error):
    with pytest.raises(error, match=str(*options.values())):
        apex_compat.install(**options)
    assert (1 - torch.tensor(True)).item() is False
