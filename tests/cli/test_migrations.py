"""Every worked example trains to the same losses under ``run`` and after ``migrate --write``."""

import math
import re
import shutil

import pytest

from apex_compat.cli import main
from tests.cli.conftest import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = sorted(script.parent.name for script in ROOT.glob("migrations/*/train.py"))
RUN = ("-m", "apex_compat", "run")
DEMO, NO_APEX = "char_lm", "torch_amp"


def losses(result):
    assert result.returncode == 0, result.stderr
    values = [float(value) for value in re.findall(r"loss (-?[\d.]+|nan|inf)", result.stdout)]
    assert len(values) > 1
    assert all(map(math.isfinite, values))
    return values


@pytest.fixture
def example(tmp_path):
    def copy(name):
        shutil.copytree(ROOT / "migrations" / name, tmp_path, dirs_exist_ok=True)
        return tmp_path

    return copy


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != NO_APEX])
def test_run_and_migrate_give_equal_losses(example, warm_python, name):
    folder = example(name)
    unedited = losses(warm_python(*RUN, "train.py", CUDA_VISIBLE_DEVICES=""))
    assert main(["migrate", "--check", str(folder)]) == (name != DEMO)
    assert main(["migrate", "--write", str(folder)]) == 0
    assert losses(warm_python("train.py", CUDA_VISIBLE_DEVICES="")) == unedited


@pytest.mark.parametrize("name", ["checkpoint_planner", "conv_gru", "reversible_net"])
def test_a_model_that_used_to_crash_learns_as_in_fp32(example, warm_python, name):
    example(name)
    fp32 = losses(warm_python(*RUN, "train.py", "--opt-level", "O0"))
    mixed = losses(warm_python(*RUN, "train.py"))
    assert mixed[0] == pytest.approx(fp32[0], rel=5e-3)
    assert max(mixed[-1], fp32[-1]) < fp32[0] / 4


def test_the_torch_amp_example_needs_protection_and_then_learns_as_in_fp32(example, warm_python):
    script = example(NO_APEX) / "train.py"
    assert "Half" in warm_python(*RUN, "--no-protect", "train.py").stderr
    fp32 = losses(warm_python("train.py", "--fp32"))
    served = warm_python(*RUN, "--report", "train.py")
    assert losses(served) == pytest.approx(fp32, abs=2e-3) and fp32[-1] < fp32[0] / 4
    assert "__setitem__" in served.stderr.partition("Repairs")[2]
    script.write_text("import apex_compat\napex_compat.protect()\n" + script.read_text())
    assert losses(warm_python("train.py")) == losses(served)


def test_the_distributed_example_runs_on_two_ranks_under_either_launcher(example, warm_python):
    folder = example("distributed_resnet")
    ranks = ("--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2")
    script = ("train.py", "--epochs", "1")
    settings = {"CUDA_VISIBLE_DEVICES": ""}
    torchrun = losses(warm_python(*RUN, "-m", "torch.distributed.run", *ranks, *script, **settings))
    assert torchrun != losses(warm_python(*RUN, *script, **settings))
    main(["migrate", "--write", str(folder)])
    launch = losses(warm_python("-m", "torch.distributed.launch", *ranks, *script, **settings))
    assert launch == torchrun


def test_bf16_and_report(example, warm_python):
    folder = example("gan")
    result = warm_python(*RUN, "--bf16", "--report", "amp.html", "train.py", "--steps", "3")
    assert "level O5, 6 steps" in result.stderr
    assert "bfloat16" in (folder / "amp.html").read_text()


def test_the_index_lists_every_example():
    index = (ROOT / "migrations/README.md").read_text()
    assert sorted(set(re.findall(r"\]\((\w+)/?\)", index))) == EXAMPLES
    assert all((ROOT / "migrations" / name / "README.md").is_file() for name in EXAMPLES)
