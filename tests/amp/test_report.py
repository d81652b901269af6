import math
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

from apex_compat import amp
from apex_compat._update import journal
from tests.training import Runs, backward, batch, dynamic, one_weight, start, train, wrap

HOSTILE = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_it_counts_steps_and_follows_the_scale(device):
    model, optimizer = dynamic(one_weight(device=device))
    train(model, optimizer, 1.0, 200.0, 200.0, 1.0)
    report = amp.report()
    assert (report.steps, report.skipped_steps) == (4, 2)
    assert report.scales == {0: ((0, 1024.0), (2, 512.0), (3, 256.0))}
    assert next(k.calls for k in report.kernels if k.kernel == "unscale") == 4
    assert "4 steps, 2 skipped" in str(report)


def test_it_says_why_a_kernel_did_not_run():
    model, optimizer = start(one_weight().double(), "O1")
    backward(model(torch.ones(1, 1).double()).sum(), optimizer)
    assert "dtype torch.float64" in str(amp.report())


@pytest.mark.filterwarnings("ignore:apex_compat")
def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module(HOSTILE, Runs(lambda h: h @ torch.eye(4)))
    wrap(model, "O2")(batch())
    report = amp.report()
    assert report.dtypes[f"Sequential.{HOSTILE}"] == ("Runs", ("float32",))
    report.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert f"Sequential.{HOSTILE}" in page.text
    assert report.repairs[0].fix in page.text
    assert "svg" in page.tags
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_it_works_before_initialize():
    assert "no opt level" in str(amp.report())
    assert "svg" not in Page(amp.report().html()).tags


def test_its_history_is_bounded(monkeypatch):
    monkeypatch.setattr(journal, "MAX_CHANGES", 8)
    model, optimizer = dynamic(one_weight())
    amp._amp_state.loss_scalers[0]._scale_seq_len = 1
    train(model, optimizer, *[100.0] * 30)
    assert [index for index, _ in amp.report().scales[0]] == list(range(23, 31))


@pytest.mark.parametrize(
    ("value", "culprit"),
    [(300.0, r"Sequential\.1 \(Runs\): its input was finite"), (math.nan, r"\.0 .*check the data")],
)
def test_losses_that_stay_non_finite_name_the_first_module(value, culprit, device):
    layers = Runs(lambda h: h), Runs(lambda h: h * h), nn.Linear(4, 1)
    model, optimizer = dynamic(nn.Sequential(*layers).to(device))
    with pytest.warns(UserWarning, match=culprit) as caught:
        for _ in range(12):
            backward(model(torch.full((1, 4), value, device=device)).sum(), optimizer)
            optimizer.step()
    assert len(caught) == 1
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 128.0
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_non_finite_loss_is_reported_under_a_static_scale_too():
    model, optimizer = start(one_weight(), "O4", loss_scale=None)
    with pytest.warns(UserWarning, match="check the loss function"):
        for _ in range(5):
            backward(model(torch.ones(1, 1)).sum() + math.inf, optimizer)
