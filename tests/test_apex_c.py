import pytest
import torch

from apex_compat.apex_C import flatten, unflatten


def test_unflatten_gives_views_of_what_flatten_joined(device):
    matrix = torch.arange(4, device=device).view(2, 2)
    tensors = [matrix.T, matrix[:0], matrix[1, 1]]
    flat = flatten(tensors)
    assert flat.tolist() == [0, 2, 1, 3, 3]
    views = unflatten(flat, tensors)
    flat += 1
    assert [view.tolist() for view in views] == [[[1, 3], [2, 4]], [], 4]


def test_one_contiguous_tensor_is_not_copied(device):
    tensor = torch.zeros(2, 2, device=device)
    flatten([tensor])[3] = 1
    assert tensor[1, 1] == 1


def test_a_flat_tensor_that_is_too_short_is_refused():
    with pytest.raises(RuntimeError, match="at least 4 elements"):
        unflatten(torch.ones(3), [torch.ones(2, 2)])
