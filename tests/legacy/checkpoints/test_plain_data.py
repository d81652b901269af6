"""Plain data loads with no option, and is what torch's unrestricted reader gives."""

import argparse
import array
import collections
import datetime
import gzip
import io
import pathlib
import pickle
import types
import zipfile

import numpy
import pytest
import torch

from tests.legacy.checkpoints import write_data
from tests.legacy.checkpoints.files import (
    around,
    described,
    each_format,
    loaded,
    needs_guard,
    rezipped,
    saved,
    tar,
)

pytestmark = [
    needs_guard,
    pytest.mark.usefixtures("installed"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # torch's, on sparse and quantized tensors
]
DATA = pathlib.Path(__file__).with_name("data")
each_protocol = pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])


def standard_values():
    zone = datetime.timezone(datetime.timedelta(hours=2), "east")
    return [
        [None, True, -(2**80), 0.1, 1j, "é\ud800", b"", b"\xff", bytearray(b"\xfe"), ..., float],
        [{1, (2, "a")}, frozenset({-1, -2}), range(1, 10**18), slice(1, None), {(1, 2.0): [()]}],
        collections.deque([1, 2], maxlen=3),
        collections.defaultdict(set, word={2}),
        collections.defaultdict(collections.OrderedDict, a=collections.OrderedDict(b=1)),
        collections.Counter("hello"),
        [collections.ChainMap({1: 2}, {}), collections.UserDict(a=1), collections.UserList([1])],
        array.array("f", [0.5]),
        argparse.Namespace(data=pathlib.Path("a/b"), more=types.SimpleNamespace(items=1)),
        [datetime.datetime(2020, 2, 29, tzinfo=zone), datetime.date.max, datetime.time(1, 2)],
    ]


def numpy_values():
    grid = numpy.arange(24).reshape(2, 3, 4)
    record = [("id", "i1"), ("box", ">f4", (2,))]
    return [
        [grid.astype(code) for code in ("?", "u1", "f2", ">i4", "c8", "S3", "U2", "m8[25s]")],
        [grid.T, grid.transpose(1, 0, 2), grid[:, ::2], numpy.empty((0, 3)), numpy.array(1.5)],
        [numpy.float64(0.1), numpy.bool_(True), numpy.str_(""), numpy.str_("é"), numpy.int8],
        [
            numpy.datetime64("2020-01-01"),
            numpy.dtype("f4"),
            numpy.random.RandomState(0).get_state(),
        ],
        [numpy.ones(2, record), numpy.ones(2, numpy.dtype(record, align=True))],
        numpy.array([[[1], None], ["a", (2, 3)]], dtype=object).T,
    ]


def torch_values():
    grid = torch.arange(12.0).view(3, 4)
    tagged, parameter = grid.clone(), torch.nn.Parameter(grid.half())
    tagged.origin, parameter.model_parallel = "test", True
    scales, zeros = torch.tensor([0.5, 0.25, 1.0]), torch.tensor([0, 1, 2])
    return [
        [grid, grid.T, grid[1:, 2], torch.ones(1).expand(5), torch.empty(0, 2), torch.tensor(3)],
        [grid.bfloat16(), grid.cfloat().conj(), grid.clone().requires_grad_(), tagged, parameter],
        [torch.Size([2, 3]), torch.device("cuda", 1), torch.float16, torch.strided],
        [grid.to_sparse(), grid.to_sparse_csr(), grid.to_sparse_bsc((1, 2)), grid.to("meta")],
        torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8),
        torch.quantize_per_channel(grid, scales, zeros, 0, torch.quint8),
        torch.nn.BatchNorm1d(2).state_dict(),
    ]


@each_format
@each_protocol
@pytest.mark.parametrize("values", [standard_values, numpy_values, torch_values])
def test_values_come_back_as_torch_unpickles_them(values, protocol, zipped):
    content = saved(values(), zipped, protocol)
    assert described(loaded(content)) == described(loaded(content, weights_only=False))


