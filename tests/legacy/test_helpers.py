"""The restored helpers that have no exact successor."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.parametrize("onesided", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
def test_rfft_gives_real_pairs_and_irfft_undoes_it(normalized, onesided):
    numpy = pytest.importorskip("numpy")
    x = torch.arange(48.0, dtype=torch.float64).sin().view(2, 4, 6)
    expected = numpy.fft.fft2(x.numpy())[..., : 4 if onesided else 6] / 24 ** (normalized / 2)
    pairs = torch.rfft(x, 2, normalized, onesided)
    assert_close(pairs, torch.from_numpy(numpy.stack([expected.real, expected.imag], -1)))
    assert_close(torch.irfft(pairs, 2, normalized, onesided, signal_sizes=(4, 6)), x)
    assert torch.irfft(pairs, 2, normalized, onesided).shape == (2, 4, 7 if onesided else 6)


def test_zero_gradients_reaches_nested_tensors():
    from torch.autograd.gradcheck import zero_gradients

    x = torch.ones(2, requires_grad=True)
    x.sum().backward()
    zero_gradients([(x,), torch.ones(1)])
    assert x.grad.tolist() == [0, 0]


def test_model_urls_name_the_original_weights():
    pytest.importorskip("torchvision")
    from torchvision.models.resnet import model_urls

    assert model_urls["resnet50"].endswith("/resnet50-0676ba61.pth")


def test_in1d_is_flat():
    numpy = pytest.importorskip("numpy")
    assert numpy.in1d([[1], [2]], [2], invert=True).tolist() == [True, False]
