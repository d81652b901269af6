import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex_compat import amp, parallel
from apex_compat.ops.inplace_abn import InPlaceABN, InPlaceABNSync, active_group, set_active_group
from tests.ops import definitions
from tests.ops.reference import assert_agree

pytestmark = pytest.mark.slow


def match_whole_batch(rank, size, counts, dtype, layer=None):
    """Compare this rank's share with the definition on the batches of all ranks."""
    mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    layer = layer or InPlaceABNSync(3, activation_param=0.2)
    layer.weight.data, layer.bias.data = torch.tensor([[-0.75, 0.5, 1], [0.5, 0, -1]]).unbind()
    generator = torch.Generator().manual_seed(0)
    values = 1 + torch.randn(2, sum(counts), 3, generator=generator, device="cpu")
    whole, grad = values.to(layer.weight.device, dtype)
    exact = [t.detach().double().requires_grad_() for t in (whole, layer.weight, layer.bias)]
    wanted = definitions.inplace_abn(*exact, "leaky_relu", 0.2)
    d_x, *of_parameters = torch.autograd.grad(wanted, exact, grad.double())

    x = whole[mine].clone().requires_grad_()
    y = layer(x.clone())
    y.backward(grad[mine])
    for parameter in layer.parameters():
        dist.all_reduce(parameter.grad, group=layer.group)
    assert_agree([layer.weight.grad, layer.bias.grad], of_parameters, dtype)
    running = [0.1 * exact[0].mean(0), 0.9 + 0.1 * exact[0].var(0)]
    assert_agree([layer.running_mean, layer.running_var], running, torch.float)
    if counts[rank]:
        assert_agree([y, x.grad], [wanted[mine], d_x[mine]], dtype)


@pytest.mark.parametrize("dtype", [torch.float, torch.half], ids=str)
@pytest.mark.parametrize("counts", [(4, 4), (7, 0, 1)], ids=str)
def test_ranks_act_as_one_batch(on_ranks, counts, dtype):
    on_ranks(len(counts), match_whole_batch, counts, dtype)


def leave_out_a_rank(rank, size):
    model = nn.Sequential(InPlaceABNSync(3, activation_param=0.2))
    group = active_group(rank != 1)
    assert active_group(rank != 1) is group
    set_active_group(model, group)
    if rank != 1:
        match_whole_batch(rank, size, (3, 0, 5), torch.float, copy.deepcopy(model)[0])
        with pytest.warns(UserWarning, match="cannot be pickled"):
            assert pickle.loads(pickle.dumps(model))[0].group is None


def test_a_rank_without_data_can_be_left_out(on_ranks):
    on_ranks(3, leave_out_a_rank)


def train_under_ddp(rank, size, level):
    reference = nn.Sequential(nn.Linear(3, 4), InPlaceABN(4, activation="elu", activation_param=1))
    model = nn.Sequential(nn.Linear(3, 4), InPlaceABNSync(4, activation="elu", activation_param=1))
    model.load_state_dict(reference.state_dict())
    whole = torch.randn(8 * size, 3)
    reference(whole).sin().mean().backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    try:
        model, optimizer = amp.initialize(
            model, optimizer, opt_level=level, loss_scale=64, verbosity=0
        )
        model = parallel.DistributedDataParallel(model, delay_allreduce=True)
        with amp.scale_loss(model(whole.chunk(size)[rank]).sin().mean(), optimizer) as scaled:
            scaled.backward()
        got = [master.grad for master in amp.master_params(optimizer)]
    finally:
        amp._amp_state.reset()
    assert_agree(got, [parameter.grad for parameter in reference.parameters()], torch.half)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_ddp_gives_the_gradients_of_the_whole_batch(on_ranks, level):
    on_ranks(2, train_under_ddp, level)