def test_tensors_that_only_the_zip_format_holds():
    grid = torch.arange(4.0)
    values = [grid.to(torch.uint16), grid.to(torch.float8_e5m2)]
    if torch.__version__ < "2.15":  # later releases do not count them as plain data
        values.append(torch.nested.nested_tensor([grid, grid[:2]]))
    assert described(loaded(saved(values))) == described(values)
    assert loaded(saved(torch.UntypedStorage([1, 2]))).tolist() == [1, 2]


@pytest.mark.parametrize("path", sorted(DATA.iterdir()), ids=lambda path: path.stem)
@pytest.mark.parametrize("options", [{}, {"encoding": "latin1"}, {"weights_only": True}], ids=str)
def test_files_of_old_releases(path, options):
    checkpoint = torch.load(path, **options)
    expected = write_data.values()
    assert checkpoint["norm"]._metadata == {"": {"version": 2}}
    assert described(checkpoint) == described(expected)
    checkpoint["state"]["weight"].zero_()
    assert checkpoint["state"]["column"].tolist() == [0, 0]


def test_python_2_text_follows_the_encoding():
    content = around(b"\x80\x02U\x04caf\xe9.", zipped=False)
    assert loaded(content, encoding="latin1") == "café"
    assert loaded(content, encoding="bytes") == b"caf\xe9"
    assert loaded(content, errors="ignore") == "caf"
    with pytest.raises(UnicodeDecodeError):
        loaded(content)
    with pytest.raises(TypeError):
        loaded(content, encodng="latin1")
    checkpoint = torch.load(DATA / "torch1.4.0-python2.pt", encoding="bytes")
    assert checkpoint[b"numpy"][0] == -0.75 and checkpoint[b"state"][b"column"].tolist() == [6, 10]


def test_the_tar_format(tmp_path):
    (path := tmp_path / "resnet.pth").write_bytes(tar())
    state = torch.load(path)
    assert state["weight"].tolist() == [[1, 3], [2, 4]] and state["bias"].tolist() == [2, 3, 4]
    assert described(state) == described(torch.load(path, weights_only=False))
    state["bias"].zero_()
    assert state["weight"].tolist() == [[1, 0], [0, 0]]


@each_format
def test_shared_and_circular_values_keep_their_identity(zipped):
    table, parent = numpy.arange(3), {"children": []}
    parent["children"] += [{"parent": parent} for _ in range(3000)]
    first, second, parent = loaded(saved([table, table, parent], zipped))
    assert first is second and first.tolist() == [0, 1, 2]
    assert parent["children"][-1]["parent"] is parent


@each_format
@each_protocol
def test_a_yacs_config(zipped, protocol):
    config = pytest.importorskip("yacs.config").CfgNode({"TRAIN": {"EPOCHS": 3, "SIZE": (2, 2)}})
    config.freeze()
    result = loaded(saved(config, zipped, protocol))
    assert described(result) == described(config) and result.TRAIN.is_frozen()


def test_an_easydict_is_made_without_its_own_code(tmp_path, load):
    (tmp_path / "easydict.py").write_text("class EasyDict(dict):\n    __setitem__ = None")
    config = load("easydict").EasyDict(lr=0.1)
    config.lr = 0.1
    assert described(loaded(saved(config))) == described(config)


@pytest.mark.parametrize(
    "name",
    [
        "apex.amp.scaler.LossScaler",
        "apex.fp16_utils.loss_scaler.LossScaler",
        "apex.fp16_utils.loss_scaler.DynamicLossScaler",
    ],
)
@each_format
def test_apexs_scalers_load(name, zipped):
    module, _, kind = name.rpartition(".")
    state = argparse.Namespace(cur_scale=512.0)
    if module == "apex.amp.scaler":
        state = argparse.Namespace(
            dynamic=True,
            _loss_scale=512.0,
            _unskipped=7,
            _scale_seq_len=2000,
            _min_loss_scale=None,
            _max_loss_scale=2.0**24,
            _has_overflow=False,
            _overflow_buf=torch.zeros(1, dtype=torch.int32),
        )
    names = b"argparse\nNamespace", f"{module}\n{kind}".encode()
    content = saved(state, zipped)
    content = rezipped(content, lambda _, data: data.replace(*names)) if zipped else content
    scaler = loaded(content if zipped else content.replace(*names))
    assert type(scaler).__name__ == kind
    assert (scaler.loss_scale() if callable(scaler.loss_scale) else scaler.loss_scale) == 512


