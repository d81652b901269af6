import itertools
import os
import shutil
import stat
import subprocess

import pytest

from apex_compat.cli import main
from apex_compat.cli import migrate as command

OLD, NEW = b"from apex import amp\r\n", b"from apex_compat import amp\r\n"
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="no git")


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def create(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


@needs_git
def test_the_diff_changes_nothing_and_applies_as_a_patch(project, capfdbinary):
    files = {"a.py": OLD, "sub/b.py": b"# coding: latin-1\n# \xe9\nimport apex"}
    create(project, files)
    assert main(["migrate", "."]) == 0
    assert contents(project) == files
    subprocess.run(["git", "apply", "-p0"], input=capfdbinary.readouterr().out, check=True)
    assert contents(project) == {
        "a.py": NEW,
        "sub/b.py": b"# coding: latin-1\n# \xe9\nimport apex_compat as apex",
    }


def test_check_fails_until_write_has_run_and_the_mode_is_kept(project, capfd):
    script = b"#!/usr/bin/env python\nimport torch\ntorch.load(f)\n"
    create(project, {"train": script + OLD})
    (project / "train").chmod(0o750)
    assert main(["migrate", "--check", "."]) == 1
    assert main(["migrate", ".", "train", "--write"]) == 0
    assert contents(project) == {"train": script + NEW}
    assert stat.S_IMODE((project / "train").stat().st_mode) == 0o750
    assert main(["migrate", "--check", "."]) == 0
    assert "train:3: torch.load" in capfd.readouterr().err


def test_bad_files_are_named_and_do_not_stop_the_rest(project, capfd):
    bad = {"old.py": OLD + b"print 1", "cut.ipynb": b"{", "huge.py": OLD + b"#" * 3_000_000}
    create(project, {**bad, "z.py": OLD})
    assert main(["migrate", "--write", "."]) == 0
    assert contents(project) == {**bad, "z.py": NEW}
    printed = capfd.readouterr().err
    for line in ("old.py:2: skipped", "cut.ipynb:1: skipped", "huge.py: skipped", "3 skipped"):
        assert line in printed


@needs_git
@pytest.mark.parametrize("in_repository", [True, False])
def test_environments_ignored_files_and_copies_of_apex_are_passed_over(project, in_repository):
    others = {
        ".gitignore": b"build/\n*_gen.py\n",
        "build/a.py": OLD,
        "src/a_gen.py": OLD,
        "env/pyvenv.cfg": b"",
        "env/lib/a.py": OLD,
        "conda/conda-meta/history": b"",
        "conda/a.py": OLD,
        "vendor/apex/multi_tensor_apply/a.py": OLD,
    }
    create(project, {**others, "src/a.py": OLD})
    if in_repository:
        subprocess.run(["git", "init", "-q"], check=True)
    main(["migrate", "--write", "."])
    assert contents(project) == {**others, "src/a.py": NEW}
    main(["migrate", "--write", "build"])
    assert (project / "build/a.py").read_bytes() == NEW


def test_links_are_kept_and_never_followed_out_of_the_tree(project, capfd):
    create(project.parent, {"outside/a.py": OLD, "project/real.py": OLD})
    links = {"dir": "../outside", "out.py": "../outside/a.py", "in.py": "real.py", "loop": "."}
    for name, target in links.items():
        (project / name).symlink_to(target)
    os.mkfifo(project / "pipe.py")
    main(["migrate", "--write", "."])
    assert (project.parent / "outside/a.py").read_bytes() == OLD
    assert (project / "in.py").read_bytes() == NEW
    assert all((project / name).is_symlink() for name in links)
    assert "out.py: skipped, a link out of the tree" in capfd.readouterr().err


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_every_file_as_it_was(project, monkeypatch, capfd, step):
    files = {"a.py": OLD, "b.py": OLD, "c.py": OLD}
    create(project, files)
    real, calls = getattr(os, step), itertools.count()

    def fail_the_second_time(*args):
        if next(calls) == 1:
            raise OSError(28, "No space left on device")
        return real(*args)

    monkeypatch.setattr(os, step, fail_the_second_time)
    assert main(["migrate", "--write", "."]) == 2
    assert contents(project) == files
    assert "cannot write b.py: No space left" in capfd.readouterr().err


def test_a_missing_path_is_an_error_before_anything_is_written(project, capfd):
    create(project, {"a.py": OLD})
    with pytest.raises(SystemExit, match="2"):
        main(["migrate", "--write", "a.py", "typo"])
    assert contents(project) == {"a.py": OLD}
    assert "'typo' is not a file or a folder" in capfd.readouterr().err


def test_a_long_run_shows_progress(project, monkeypatch, capfd):
    create(project, {f"{index}.py": OLD for index in range(3)})
    clock = itertools.count(step=10)
    monkeypatch.setattr(command, "monotonic", lambda: next(clock))
    main(["migrate", "--check", "."])
    assert "checked 2 of 3 files" in capfd.readouterr().err


def test_a_large_tree_is_migrated_without_importing_torch(project, python):
    create(project, {f"{index % 7}/{index}.py": OLD for index in range(450)})
    for arguments in (["--help"], ["doctor", "--help"], ["migrate", "--write", "."]):
        result = python("-X", "importtime", "-m", "apex_compat", *arguments, cwd=project)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0
        assert "apex_compat.cli" in imported
        assert not {"torch", "numpy"} & imported
    assert set(contents(project).values()) == {NEW}
