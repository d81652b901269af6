import re
import runpy
import sys
from pathlib import Path

import pytest

import apex_compat
from apex_compat import amp

pytestmark = pytest.mark.slow

MIGRATIONS = Path(__file__).parents[2] / "migrations"


@pytest.mark.parametrize("name", ["centernet_dcn", "maskrcnn_fork", "x3d_depthwise"])
def test_mixed_precision_follows_the_fp32_loss_curve(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(MIGRATIONS / name)

    def losses(level):
        amp._amp_state.reset()
        monkeypatch.setattr(sys, "argv", ["train.py", "--opt-level", level])
        with apex_compat.install():
            runpy.run_path(str(MIGRATIONS / name / "train.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\d\.\d+)", capsys.readouterr().out)]

    fp32 = losses("O0")
    assert fp32[-1] < 0.6 * fp32[0]
    for level in ("O1", "O2"):
        mixed = losses(level)
        assert mixed != fp32
        assert mixed == pytest.approx(fp32, rel=0.03)
