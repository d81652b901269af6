"""torch's removed linear algebra, with its old arguments and results, on ``torch.linalg``."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

__all__ = [
    "cholesky",
    "eig",
    "lstsq",
    "matrix_rank",
    "potrf",
    "potri",
    "potrs",
    "qr",
    "solve",
    "symeig",
]

_Pair = TypeVar("_Pair", "Eigen", "Solve", "LeastSquares")
_Out = tuple[Tensor, Tensor] | None


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Solve(NamedTuple):
    solution: Tensor
    LU: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    QR: Tensor


def cholesky(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    return torch.linalg.cholesky(input, upper=upper, out=out)


def potrf(a: Tensor, upper: bool = True, out: Tensor | None = None) -> Tensor:
    return torch.linalg.cholesky(a, upper=upper, out=out)


def potri(u: Tensor, upper: bool = True, out: Tensor | None = None) -> Tensor:
    return torch.cholesky_inverse(u, upper, out=out)


def potrs(b: Tensor, u: Tensor, upper: bool = True, out: Tensor | None = None) -> Tensor:
    return torch.cholesky_solve(b, u, upper, out=out)


def qr(input: Tensor, some: bool = True, *, out: _Out = None) -> tuple[Tensor, Tensor]:
    return torch.linalg.qr(input, "reduced" if some else "complete", out=out)


def matrix_rank(
    input: Tensor, tol: float | None = None, symmetric: bool = False, *, out: Tensor | None = None
) -> Tensor:
    return torch.linalg.matrix_rank(input, atol=tol, hermitian=symmetric, out=out)


def symeig(
    input: Tensor, eigenvectors: bool = False, upper: bool = True, *, out: _Out = None
) -> Eigen:
    triangle = "U" if upper else "L"
    if eigenvectors:
        return _into(out, Eigen(*torch.linalg.eigh(input, triangle)))
    return _into(out, Eigen(torch.linalg.eigvalsh(input, triangle), input.new_empty(0)))


def eig(input: Tensor, eigenvectors: bool = False, *, out: _Out = None) -> Eigen:
    """For real input the results are real, in LAPACK's layout.

    Each eigenvalue is a row of real and imaginary part. The two columns of a conjugate pair hold
    the real and the imaginary part of the first one's eigenvector.
    """
    values, vectors = torch.linalg.eig(input)
    if not input.is_complex():
        vectors = torch.where(values.imag < 0, -vectors.imag, vectors.real)
        values = torch.view_as_real(values)
    return _into(out, Eigen(values, vectors if eigenvectors else input.new_empty(0)))


def solve(input: Tensor, A: Tensor, *, out: _Out = None) -> Solve:
    factors, pivots = torch.linalg.lu_factor(A)
    return _into(out, Solve(torch.linalg.lu_solve(factors, pivots, input), factors))


def lstsq(input: Tensor, A: Tensor, *, out: _Out = None) -> LeastSquares:
    """With more equations than unknowns, the rows after the solution hold the rotated residual."""
    targets = input.unsqueeze(1) if input.dim() == 1 else input
    equations, unknowns = A.shape
    solution = torch.linalg.lstsq(A, targets, driver="gels").solution
    if equations < unknowns:
        return _into(out, LeastSquares(solution, torch.geqrf(A.detach().mH)[0].mH))
    factors, reflectors = torch.geqrf(A.detach())
    residual = torch.ormqr(factors, reflectors, targets.detach(), transpose=True)[unknowns:]
    return _into(out, LeastSquares(torch.cat([solution, residual]), factors))


def _into(out: _Out, result: _Pair) -> _Pair:
    if out is None:
        return result
    for target, value in zip(out, result, strict=True):
        target.resize_(value.shape).copy_(value)
    return type(result)(*out)
