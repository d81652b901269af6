"""The restored linear algebra satisfies the equations that its documentation gave."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.filterwarnings("ignore:torch")]


@pytest.fixture
def matrix(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float64, generator=generator).to(device)


@pytest.mark.parametrize(("some", "columns"), [(True, 3), (False, 5)])
def test_qr(matrix, some, columns):
    a = matrix(5, 3)
    q, r = a.qr(some=some)
    assert q.shape == (5, columns)
    assert_close(q @ r.triu(), a)


def test_symeig_reads_the_upper_triangle_and_gives_vectors_on_request(matrix):
    a = matrix(4, 4)
    values, vectors = torch.symeig(a, eigenvectors=True)
    assert_close(vectors * values @ vectors.T, a.triu() + a.triu(1).T)
    assert_close(a.T.symeig(upper=False).eigenvalues, values)
    assert torch.symeig(a).eigenvectors.numel() == 0


def test_eig_packs_conjugate_pairs_into_real_columns(matrix):
    a = matrix(5, 5)
    values, vectors = torch.eig(a, eigenvectors=True)
    assert values[:, 1].any()
    for j, (real, imaginary) in enumerate(values.tolist()):
        if imaginary >= 0:
            vector = vectors[:, j] + 1j * (vectors[:, j + 1] if imaginary else 0)
            assert_close(a.cdouble() @ vector, complex(real, imaginary) * vector)
            assert vector.norm().item() == pytest.approx(1)


@pytest.mark.parametrize("name", ["solve", "gesv"])
def test_solve_takes_the_right_hand_side_first(matrix, name):
    a, b = matrix(2, 3, 3).requires_grad_(), matrix(3, 2)
    solution, factors = getattr(torch, name)(b, a)
    assert_close(a @ solution, b.expand(2, 3, 2))
    assert_close(factors.diagonal(dim1=1, dim2=2).prod(1).abs(), a.det().abs())
    assert torch.autograd.gradcheck(lambda a: b.solve(a).solution, a)


def test_lstsq_appends_the_residual_or_gives_the_smallest_solution(matrix):
    a, b = matrix(6, 2), matrix(6, 3)
    solution = torch.lstsq(b, a).solution
    assert_close(solution[:2], a.pinverse() @ b)
    assert_close(solution[2:].norm(dim=0), (a @ solution[:2] - b).norm(dim=0))
    assert_close(torch.gels(b[:2], a.T)[0], a.T.pinverse() @ b[:2])


def test_the_cholesky_family_keeps_each_default_triangle(matrix):
    root, b = matrix(3, 3), matrix(3, 1)
    a = root @ root.T
    lower, upper = torch.cholesky(a), torch.potrf(a)
    assert_close(lower.tril() @ lower.T, a)
    assert_close(upper, lower.T)
    assert_close(torch.potri(upper), a.inverse())
    assert_close(a @ torch.potrs(b, upper), b)
    assert_close(a @ torch.btrisolve(b, *torch.btrifact(a)), b)
    assert_close(upper @ torch.trtrs(b, upper)[0], b)


def test_matrix_rank_has_an_absolute_tolerance():
    a = torch.diag(torch.tensor([100.0, 1.0, 0.01]))
    assert (torch.matrix_rank(a), torch.matrix_rank(a, 0.5, True)) == (3, 2)


def test_out_receives_the_results(matrix):
    a, b = matrix(3, 3), matrix(3, 1)
    out = (a.new_empty(0), a.new_empty(0))
    assert torch.solve(b, a, out=out)[0] is out[0]
    assert_close(a @ out[0], b)
