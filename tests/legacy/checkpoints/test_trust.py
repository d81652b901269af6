"""Objects load only from what this run saved, and from what the user trusts."""

import argparse
import fractions
import io
import os
import pickle

import numpy
import pytest
import torch
import torch.utils.model_zoo

import apex_compat
from apex_compat._legacy import checkpoints
from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.notices import Notices
from tests.legacy.checkpoints.files import RunsCode, each_format, loaded, needs_guard, saved, tar

pytestmark = needs_guard
THIRD = fractions.Fraction(1, 3)


def refused(match="not plain data"):
    return pytest.raises(pickle.UnpicklingError, match=match)


@each_format
@pytest.mark.parametrize("protocol", [2, 5])
def test_what_this_run_saved_loads_under_any_name(installed, tmp_path, zipped, protocol):
    model, table = torch.nn.Linear(2, 2), numpy.ones((300, 300), order="F")
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save([model, table], tmp_path / "partial", **options)
    path = (tmp_path / "partial").rename(tmp_path / "best.pt")
    for result, _ in (torch.load(path), loaded(path.read_bytes(), "cpu")):
        assert type(result) is torch.nn.Linear and torch.equal(result.weight, model.weight)
    with refused("Linear.*no option overrides weights_only=True"):
        torch.load(path, weights_only=True)


def test_saving_writes_the_same_bytes(installed):
    value, file = [torch.ones(3), THIRD], io.BytesIO()
    torch.save(obj=value, f=file)
    assert file.getvalue() == saved(value)


