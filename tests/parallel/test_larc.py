import copy
import pickle

import pytest
import torch

from apex_compat.parallel.LARC import LARC


def parameter(values, grad, device="cpu", dtype=torch.float32):
    param = torch.nn.Parameter(torch.tensor(values, device=device, dtype=dtype))
    param.grad = torch.tensor(grad, device=device, dtype=dtype)
    return param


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
