"""The values that we supply for CUDA's own ops, against the CPU's or against their definition."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu


class Applies(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.operands = function, nn.ParameterList(map(torch.randn, shapes))

    def forward(self, x):
        return self.function(x, *self.operands)


class Packed(nn.LSTM):
    def forward(self, x):
        out, state = super().forward(nn.utils.rnn.pack_padded_sequence(x, [3, 1]))
        return out.data, state


def bags(x, table):
    indices, offsets = (torch.tensor(each, device=x.device) for each in ([0, 2, 1, 2], [0, 1]))
    return [x * F.embedding_bag(indices, table, offsets, mode=m) for m in ("sum", "mean", "max")]


def sampled(x, grid):
    return F.grid_sample(x, grid.tanh(), align_corners=True)


LAYERS = {
    "conv": (lambda: nn.Conv2d(2, 4, 3), (2, 2, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(2, 2, 3, groups=2), (2, 2, 5, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(2), (3, 2, 4, 4)),
    "rms norm": (lambda: nn.RMSNorm(8), (3, 2, 8)),
    "log sigmoid": (nn.LogSigmoid, (3, 2)),
    "lstm": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), (3, 2, 4)),
    "projected": (lambda: nn.LSTM(4, 5, 2, proj_size=3, bidirectional=True), (3, 2, 4)),
    "packed": (lambda: Packed(4, 5), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 5, 2, bias=False, batch_first=True), (3, 2, 4)),
    "rnn": (lambda: nn.RNN(4, 5), (3, 2, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 5), (2, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 5), (2, 4)),
    "attention": (
        lambda: Applies(F.scaled_dot_product_attention, (1, 2, 8, 8), (1, 2, 8, 8), (8, 8)),
        (1, 2, 8, 8),
    ),
    "bags": (lambda: Applies(bags, (3, 4)), (2, 4)),
    "grid sample": (lambda: Applies(sampled, (1, 2, 2, 2)), (1, 2, 4, 4)),
    "cuSOLVER": (lambda: Applies(lambda x: torch.linalg.svdvals(x.inverse())), (3, 3)),
    "cuFFT": (lambda: Applies(lambda x: torch.fft.rfft(x).abs()), (2, 8)),
}


def results_and_gradients(layer, x):
    x = x.clone().requires_grad_()
    results = tree_leaves(layer(x))
    sum(result.sin().sum() for result in results).backward()
    return [*results, x.grad, *(param.grad for param in layer.parameters()), *layer.buffers()]


@pytest.mark.filterwarnings("ignore:LSTM with projections", "error:RNN module weights")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_what_it_gives_on_the_cpu(name):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        got = results_and_gradients(copy.deepcopy(layer).cuda(), x.cuda())
    assert all(tensor.is_cuda for tensor in got)
    assert_close(got, results_and_gradients(layer, x), check_device=False, atol=1e-4, rtol=1e-4)


def test_half_arithmetic_is_rounded_once():
    x = torch.tensor([2048.0, 1.0, 1.0], device="cuda").half()
    assert (x.sum().item(), (x * torch.inf).nan_to_num()[0].item()) == (2050.0, 65504.0)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_attention_drops_the_same_weights_in_both_passes(backend):
    # Equal scores and unit values make the result the matrix of weights itself.
    zeros = torch.zeros(1, 4, 32, 32, device="cuda").half()
    value = torch.eye(32, device="cuda").half().expand_as(zeros).clone().requires_grad_()
    with sdpa_kernel(backend):
        weights, again = (
            F.scaled_dot_product_attention(zeros, zeros, value, None, 0.5) for _ in "ab"
        )
    weights.sum().backward()
    assert weights.unique().tolist() == [0.0, 2 / 32] and not torch.equal(weights, again)
    assert (weights == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert_close(value.grad[..., 0], weights.sum(2))


def test_a_recurrent_layer_drops_the_same_units_in_both_passes():
    # Two layers that pass their input on make the result the mask of the dropout between them.
    layer = nn.RNN(64, 64, 2, nonlinearity="relu", bias=False, dropout=0.5).cuda()
    for name, weight in layer.named_parameters():
        (nn.init.eye_ if "ih" in name else nn.init.zeros_)(weight)
    x = torch.ones(4, 2, 64, device="cuda", requires_grad=True)
    out, again = layer(x)[0], layer(x)[0]
    out.sum().backward()
    assert out.unique().tolist() == [0.0, 2.0] and not torch.equal(out, again)
    assert torch.equal(x.grad, out)
    assert layer.eval()(x)[0].unique().tolist() == [1.0]


def test_random_numbers_follow_cudas_generator_and_leave_the_cpus_alone():
    def draw(seed):
        torch.cuda.manual_seed(seed)
        return [torch.randn(8, device="cuda").tolist(), F.dropout(torch.ones(64).cuda()).tolist()]

    cpu_state = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    x = torch.ones(64, device="cuda", requires_grad=True)
    dropped = checkpoint(F.dropout, x, use_reentrant=True)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)


def test_data_parallel_sums_the_gradients_of_its_replicas():
    layer, x = nn.Linear(4, 3), torch.randn(6, 4)
    got = results_and_gradients(nn.DataParallel(copy.deepcopy(layer).cuda()), x.cuda())
    assert_close(got, results_and_gradients(layer, x), check_device=False)


@pytest.mark.parametrize("padded", [[[0, 0, 0], [0, 1, 1]], [[0, 0, 0], [1, 0, 0]]])
def test_an_encoder_nests_a_batch_only_if_its_padding_comes_last(padded):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor(padded).bool()
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        got = encoder.cuda()(x.cuda(), src_key_padding_mask=padding.cuda())
    assert_close(got.cpu(), expected)
    assert bool(got[padding].eq(0).all()) == bool(padded[1][-1])  # nesting pads with zeros