class Vouched:
    def __init__(self):
        self.tokens = [1, 2]


class VouchedTensor(torch.Tensor):
    pass


@each_format
def test_what_the_program_adds_to_the_safe_globals_loads(zipped):
    content = saved([Vouched(), torch.ones(2).as_subclass(VouchedTensor)], zipped)
    with torch.serialization.safe_globals([Vouched, VouchedTensor]):
        record, tensor = loaded(content)
    assert record.tokens == [1, 2] and type(tensor) is VouchedTensor and tensor.tolist() == [1, 1]
    with pytest.raises(pickle.UnpicklingError, match="Vouched"):
        loaded(content)


def saved_on_a_gpu(zipped):
    content, tags = saved(torch.arange(3.0), zipped), (b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1")
    return rezipped(content, lambda _, d: d.replace(*tags)) if zipped else content.replace(*tags)


@each_format
def test_each_form_of_map_location(zipped, device):
    def move(storage, tag):
        assert tag == "cuda:1"
        return storage.cuda(0) if device == "cuda" else storage

    name = "cuda:0" if device == "cuda" else "cpu"
    for place in (name, torch.device(name), {"cuda:1": name}, move):
        tensor = loaded(saved_on_a_gpu(zipped), place)
        assert tensor.device == torch.device(name) and tensor.tolist() == [0, 1, 2]
    assert loaded(saved_on_a_gpu(zipped), map_location="meta").is_meta


@pytest.mark.gpu
@each_format
def test_tensors_return_to_their_gpu(zipped):
    weight = torch.arange(4.0, device="cuda")
    whole, part = loaded(saved([weight, weight[2:]], zipped), lambda storage, tag: None)
    assert whole.is_cuda and part.tolist() == [2, 3] and part.data_ptr() == whole[2:].data_ptr()


@each_format
def test_an_error_of_map_location_is_not_blamed_on_the_file(zipped):
    with pytest.raises(RuntimeError, match="nowhere") as error:
        loaded(saved(torch.ones(1), zipped), "nowhere")
    assert "refused" not in str(error.value)


def test_mmap_maps_the_file(tmp_path):
    content = saved({"w": torch.full((4,), 7, dtype=torch.uint8), "seen": {1}}, protocol=4)
    (path := tmp_path / "model.pt").write_bytes(content)
    weight = torch.load(path, mmap=True)["w"]
    with open(path, "r+b") as file:
        file.seek(content.index(b"\7\7\7\7"))
        file.write(b"\1")
    assert weight.tolist() == [1, 7, 7, 7]
    with pytest.raises(ValueError, match="mmap"):
        loaded(content, mmap=True)
    with pytest.raises(RuntimeError, match="mmap"):
        torch.load(DATA / "torch1.4.0-python3.pt", mmap=True)


@pytest.mark.parametrize("opener", [open, gzip.open, lambda path, mode: open(path, mode, 0)])  # noqa: SIM115
def test_checkpoints_follow_each_other_in_a_stream(tmp_path, opener, capsys):
    with opener(tmp_path / "log", "wb") as file:
        file.write(b"head" + tar())
        for step, zipped in enumerate([False, False, True, True, True]):
            file.write(saved(torch.tensor(step), zipped))
    with opener(tmp_path / "log", "rb") as file:
        file.read(4)
        assert list(torch.load(file)) == ["weight", "bias"]
        assert [torch.load(file).item() for _ in range(5)] == [0, 1, 2, 3, 4]
        with pytest.raises(EOFError):
            torch.load(file)
    assert capsys.readouterr().err == ""


def test_a_checkpoint_that_was_zipped_again():
    content = rezipped(saved(torch.zeros(10**6)), compression=zipfile.ZIP_DEFLATED)
    assert torch.equal(loaded(content), torch.zeros(10**6))


def test_a_safetensors_file_is_left_to_torch(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    assert torch.load(tmp_path / "model.safetensors")["w"].tolist() == [1, 1]


def test_load_and_save_can_still_be_sent_to_a_worker():
    assert pickle.load(io.BytesIO(pickle.dumps([torch.load, torch.save]))) == [
        torch.load,
        torch.save,
    ]
