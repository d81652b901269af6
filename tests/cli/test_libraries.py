"""Real libraries, which do their own ``import apex``, under ``run``."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("libraries_script.py")
RUN = ("-m", "apex_compat", "run")


def printed(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def require(*packages):
    # Not importorskip: importing them here would only cost time.
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")


@pytest.mark.parametrize("library", ["transformers", "ignite", "timm", "mmengine"])
def test_a_library_trains_through_its_apex_path_as_it_does_in_fp32(warm_python, library):
    require(library, *["accelerate"] * (library == "transformers"))
    results = printed(warm_python(*RUN, SCRIPT, library, "none", "O1", "O2"))
    fp32 = results.pop("none")["losses"]
    assert fp32[-1] < 0.95 * fp32[0]
    for result in results.values():
        assert result["losses"] == pytest.approx(fp32, rel=1e-2)
        assert result["dtypes"] == ["torch.float16"]
        assert result["passes"] == len(fp32)


def test_t5_adopts_fused_rms_norm_and_gives_the_same_outputs(warm_python):
    require("transformers")
    plain, fused = printed(warm_python(SCRIPT, "t5")), printed(warm_python(*RUN, SCRIPT, "t5"))
    assert (plain["norm"], fused["norm"]) == ("T5LayerNorm", "FusedRMSNorm")
    torch.testing.assert_close(torch.tensor(fused["output"]), torch.tensor(plain["output"]))