@each_format
def test_a_later_run_does_not_know_what_an_earlier_one_saved(tmp_path, zipped):
    with apex_compat.install():
        torch.save(THIRD, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    with apex_compat.install(), refused():
        torch.load(tmp_path / "last.pt")


@each_format
def test_a_file_swapped_at_any_moment_runs_no_code(installed, tmp_path, zipped):
    class Swapped(io.BytesIO):
        def seek(self, *args):
            nonlocal countdown
            if (countdown := countdown - 1) == 0:
                self.getbuffer()[:] = hostile
            return super().seek(*args)

    own = io.BytesIO()
    # Of one length, and so with the same zip directory but for the checksum.
    torch.save(RunsCode(tmp_path / "ours"), own, _use_new_zipfile_serialization=zipped)
    hostile = own.getvalue().replace(b"/ours", b"/evil")
    outcomes = set()
    for moment in range(1, 60):
        countdown = moment
        try:
            torch.load(Swapped(own.getvalue())).close()
            outcomes.add("loaded")
        except pickle.UnpicklingError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"} and os.listdir(tmp_path) == ["ours"]


@pytest.mark.slow
def test_a_child_process_shares_what_it_saved(installed, python, tmp_path):
    done = python("-c", "import fractions, torch; torch.save(fractions.Fraction(1, 3), 'a.pt')")
    assert done.returncode == 0, done.stderr
    assert torch.load(tmp_path / "a.pt") == THIRD


def test_records_in_a_folder_that_others_can_write_do_not_count(tmp_path):
    folder, file = tmp_path / "run", io.BytesIO()
    with Hooks() as hooks:
        checkpoints.install(hooks, Notices(str(folder)), False, [])
        torch.save(THIRD, file)
    with Hooks() as hooks:  # as another process of the run
        checkpoints.install(hooks, Notices(str(folder)), False, [])
        assert loaded(file.getvalue()) == THIRD
        folder.chmod(0o777)
        with refused():
            loaded(file.getvalue())


@each_format
def test_objects_with_other_tensors_than_were_saved_are_refused(installed, zipped):
    file, text = io.BytesIO(), torch.tensor(list(b"harmless"), dtype=torch.uint8)
    torch.save([THIRD, text], file, _use_new_zipfile_serialization=zipped)
    assert loaded(file.getvalue())[0] == THIRD
    with refused():
        loaded(file.getvalue().replace(b"harmless", b"tampered"))


@each_format
def test_own_objects_follow_each_other_in_a_stream(installed, tmp_path, zipped):
    with open(tmp_path / "log", "wb") as file:
        for step in (1, 2, 3):
            torch.save([THIRD, torch.ones(step)], file, _use_new_zipfile_serialization=zipped)
    with open(tmp_path / "log", "rb") as file:
        assert [torch.load(file)[1].sum() for _ in range(3)] == [1, 2, 3]


@each_format
def test_the_weights_of_plain_data_are_not_hashed(tmp_path, zipped):
    state = {"args": argparse.Namespace(lr=numpy.ones(1)), "seen": {b"a"}}
    state["model"] = torch.nn.Linear(2, 2).state_dict(keep_vars=True)
    with Hooks() as hooks:
        checkpoints.install(hooks, Notices(str(tmp_path)), False, [])
        torch.save(state, io.BytesIO(), _use_new_zipfile_serialization=zipped)
    assert [name.partition("-")[0] for name in os.listdir(tmp_path)] == ["plain"]


def test_trust_covers_one_file_or_folder(tmp_path):
    for name in ("runs/deep/a.pt", "runs2/a.pt", "one.pt", "other.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(saved(THIRD))
    (tmp_path / "runs/link.pt").symlink_to(tmp_path / "other.pt")
    with apex_compat.install(trust=[tmp_path / "runs", tmp_path / "one.pt"]):
        for name in ("runs/deep/a.pt", "one.pt"):
            with open(tmp_path / name, "rb") as file:
                assert torch.load(file) == torch.load(tmp_path / name) == THIRD
        for name in ("runs2/a.pt", "other.pt", "runs/link.pt", "runs/../other.pt"):
            with refused():
                torch.load(tmp_path / name)
        with refused():
            torch.load(tmp_path / "one.pt", weights_only=True)
        stream = io.BytesIO(saved(THIRD))
        stream.name = str(tmp_path / "one.pt")
        with refused():
            torch.load(stream)


def test_trusting_all_runs_code_unless_the_call_forbids_it(tmp_path):
    proof = tmp_path / "proof"
    with apex_compat.install(trust_checkpoints=True):
        with refused():
            loaded(saved(RunsCode(proof)), weights_only=True)
        assert not proof.exists()
        stream = io.BytesIO(saved(RunsCode(proof)) + saved(THIRD))
        torch.load(stream).close()
        assert torch.load(stream) == THIRD and proof.exists()


def test_the_callers_choice_and_torchs_variables_hold(installed, monkeypatch):
    assert loaded(saved(THIRD), weights_only=False) == loaded(saved(THIRD), None, pickle) == THIRD
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="NO_WEIGHTS_ONLY"):
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        assert loaded(saved(THIRD)) == THIRD
    torch.save(THIRD, io.BytesIO())
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with refused():
        loaded(saved(THIRD))


def test_a_cached_download_keeps_torchs_default_and_is_checked_on_request(tmp_path, installed):
    (tmp_path / "resnet.pth").write_bytes(tar())
    (tmp_path / "object.pth").write_bytes(saved(THIRD))

    def fetch(name, **options):
        return torch.utils.model_zoo.load_url((tmp_path / name).as_uri(), str(tmp_path), **options)

    assert fetch("resnet.pth", weights_only=True)["bias"].tolist() == [2, 3, 4]
    assert fetch("object.pth") == THIRD
    with refused():
        fetch("object.pth", weights_only=True)


def test_a_refusal_reaches_stderr_once_with_the_file_its_content_and_the_fix(
    installed, tmp_path, capsys
):
    (path := tmp_path / "last.pt").write_bytes(saved({"epoch": 40, "ratio": THIRD}, protocol=4))
    for _ in range(2):
        with refused() as error:
            torch.load(path)
    message = str(error.value)
    assert capsys.readouterr().err == f"apex_compat: {message}\n"
    for part in ("last.pt: it holds fractions.Fraction", f"--trust {path}", "--trust-checkpoints"):
        assert part in message
    assert "damaged" not in message
