import copy
import pickle

import pytest
import torch

from apex_compat.parallel.LARC import LARC
from tests import virtual_gpu


def parameter(values, grad, device="cpu", dtype=torch.float32):
    param = torch.nn.Parameter(torch.tensor(values, device=device, dtype=dtype))
    param.grad = torch.tensor(grad, device=device, dtype=dtype)
    return param


def counted(function):
    before = virtual_gpu.counts()
    function()
    return virtual_gpu.counts().since(before)


@pytest.mark.parametrize(
    ("clip", "lr", "rate"), [(False, 0.5, 0.04), (True, 0.5, 0.08), (True, 0.01, 1.0)]
)
def test_the_step_follows_the_ratio_of_the_norms(device, clip, lr, rate):
    # |p| = 5 and |g| = 2, so the unclipped rate is 0.02 * 5 / (2 + 0.1 * 5).
    param = parameter([3.0, 4.0], [0.0, 2.0], device)
    optimizer = LARC(torch.optim.SGD([param], lr=lr, weight_decay=0.1), clip=clip)
    optimizer.step()
    assert param.tolist() == pytest.approx([3 - lr * rate * 0.3, 4 - lr * rate * 2.4])
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


def test_a_zero_norm_keeps_the_gradient_and_gets_no_decay(device):
    zero_value, zero_grad = parameter([0.0], [2.0], device), parameter([3.0], [0.0], device)
    no_grad = torch.nn.Parameter(torch.ones(1, device=device))
    LARC(torch.optim.SGD([zero_value, zero_grad, no_grad], lr=0.5, weight_decay=0.1)).step()
    assert (zero_value.item(), zero_grad.item(), no_grad.item()) == (-1, 3, 1)


def test_a_norm_beyond_the_range_of_half_does_not_overflow(device):
    param = parameter([60000.0] * 4, [60000.0] * 4, device, torch.half)
    LARC(torch.optim.SGD([param], lr=1.0), trust_coefficient=0.5).step()
    assert param.tolist() == [30000] * 4


def test_each_tensor_of_a_mixed_group_gets_its_own_rate(device):
    dtypes = [torch.float32, torch.float64, torch.float32, torch.bfloat16]
    params = [parameter([3.0 * n, 4.0 * n], [0.0, 2.0], device, d) for n, d in enumerate(dtypes, 1)]
    LARC(torch.optim.SGD(params, lr=0.0), trust_coefficient=0.25, clip=False, eps=0).step()
    assert [param.grad.tolist() for param in params] == [[0, 1.25 * n] for n in (1, 2, 3, 4)]


def test_a_sparse_gradient_counts_by_its_sums_and_takes_no_decay():
    table = torch.nn.Embedding.from_pretrained(torch.tensor([[3.0], [4.0]]), False, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    LARC(torch.optim.SGD(table.parameters(), lr=1.0), trust_coefficient=0.1).step()
    assert table.weight.flatten().tolist() == pytest.approx([3, 3.5])
    with pytest.raises(RuntimeError, match="weight_decay=0"):
        LARC(torch.optim.SGD(table.parameters(), lr=1.0, weight_decay=0.1)).step()


@pytest.mark.gpu
@pytest.mark.skipif(not virtual_gpu.ACTIVE, reason="only the virtual GPU counts launches")
def test_a_hundred_tensors_share_their_launches_and_the_host_never_waits():
    inner = torch.optim.SGD([parameter([1.0], [1.0], "cuda") for _ in range(100)], 0.1, 0, 0, 0.1)
    inner.step = lambda: None
    LARC(inner).step()
    # On torch 2.16 a list norm uploads one table, however long the list, and does not wait for it.
    tensors = inner.param_groups[0]["params"][:1]
    uploads = counted(lambda: torch._foreach_norm(tensors)).to_device
    assert uploads <= 1
    launches, *others = counted(LARC(inner).step)
    assert (launches <= 10, others) == (True, [0, uploads, 0]), launches


def test_a_failed_step_restores_the_weight_decay():
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyError

    optimizer = LARC(Failing([parameter([1.0], [1.0])], lr=1.0, weight_decay=0.1))
    with pytest.raises(KeyError):
        optimizer.step()
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


def test_state_and_groups_are_those_of_the_inner_optimizer():
    param = parameter([1.0], [1.0])
    inner = torch.optim.SGD([param], lr=0.1, momentum=0.9)
    optimizer = LARC(inner, trust_coefficient=0.05)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    optimizer.load_state_dict(saved)
    optimizer.add_param_group({"params": [parameter([2.0], [2.0])]})
    optimizer.zero_grad()
    assert optimizer.state[param]["momentum_buffer"].item() == pytest.approx(0.5)
    assert (len(inner.param_groups), param.grad, repr(optimizer)) == (2, None, repr(inner))
    restored = pickle.loads(pickle.dumps(optimizer))
    assert (restored.trust_coefficient, len(restored.param_groups)) == (0.05, 2)
