import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from apex_compat import parallel
from apex_compat.parallel import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group
from apex_compat.parallel._shared_statistics import GATHER_INTO_TENSOR
from tests import virtual_gpu

pytestmark = pytest.mark.slow

OPTIONS = [
    {},
    {"momentum": None},
    {"affine": False},
    {"track_running_stats": False},
    {"fuse_relu": True},
    {"channel_last": True},
    {"channel_last": True, "fuse_relu": True},
]


def match_whole_batch(rank, size, counts, tail=(2, 3), dtypes=(torch.float32, torch.float32)):
    """Compare this rank's share with nn.BatchNorm1d in fp64 on the batches of all ranks."""
    mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    tolerance = max(8 * torch.finfo(dtypes[0]).eps, 2e-5)

    def check(actual, expected):
        assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)

    for options in OPTIONS:
        layer = SyncBatchNorm(3, **options).to(dtypes[1])
        plain = {k: v for k, v in options.items() if k not in ("fuse_relu", "channel_last")}
        reference = nn.BatchNorm1d(3, **plain).double()
        for param in layer.parameters():
            nn.init.uniform_(param, 0.5, 1.5)
        reference.load_state_dict(layer.state_dict())
        channel = -1 if layer.channel_last else 1
        for training in (True, True, False):
            layer.train(training).zero_grad()
            reference.train(training).zero_grad()
            x, z, grad = (torch.randn(3, sum(counts), 3, *tail) + 1).to(dtypes[0]).double()
            whole = [x.clone().requires_grad_(), z.clone().requires_grad_()]
            expected = reference(whole[0].view(len(x), 3, -1)).view_as(x) + whole[1]
            share = [t[mine].movedim(1, channel).to(dtypes[0]).requires_grad_() for t in (x, z)]
            expected = expected.relu() if layer.fuse_relu else expected
            actual = layer(*share)
            assert actual.dtype == dtypes[0]
            check(actual.movedim(channel, 1), expected[mine])
            actual.backward(grad[mine].movedim(1, channel).to(dtypes[0]))
            expected.backward(grad)
            for ours, theirs in zip(share, whole, strict=True):
                check(ours.grad.movedim(channel, 1), theirs.grad[mine])
            for ours, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
                if size > 1:
                    dist.all_reduce(ours.grad)
                check(ours.grad, theirs.grad)
            for key, value in reference.state_dict().items():
                check(layer.state_dict()[key], value)


@pytest.mark.parametrize(
    ("counts", "tail"),
    [((3, 3), (2, 3)), ((1, 5), ()), ((2, 1, 4), (5,)), ((3, 0, 2), (2, 1, 2))],
    ids=["even", "one_value", "uneven", "empty"],
)
def test_ranks_match_one_process_on_the_whole_batch(on_ranks, counts, tail):
    on_ranks(len(counts), match_whole_batch, counts, tail)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.half, torch.float32),
        (torch.half, torch.half),
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float64),
    ],
)
def test_the_output_has_the_dtype_of_the_input(on_ranks, dtypes):
    on_ranks(2, match_whole_batch, (2, 3), (2,), dtypes)


def test_without_a_process_group_it_is_ordinary_batch_norm(device):
    torch.manual_seed(0)
    with torch.device(device):
        match_whole_batch(0, 1, (4,))


def large_half_values(rank, size):
    layer = SyncBatchNorm(1, momentum=1.0)
    output = layer(torch.tensor([[-3000.0], [3000.0]]).half())
    assert output.flatten().tolist() == [-1, 1]
    assert layer.running_var.item() == pytest.approx(12e6)


def test_statistics_of_half_inputs_are_fp32(on_ranks):
    on_ranks(2, large_half_values)


def count_collectives(rank, size):
    layer = SyncBatchNorm(2)
    name = GATHER_INTO_TENSOR if dist.get_backend() == "nccl" else "all_gather"
    for training, needs_grad, expected in [(1, 1, (1, 1)), (1, 0, (1, 0)), (0, 1, (0, 0))]:
        with (
            mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        ):
            x = torch.randn(3, 2, requires_grad=bool(needs_grad))
            layer.train(bool(training))(x).sum().backward()
        assert (gather.call_count, reduce.call_count) == expected


