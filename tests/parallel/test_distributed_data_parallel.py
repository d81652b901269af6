"""The gradients of every way to use the wrapper equal those of one process on all the batches."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_compat.parallel import DistributedDataParallel

pytestmark = pytest.mark.slow

MODES = [{"message_size": 1}, {"message_size": 30}, {"delay_allreduce": True}]


class Routed(nn.Module):
    """Runs the layers that ``route`` names. A nested list is a reentrant checkpoint."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, route=(0, 1, 2, 3)):
        for step in route:
            if isinstance(step, list):
                x = checkpoint(self.forward, x, step, use_reentrant=True)
            else:
                x = self.layers[step](x).tanh()
        return x


def batch(rank, dtype=torch.float32):
    return torch.arange(8).view(2, 4).add(10 * rank).sin().to(dtype).requires_grad_()


def pair(**options):
    model = Routed()
    return DistributedDataParallel(copy.deepcopy(model), **options), model


def grads(model):
    return [param.grad for param in model.parameters()]


def average_into(reference, size, route=lambda rank: (0, 1, 2, 3)):
    for rank in range(size):
        (reference(batch(rank), route(rank)).sum() / size).backward()


def follow_routes(rank, size, routes):
    for options in MODES:
        wrapper, reference = pair(**options)
        for route in routes:
            wrapper.zero_grad()
            reference.zero_grad()
            by_rank = route.get if isinstance(route, dict) else lambda _, route=route: route
            wrapper(batch(rank), by_rank(rank)).sum().backward()
            average_into(reference, size, by_rank)
            assert_close(grads(wrapper), grads(reference))


