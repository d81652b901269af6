import argparse
import io
import pathlib
import pickle
import zipfile

import pytest
import torch

import apex_compat

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.load unpickles anything")


class RunsCode:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def saved(value, old=b"", new=b""):
    """A checkpoint with a name replaced. It has the format before torch 1.6 where that loads."""
    file, edited = io.BytesIO(), io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=torch.__version__ >= "2.15")
    if not zipfile.is_zipfile(file):
        return io.BytesIO(file.getvalue().replace(old, new))
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(edited, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return io.BytesIO(edited.getvalue())


@pytest.mark.parametrize("numpy_core", [b"numpy.core", b"numpy._core"])
def test_arguments_and_numpy_values_load(installed, numpy_core):
    numpy = pytest.importorskip("numpy")
    arguments = argparse.Namespace(lr=0.1, data=pathlib.Path("data"), layers=range(3))
    arrays = [numpy.float32(0.5), numpy.arange(3), numpy.array(["é"]), numpy.empty(0)]
    ours = numpy.empty(0).__reduce__()[0].__module__.removesuffix(".multiarray").encode()
    loaded = torch.load(saved([arguments, arrays], ours, numpy_core))
    assert loaded[0] == arguments
    assert repr(loaded[1]) == repr(arrays)


@pytest.mark.parametrize(
    "name",
    [
        "apex.amp.scaler.LossScaler",
        "apex.fp16_utils.loss_scaler.LossScaler",
        "apex.fp16_utils.loss_scaler.DynamicLossScaler",
    ],
)
def test_apexs_scalers_load(installed, name):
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
    scaler = torch.load(saved(state, b"argparse\nNamespace", f"{module}\n{kind}".encode()))
    assert type(scaler).__name__ == kind
    assert (scaler.loss_scale() if callable(scaler.loss_scale) else scaler.loss_scale) == 512


def test_code_in_a_checkpoint_runs_only_when_it_is_trusted(tmp_path):
    proof, checkpoint = tmp_path / "proof", tmp_path / "model.pt"
    torch.save(argparse.Namespace(payload=RunsCode(proof)), checkpoint)
    refusal = r"model\.pt: it holds _?io\.open.*--trust-checkpoints.*arbitrary code"
    with apex_compat.install(), pytest.raises(pickle.UnpicklingError, match=refusal):
        torch.load(checkpoint, "cpu")
    with apex_compat.install(trust_checkpoints=True):
        with pytest.raises(pickle.UnpicklingError):
            torch.load(checkpoint, weights_only=True)
        assert not proof.exists()
        torch.load(checkpoint).payload.close()
    assert proof.exists()


def test_arrays_of_objects_are_not_plain_data(installed):
    numpy = pytest.importorskip("numpy")
    with pytest.raises(pickle.UnpicklingError, match="ObjectDType"):
        torch.load(saved(numpy.array([None])))


def test_load_can_still_be_sent_to_a_worker(installed):
    assert pickle.loads(pickle.dumps(torch.load)) is torch.load
