"""Mistakes that pass on a CPU and fail on a GPU. The virtual GPU must show each."""

import threading

import pytest
import torch
import torch.nn.functional as F

from tests import virtual_gpu

pytestmark = pytest.mark.gpu


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def test_reading_a_pinned_copy_before_waiting_gives_rubbish():
    host = torch.zeros(4, pin_memory=True).copy_(ones(4), non_blocking=True)
    arrived = torch.cuda.Event()
    arrived.record()
    assert not arrived.query() and 1.0 not in host.tolist()
    arrived.synchronize()
    assert host.tolist() == [1.0] * 4


def test_fresh_memory_is_not_zero():
    with torch.cuda.stream(torch.cuda.Stream()):  # whose pool of memory is new
        assert torch.empty(1000, device="cuda").isnan().all()


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_operands_on_two_devices_are_refused(other):
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2, device=other)


def test_dtypes_that_only_the_cpu_takes_are_refused():
    F.layer_norm(torch.ones(2, 4).half(), [4], torch.ones(4))
    with pytest.raises(RuntimeError, match=r"Half.*Float"):
        F.layer_norm(ones(2, 4).half(), [4], ones(4))


def test_cudas_own_autocast_applies():
    with torch.autocast("cuda"):
        assert ((ones(2, 2) @ ones(2, 2)).dtype, ones(2).half().exp().dtype) == (
            torch.float16,
            torch.float32,
        )
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(ones(2), ones(2))


def test_backward_does_not_see_the_callers_thread_locals():
    local, seen = threading.local(), []
    local.value = True
    x = ones(2, requires_grad=True)
    x.register_hook(lambda _: seen.append(hasattr(local, "value")))
    x.sum().backward()
    assert seen == [False]


def test_a_hidden_wait_is_counted():
    x = ones(4)
    before = virtual_gpu.counts()
    total = (x + 1).sum()
    assert virtual_gpu.counts().since(before) == (2, 0, 0, 0)
    assert total > 0
    assert virtual_gpu.counts().since(before).waits == 1


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_wait_during_a_capture_is_refused():
    x = ones(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturing"):
        x.item()


def test_a_graph_keeps_the_addresses_that_it_captured():
    graph, source = torch.cuda.CUDAGraph(), ones(2)
    captured = source
    with torch.cuda.graph(graph):
        doubled = source * 2
    source = source + 10  # the mistake: a new tensor, where the graph needs a write in place
    graph.replay()
    assert doubled.tolist() == [2.0, 2.0]
    captured.copy_(source)
    graph.replay()
    assert doubled.tolist() == [22.0, 22.0]


def test_an_op_that_nobody_computes_is_an_error():
    with pytest.raises(RuntimeError, match="virtual GPU lacks values for aten::_fused_dropout"):
        torch._fused_dropout(ones(4), 0.5)
    with pytest.raises(RuntimeError, match="not supported"):
        torch.cuda._sleep(1)  # a launch from outside any op