ALL = (0, 1, 2, 3)
ROUTES = {
    "all_used": [ALL] * 3,
    "same_unused": [(0, 2)] * 3,
    "fewer_than_at_first": [ALL, (0, 1), (2,), ALL],
    "more_than_at_first": [(1,), ALL, ALL],
    "another_order": [ALL, (3, 2, 1, 0)],
    "shared": [(0, 1, 0, 1)] * 2,
    "checkpoints": [([0], [1, 2], 3)] * 3,
    "shared_by_checkpoints": [([0, 1], [1, 2], 3)] * 3,
    "shared_by_checkpoints_later": [ALL, *[([0, 3], [1, 2], 3)] * 3],
    "checkpoint_holds_first_gradient": [(0, 1, [2, 3])] * 3,
    "only_nested_checkpoints": [([0, [1]], [[2], [3]])] * 3,
    "ranks_differ": [{0: (0,), 1: (0, 1), 2: (2, 1)}] * 3,
    "ranks_differ_later": [ALL, {0: ALL, 1: (1,), 2: (3,)}, {0: (0,), 1: (1,), 2: (1,)}],
    "ranks_differ_in_checkpoints": [{0: ([0], [0], 1), 1: (0, 1), 2: ([1, 0],)}] * 3,
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", ROUTES)
def test_gradients_are_averaged_on_any_route(on_ranks, size, name):
    on_ranks(size, follow_routes, ROUTES[name])


def several_forwards(wrapper, x):
    (wrapper(x).sum() / 2 + wrapper(x).sum() / 2).backward()


def second_backward(wrapper, x):
    loss = wrapper(x).sum() / 2
    loss.backward(retain_graph=True)
    loss.backward()


def through_the_module(wrapper, x):
    wrapper.module(x).sum().backward()


def enabled_after_forward(wrapper, x):
    wrapper.disable_allreduce()
    loss = wrapper(x).sum()
    wrapper.enable_allreduce()
    loss.backward()


def accumulated(wrapper, x):
    wrapper.disable_allreduce()
    (wrapper(x).sum() / 4).backward()
    wrapper.enable_allreduce()
    (wrapper(x).sum() * 0.75).backward()


def after_a_failed_backward(wrapper, x):
    hidden = wrapper(x, (0, 1))
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wrapper(hidden, (2, 3)).square().sum().backward()
    wrapper.zero_grad()
    wrapper(x).sum().backward()


def after_evaluating_on_one_rank(wrapper, x):
    if dist.get_rank() == 0:
        torch.autograd.grad(wrapper(x).sum(), list(wrapper.parameters()))
    wrapper(x).sum().backward()


def with_a_graph(wrapper, x):
    wrapper(x).sum().backward(create_graph=True)


def compiled(wrapper, x):
    torch.compile(wrapper, backend="aot_eager", fullgraph=True)(x).sum().backward()


def drive(rank, size, step):
    for options in MODES:
        wrapper, reference = pair(**options)
        average_into(reference, size)
        for _ in range(3):
            wrapper.zero_grad()
            step(wrapper, batch(rank))
            assert_close(grads(wrapper), grads(reference))


@pytest.mark.parametrize(
    "step",
    [
        several_forwards,
        second_backward,
        through_the_module,
        enabled_after_forward,
        accumulated,
        after_a_failed_backward,
        after_evaluating_on_one_rank,
        with_a_graph,
        compiled,
    ],
)
def test_gradients_are_averaged_however_backward_is_reached(on_ranks, step):
    on_ranks(2, drive, step)


def stay_local(rank, size):
    wrapper, reference = pair()
    loss = wrapper(batch(rank)).sum()
    assert wrapper.require_backward_grad_sync
    wrapper.disable_allreduce()
    assert not wrapper.require_backward_grad_sync
    loss.backward()
    reference(batch(rank)).sum().backward()
    assert_close(grads(wrapper), grads(reference))


def test_gradients_stay_local_while_disabled(on_ranks):
    on_ranks(2, stay_local)


def count_early_messages(wrapper, rank):
    """How many messages have left when the gradient of the first layer's output is computed."""
    counts = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        hidden = wrapper(batch(rank), (0,))
        hidden.register_hook(lambda grad: counts.append(spy.call_count))
        wrapper(hidden, (1, 2, 3)).sum().backward()
    return counts[0]


def overlap(rank, size):
    model = Routed()
    triggers = {"allreduce_trigger_params": [model.layers[2].weight]}
    for options, messages in [({"message_size": 20}, 3), (triggers, 1), (MODES[-1], 0)]:
        wrapper = DistributedDataParallel(model, **options)
        assert [count_early_messages(wrapper, rank) for _ in range(2)] == [0, messages]
    del wrapper
    wrapper = DistributedDataParallel(model, message_size=20)
    count_early_messages(wrapper, rank)
    wrapper.message_size, wrapper.needs_refresh = 40, True
    assert [count_early_messages(wrapper, rank) for _ in range(2)] == [0, 1]


def test_buckets_leave_during_backward_once_their_order_is_known(on_ranks):
    on_ranks(2, overlap)


def sum_once(rank, size):
    for options in MODES:
        wrapper, reference = pair(gradient_average=False, gradient_predivide_factor=4, **options)
        for route in [ALL, ([0], 1, [[2], 3]), ([0, 3], [1, 2], [3]), ALL]:
            wrapper.zero_grad()
            reference.zero_grad()
            wrapper(batch(rank), route).sum().backward()
            average_into(reference, size, lambda _, route=route: route)
            assert_close(grads(wrapper), [grad * size / 4 for grad in grads(reference)])


def test_without_averaging_the_sum_is_taken_once_and_divided_by_the_factor(on_ranks):
    on_ranks(3, sum_once)


def large_half_sum(rank, size):
    for options, expected in [
        ({}, torch.inf),
        ({"gradient_predivide_factor": 2}, 40000),
        ({"allreduce_always_fp32": True}, 40000),
        ({"allreduce_always_fp32": True, "retain_allreduce_buffers": True}, 40000),
    ]:
        wrapper = DistributedDataParallel(nn.Linear(1, 1, bias=False).half(), **options)
        wrapper(torch.tensor([40000.0]).half()).backward()
        assert_close(wrapper.module.weight.grad, torch.tensor([[expected]]).half())


def test_predividing_or_fp32_keeps_a_half_sum_from_overflowing(on_ranks):
    on_ranks(2, large_half_sum)


def mixed_dtypes(rank, size):
    dtypes = [torch.float64, torch.bfloat16, torch.float32, torch.half, torch.float32, torch.half]
    for options in MODES:
        params = nn.ParameterList(torch.ones(2, dtype=dtype) for dtype in dtypes)
        wrapper = DistributedDataParallel(params, retain_allreduce_buffers=True, **options)
        for _ in range(3):
            params.zero_grad()
            sum(params[i].sum() * (i + 2 * rank) for i in range(5)).backward()
            assert [grad.tolist() for grad in grads(params)[:5]] == [[i + 1] * 2 for i in range(5)]
            assert params[5].grad is None
        if wrapper.delay_allreduce:
            buffers = [buffer.tolist() for buffer in wrapper.allreduce_buffers]
            assert buffers == [[4, 4], [3, 3, 5, 5], [1, 1], [2, 2]]
        for buffer in wrapper.allreduce_buffers:
            buffer.zero_()
        assert not any(grad.any() for grad in grads(params)[:5])


def test_every_dtype_is_reduced_and_retained_buffers_hold_the_gradients(on_ranks):
    on_ranks(2, mixed_dtypes)


def change_the_model(rank, size):
    for options in MODES:
        reference = Routed()
        reference.layers[0].requires_grad_(False)
        wrapper = DistributedDataParallel(copy.deepcopy(reference), **options)
        for change in [
            lambda model: None,
            lambda model: model.requires_grad_(False).layers[0].requires_grad_(True),
            lambda model: model.requires_grad_(True),
            lambda model: model.layers.__setitem__(1, copy.deepcopy(model.layers[2])),
        ]:
            change(wrapper.module)
            change(reference)
            for _ in range(2):
                wrapper.zero_grad()
                reference.zero_grad()
                wrapper(batch(rank)).sum().backward()
                average_into(reference, size)
                assert_close(grads(wrapper), grads(reference))


def test_parameters_may_be_frozen_unfrozen_and_replaced(on_ranks):
    on_ranks(2, change_the_model)


def unusual_layouts(rank, size):
    embedding = nn.Embedding(4, 1, sparse=True)
    conv = nn.Conv2d(2, 1, 2, bias=False).to(memory_format=torch.channels_last)
    wrapper = DistributedDataParallel(nn.ModuleList([embedding, conv]))
    image = torch.arange(8.0).view(1, 2, 2, 2)
    for _ in range(2):
        wrapper.zero_grad()
        (embedding(torch.tensor([rank, 3])).sum() + conv(image + 2 * rank).sum()).backward()
        assert embedding.weight.grad.is_sparse
        assert embedding.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0, 1]
        assert_close(conv.weight.grad, image + 1)
        assert conv.weight.grad.stride() == conv.weight.stride()


