"""No other file runs code or exhausts the machine, and each is told what it is."""

import io
import pickle
import sys
import tarfile
import zipfile

import numpy
import pytest
import torch

from tests.legacy.checkpoints.files import (
    RunsCode,
    around,
    loaded,
    needs_guard,
    rezipped,
    saved,
    tar,
)

pytestmark = needs_guard


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_hostile_files_are_refused_within_caps_on_memory_and_time(python):
    done = python("-m", "tests.legacy.checkpoints.hostile", 600, OMP_NUM_THREADS="1")
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr[-2000:]


def test_code_runs_from_no_part_of_any_format(installed, tmp_path):
    payload = RunsCode(tmp_path / "proof")
    pickled, stream = pickle.dumps(payload, 2), saved(None, zipped=False)
    files = [saved(payload, zipped, protocol) for zipped in (True, False) for protocol in range(6)]
    files += [tar(payload), pickled, saved(numpy.array([payload]))]
    files += [stream.replace(pickle.dumps(part, 2), pickled) for part in (1001, [])]
    for content in files:
        with pytest.raises(pickle.UnpicklingError, match=r"io\.open|did not write"):
            loaded(content)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["zip", "stream", "tar"])
def test_a_file_cut_anywhere_is_called_damaged(installed, kind):
    value = {"w": torch.ones(3), "seen": {1}}
    content = tar().rstrip(b"\0") if kind == "tar" else saved(value, kind == "zip")
    # A tar is known by its first header.
    for length in range(262, len(content), 37) if kind == "tar" else range(0, len(content), 3):
        with pytest.raises(pickle.UnpicklingError, match="damaged") as error:
            loaded(content[:length])
        assert isinstance(error.value, RuntimeError)  # what torch raises for a cut zip


def test_an_intact_file_of_another_kind_is_not_called_damaged(installed):
    arrays, folder = io.BytesIO(), io.BytesIO()
    numpy.savez(arrays, w=[1])
    with tarfile.open(fileobj=folder, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("weights.pt"))
    script = io.BytesIO(rezipped(saved(None)))
    with zipfile.ZipFile(script, "a") as archive:
        archive.writestr("archive/constants.pkl", pickle.dumps(()))
    for content, cause in [
        (arrays.getvalue(), "a zip archive that torch.save did not write"),
        (folder.getvalue(), "a tar archive that torch.save did not write"),
        (script.getvalue(), "TorchScript.*--trust-checkpoints"),
        (b"version https://git-lfs", "starts with b'version https"),
        (pickle.dumps({"epoch": 1}), "torch.save did not write it"),
        (around(b"cmodels\nNet\n."), "holds models.Net"),
        (saved(numpy.zeros(1, [("a", "O")])), "holds numpy.dtype in a form"),
    ]:
        with pytest.raises(pickle.UnpicklingError, match=cause) as error:
            loaded(content)
        assert "damaged" not in str(error.value)


def test_a_missing_file_raises_as_ever_and_says_nothing(installed, tmp_path, capsys):
    with pytest.raises(FileNotFoundError):
        torch.load(tmp_path / "last.pt")
    assert capsys.readouterr().err == ""
