import fractions

import torch

import apex_compat
from tests.legacy.checkpoints.files import loaded, saved


def test_a_torch_that_unpickles_anything_is_left_alone(monkeypatch):
    before = torch.load, torch.save
    if torch.__version__ < "2.6":
        with apex_compat.install():
            assert loaded(saved(fractions.Fraction(1, 3))) == fractions.Fraction(1, 3)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with apex_compat.install(protect=False):
        assert (torch.load, torch.save) == before
