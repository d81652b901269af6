"""The ops that torch gets wrong in 16 bits, in calls that nothing is watching."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_compat import amp
from apex_compat._scope import op_rules
from tests.training import Runs, batch, relative_error, wrap

LEVELS = ["O1", "O2", "O4", "O5"]


@pytest.fixture(autouse=True)
def _no_repair(monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_REPAIR", "0")


def large(device):
    """Exact in both half types. The sum of a row is beyond fp16."""
    return (batch(device) * 4).round() * 1024 + 24576


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_spectrum_is_taken_in_fp32(level, recomputed, device):
    def power(h):
        return torch.fft.rfft(h).abs()

    function = (lambda h: checkpoint(power, h, use_reentrant=False)) if recomputed else power
    x, same = large(device).requires_grad_(), large(device).requires_grad_()
    got, expected = wrap(Runs(function).to(device), level)(x), power(same)
    (got.sum() / 1024).backward()
    (expected.sum() / 1024).backward()
    assert torch.equal(got, expected)
    assert relative_error(x.grad, same.grad) < 1e-2


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_outside_a_model_every_op_is_torchs_own(device):
    wrap(Runs(torch.relu).to(device), "O2")(batch(device))
    with pytest.raises(KeyError):
        wrap(Runs(lambda h: {}[0]).to(device), "O1")(batch(device))
    assert torch.view_as_complex(batch(device).half().view(-1, 2)).dtype == torch.complex32


@pytest.mark.gpu
def test_the_users_own_autocast_still_refuses_bce():
    x = batch("cuda").sigmoid()
    assert wrap(Runs(lambda h: F.binary_cross_entropy(x, x)).cuda(), "O1")(x).isfinite()
    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


@pytest.mark.parametrize("level", ["O1", "O4"])
def test_sampling_coordinates_are_not_rounded(level, device):
    def sample(h):
        return F.grid_sample(h[None, None], h.view(1, 3, 4, 2), align_corners=False)

    x = batch(device).bfloat16().float()
    assert torch.equal(wrap(Runs(sample).to(device), level)(x), sample(x))


@pytest.mark.parametrize("level", ["O2", "O5"])
@pytest.mark.parametrize("hidden", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_attention_takes_an_fp32_mask_and_stays_half(level, hidden, device):
    x = batch(device).repeat(2, 2)[None, None, :8]
    mask = torch.full((8, 8), hidden, device=device).triu(1)
    seen = []

    def attend(h):
        seen.append(F.scaled_dot_product_attention(h, h, h, mask))
        return seen[-1]

    model = wrap(Runs(attend, 8).to(device), level)
    assert relative_error(model(x), attend(x)) < 1e-2
    assert seen[0].dtype == model.weight.dtype


@pytest.mark.parametrize("norm", [F.layer_norm, F.group_norm])
def test_a_norm_takes_fp32_weights_and_stays_half(norm, device):
    weight, x = batch(device)[0].requires_grad_(), batch(device).half().float()
    shape = [4] if norm is F.layer_norm else 1
    model = wrap(
        Runs(lambda h: [norm(h, shape, weight).dtype, norm(h, shape, weight)]).to(device), "O2"
    )
    dtype, got = model(x)
    assert dtype == torch.float16
    assert_close(got, norm(x, shape, weight).half().float())


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_recurrent_layer_at_o4_keeps_gradients_below_the_range_of_fp16(make, frozen, device):
    if make is nn.LSTM and torch.__version__ < "2.5":
        pytest.skip("torch 2.4's autocast sends a bf16 LSTM to oneDNN even where the CPU has none")
    torch.manual_seed(0)
    reference = make(4, 4, 2, bidirectional=True).to(device)
    model, seen = nn.Sequential(copy.deepcopy(reference)), []
    model[0].weight_hh_l0.requires_grad_(not frozen)
    model[0].flatten_parameters()
    model[0].register_forward_hook(lambda _, __, out: seen.append(out[0].dtype))
    weights = copy.deepcopy(model.state_dict())
    for each in (wrap(model, "O4"), reference):
        (each(batch(device).view(3, 2, 4))[0].square().sum() * 1e-12).backward()
    assert seen == [torch.bfloat16]
    assert (
        relative_error(model[0].weight_ih_l0.grad * 1e12, reference.weight_ih_l0.grad * 1e12) < 0.05
    )
    assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_model_that_starts_on_the_cpu_keeps_that_part_in_fp32():
    class Split(nn.Sequential):
        def forward(self, x):
            first = self[0](x)
            return first.dtype, self[1](first.cuda()).dtype

    model = wrap(Split(nn.Linear(4, 4), nn.Linear(4, 4).cuda()), "O1")
    assert model(batch()) == (torch.float32, torch.float16)


@pytest.mark.gpu
def test_cudas_autocast_is_on_even_where_no_weight_is_there():
    x = batch("cuda")
    assert wrap(Runs(lambda h: (x @ x.T).dtype), "O1")(batch()) == torch.float16
    with amp.autocast():
        assert (x @ x.T).dtype == torch.float16
    assert (x @ x.T).dtype == torch.float32


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(4), lambda: nn.GroupNorm(1, 4)])
def test_torchs_norm_layers_visit_the_rule_only_with_mixed_dtypes(make, device, monkeypatch):
    norm, visits, is_mixed = make(), [], op_rules.is_mixed
    layers = nn.Sequential(norm, Runs(lambda h: torch.fft.rfft(h).abs()))
    model, x = wrap(layers.to(device), "O2"), batch(device).half().float()
    expected = torch.fft.rfft(F.layer_norm(x, [4])).abs()
    for _ in range(3):
        model(x)
    monkeypatch.setattr(op_rules, "is_mixed", lambda args: visits.append(1) or is_mixed(args))
    assert relative_error(model(x), expected) < 1e-2  # the FFT that follows has its rule again
    assert not visits
    norm.float()
    assert relative_error(model(x), expected) < 1e-2
    assert visits