def test_sparse_and_channels_last_gradients_keep_their_layout(on_ranks):
    on_ranks(2, unusual_layouts)


def side_stream(rank, size):
    wrapper, reference = pair(message_size=40)
    average_into(reference, size)
    stream = torch.cuda.Stream()
    for _ in range(3):
        wrapper.zero_grad()
        hidden = wrapper(batch(rank), (0, 1, 2))
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = wrapper(hidden, (3,)).sum()
        torch.cuda.current_stream().wait_stream(stream)
        loss.backward()
        assert_close(grads(wrapper), grads(reference))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_bucket_waits_for_gradients_from_other_streams(on_ranks):
    on_ranks(2, side_stream)


def construct(rank, size):
    model = nn.BatchNorm1d(2)
    model.bias.requires_grad_(False)
    for tensor in model.state_dict().values():
        tensor.fill_(rank + 1)
    device = model.weight.device
    wrapper = DistributedDataParallel(model, device_ids=[device], output_device=device, prof=True)
    wrapper.eval()(torch.ones(2, 2)).sum().backward()
    values = {key: value.sum().item() for key, value in wrapper.state_dict().items()}
    assert values["module.weight"] == values["module.bias"] == 2
    assert values["module.running_mean"] == 2 * (rank + 1)
    assert (len(values), wrapper.world_size, model.bias.requires_grad) == (5, 3.0, False)