def test_it_communicates_only_when_it_must(on_ranks):
    on_ranks(2, count_collectives)


def count_launches(rank, size):
    def step(layer):
        x, grad = torch.ones(2, 4, 3, 5, dtype=torch.half)
        before = virtual_gpu.counts()
        layer(x.requires_grad_()).backward(grad)
        layer.zero_grad()
        return virtual_gpu.counts().since(before)

    ours, theirs = ([step(n), step(n)][1] for n in (SyncBatchNorm(3), nn.SyncBatchNorm(3)))
    assert ours.launches <= theirs.launches and ours.waits == 0, (ours, theirs)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.skipif(not virtual_gpu.ACTIVE, reason="only the virtual GPU counts launches")
def test_it_takes_no_more_launches_than_torchs_and_never_waits(on_ranks):
    on_ranks(2, count_launches)


def groups(rank, size):
    assert create_syncbn_process_group(0) is None
    with pytest.raises(AssertionError, match="world size of 3"):
        create_syncbn_process_group(2)
    alone, everyone = create_syncbn_process_group(1), create_syncbn_process_group(3)
    pair = [dist.new_group([0, 1]), alone][rank // 2]
    for group, mean in [(alone, rank), (everyone, 1), (pair, [0.5, 2][rank // 2])]:
        layer = copy.deepcopy(convert_syncbn_model(nn.BatchNorm1d(1, momentum=1.0), group))
        layer(torch.tensor([[rank - 1.0], [rank + 1.0]]))
        assert layer.running_mean.item() == pytest.approx(mean)
    with pytest.warns(UserWarning, match="cannot be pickled"):
        assert pickle.loads(pickle.dumps(layer)).process_group is None
    assert layer.process_group is pair


def test_statistics_are_shared_within_a_group_and_copies_keep_it(on_ranks):
    on_ranks(3, groups)


def compile_in_training(rank, size):
    layer = SyncBatchNorm(2)
    twin = copy.deepcopy(layer)
    x = torch.randn(3, 2).add(rank).requires_grad_()
    outputs = layer(x), torch.compile(twin, backend="aot_eager")(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output[0].sum(), x) for output in outputs))
    assert_close(layer.state_dict(), twin.state_dict())


def test_a_compiled_layer_still_synchronises(on_ranks):
    on_ranks(2, compile_in_training)


@pytest.mark.parametrize(("shape", "message"), [((1, 2), "more than 1"), ((4, 3), r"\(N, 2, ")])
def test_a_bad_input_changes_nothing(shape, message):
    layer = SyncBatchNorm(2)
    with pytest.raises(ValueError, match=message):
        layer(torch.ones(shape))
    assert_close(layer.state_dict(), SyncBatchNorm(2).state_dict())


def test_conversion_keeps_tensors_modes_and_sharing():
    shared, frozen = nn.BatchNorm2d(2, eps=0.1, momentum=None), nn.SyncBatchNorm(2).eval()
    frozen.requires_grad_(False)
    shared.child = nn.BatchNorm1d(2, affine=False, track_running_stats=False)
    model = nn.Sequential(shared, nn.InstanceNorm2d(2), nn.Sequential(frozen), shared).double()
    before = model.state_dict(keep_vars=True)
    x = torch.randn(3, 2, 2, 2, dtype=torch.float64)
    expected = copy.deepcopy(model)(x)
    assert convert_syncbn_model(model) is model
    layers = [model[0], model[0].child, model[2][0]]
    assert [type(layer) for layer in (*layers, model[1])] == [SyncBatchNorm] * 3 + [
        nn.InstanceNorm2d
    ]
    assert model[0] is model[3]
    assert [layer.training for layer in layers] == [True, True, False]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert_close(model(x), expected)


def test_conversion_warns_when_it_drops_a_forward():
    class WithRelu(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="WithRelu"):
        assert convert_syncbn_model(WithRelu(2), channel_last=True).channel_last


def test_all_three_import_paths_give_one_class():
    assert parallel.optimized_sync_batchnorm.SyncBatchNorm is SyncBatchNorm
    assert parallel.sync_batchnorm.SyncBatchNorm is SyncBatchNorm
