"""The wheel, built from the sdist and installed outside the checkout, runs the main job."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = ("apex_compat", "csrc", "setup.py", "pyproject.toml", "README.md", "LICENSE")


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_wheel_holds_every_source_and_trains_on_compiled_kernels(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    run("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    shutil.rmtree(source)

    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    files = [*(ROOT / "apex_compat").rglob("*.py"), *(ROOT / "csrc").rglob("*.*")]
    expected = {str(path.relative_to(ROOT)).replace("csrc", "apex_compat/csrc") for path in files}
    assert (expected | {"apex_compat/py.typed"}) - set(zipfile.ZipFile(wheel).namelist()) == set()

    run("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run("-c", "import apex_compat as a; print(a.__file__)", **options).startswith(str(site))
    demo = ROOT / "migrations/char_lm/train.py"
    output = run(demo, "--steps", "40", "--check-resume", **options)
    assert "plain torch" not in output
    assert "bit for bit" in output