def test_parameters_are_broadcast_and_buffers_never_are(on_ranks):
    on_ranks(3, construct)


def communicators(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    wrapper, reference = pair(
        message_size=20, num_allreduce_streams=2, allreduce_communicators=(groups, [None, None])
    )
    average_into(reference, size)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        for _ in range(2):
            wrapper.zero_grad()
            wrapper(batch(rank)).sum().backward()
    assert_close(grads(wrapper), grads(reference))
    assert {call.kwargs.get("group") for call in spy.call_args_list} >= set(groups)


def test_buckets_take_turns_on_the_given_groups(on_ranks):
    on_ranks(2, communicators)


def copy_and_drop(rank, size):
    wrapper, reference = pair(message_size=1)
    wrapper(batch(rank)).sum().backward()
    average_into(reference, size)
    for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
        twin.zero_grad()
        twin(batch(rank)).sum().backward()
        assert_close(grads(twin), grads(reference))
    model, weight = wrapper.module, weakref.ref(wrapper.module.layers[0].weight)
    del wrapper
    if rank == 0:
        model(batch(rank)).sum().backward()  # This would wait for rank 1 if a hook were left.
    del model
    gc.collect()
    assert weight() is None


def test_copies_reduce_and_a_dropped_wrapper_lets_go(on_ranks):
    on_ranks(2, copy_and_drop)


def different_models(rank, size):
    model = nn.Linear(2, 1 + rank)
    before = model.weight.clone()
    with pytest.raises(RuntimeError, match=r"different models, with 12 to 24 bytes"):
        DistributedDataParallel(model)
    assert_close(model.weight, before)


def test_ranks_with_different_models_all_get_an_error(on_ranks):
    on_ranks(2, different_models)


def outdated_on_one_rank(rank, size):
    wrapper, _ = pair(message_size=1)
    wrapper(batch(rank)).sum().backward()
    if rank == 0:
        with pytest.raises(RuntimeError, match="delay_allreduce=True"):
            wrapper(batch(rank), ([3], 0, 1, 2, 3)).sum().backward()
    else:
        wrapper(batch(rank)).sum().backward()


def test_a_gradient_that_grows_after_sending_on_one_rank_only_is_an_error(on_ranks):
    on_ranks(2, outdated_on_one_rank)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "init_process_group"),
        ({"shared_param": False}, ValueError, "shared_param=False"),
        ({"delay_allreduce": True, "allreduce_trigger_params": []}, ValueError, "one or the other"),
        ({"delay_allreduce": True, "num_allreduce_streams": 2}, ValueError, "one or the other"),
        ({"allreduce_communicators": ([None], [None])}, AssertionError, "must exceed 1"),
        ({"gradient_predivide_factor": 0}, ValueError, "got 0"),
        ({"device_ids": [0, 1]}, ValueError, "one process for each GPU"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        DistributedDataParallel(nn.Linear(1, 1), **options)


def large_tensors(rank, size):
    for dtype, in_fp32 in [(torch.float32, False), (torch.half, True)]:
        params = nn.ParameterList([torch.ones(300, 300, dtype=dtype)])
        wrapper = DistributedDataParallel(params, allreduce_always_fp32=in_fp32)
        wrapper.module[0].backward(torch.full_like(params[0], 20000 * (rank + 1)))
        assert params[0].grad.unique().tolist() == [40000]


def test_large_tensors_are_scaled_as_they_are_copied_back(on_ranks):
    on_ranks(3, large_tensors)
