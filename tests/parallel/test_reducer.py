import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex_compat.parallel import ReduceOp, Reducer
from apex_compat.parallel.distributed import apply_flat_dist_call, flat_dist_call

pytestmark = pytest.mark.slow


def reduce_a_module(rank, size):
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, rank + 5)
    reducer = Reducer(model)
    assert (reducer.module, model.weight.item()) == (model, 5)
    (model.weight * rank).sum().backward()
    assert model.weight.grad.item() == rank
    reducer.reduce()
    assert (model.weight.grad.item(), model.bias.grad) == (1, None)


def test_a_module_is_broadcast_and_its_gradients_averaged_on_request(on_ranks):
    on_ranks(3, reduce_a_module)


def reduce_tensors(rank, size):
    first, second = torch.full((2,), 1.0 * rank), nn.Parameter(torch.tensor(4.0 * rank).half())
    reducer = Reducer([first, "a name", (None, [second])])
    assert (reducer.module, len(reducer.grads), first[0].item()) == (None, 2, rank)
    reducer.reduce()
    assert (first.tolist(), second.item()) == ([0.5, 0.5], 2)


def test_nested_tensors_are_themselves_averaged(on_ranks):
    on_ranks(2, reduce_tensors)


def flat_calls(rank, size):
    def after(function, *arguments):
        base = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * (2 * rank + 1)
        tensors = [base.T, base[0].long(), base[1].clone()]
        assert function(tensors, *arguments) is None
        return [tensor.flatten().tolist() for tensor in tensors]

    def times(factor):
        return [[factor * value for value in row] for row in ([1, 3, 2, 4], [1, 2], [3, 4])]

    assert after(flat_dist_call, dist.all_reduce) == times(2)
    assert after(flat_dist_call, dist.broadcast, (1,)) == times(3)
    assert after(flat_dist_call, lambda flat: dist.all_reduce(flat)) == times(4)
    value = torch.tensor(4.0 * rank)
    apply_flat_dist_call([value], dist.all_reduce, (ReduceOp.MAX,))
    assert value.item() == 2


def test_only_all_reduce_itself_is_divided_by_the_world_size(on_ranks):
    on_ranks(2, flat_calls)
