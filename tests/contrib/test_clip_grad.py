import pytest
import torch

from apex_compat.contrib.clip_grad import clip_grad_norm_
from tests.optimizers.reference import assert_near, give_gradients, parameters, values


@pytest.mark.parametrize("max_norm", [0.5, 100])
@pytest.mark.parametrize("norm_type", [2, 1, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clips_as_torch_does(max_norm, norm_type, dtype, device):
    ours, theirs = parameters(device, dtype), parameters(device, dtype)
    give_gradients(ours, 0)
    give_gradients(theirs, 0)
    total = clip_grad_norm_(iter([*ours, torch.ones(1)]), max_norm, norm_type)
    torch.testing.assert_close(total, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    assert_near([p.grad for p in ours], [p.grad for p in theirs])


def test_the_norm_of_half_gradients_may_pass_65504(device):
    param = torch.zeros(4, dtype=torch.float16, device=device)
    param.grad = torch.full_like(param, 60000)
    assert clip_grad_norm_(param, 2.0).item() == 120000
    assert param.grad.tolist() == [1, 1, 1, 1]


def test_no_gradients_give_zero():
    assert clip_grad_norm_(parameters(), 1.0).item() == 0


def test_a_non_finite_norm_can_be_an_error_that_changes_nothing():
    params = parameters()
    give_gradients(params, 0)
    params[1].grad.fill_(torch.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert torch.equal(params[0].grad, values(0)[0])
