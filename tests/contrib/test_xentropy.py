import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from apex_compat import xentropy_cuda
from apex_compat.contrib.xentropy import SoftmaxCrossEntropyLoss


def problem(device, dtype, labels, smoothing, padding_idx):
    """Logits, labels and an incoming gradient, with torch's fp64 loss and gradient for them."""
    torch.manual_seed(0)
    logits = torch.randn(len(labels), 7).mul(5).to(device, dtype).requires_grad_()
    labels, grad = torch.tensor(labels, device=device), torch.randn(len(labels), device=device)
    loss = F.cross_entropy(
        logits.double(), labels, reduction="none", label_smoothing=smoothing,
        ignore_index=padding_idx,
    )  # fmt: skip
    return logits, labels, grad, loss.float(), torch.autograd.grad(loss, logits, grad.double())[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16])
@pytest.mark.parametrize("options", [(), (0.1, -100, True), (0.3, 6)])
def test_loss_and_gradient_match_torch(device, dtype, options):
    smoothing, padding_idx = options[:2] or (0.0, 0)
    logits, labels, grad, loss, grad_logits = problem(
        device, dtype, [0, 6, padding_idx, 3], smoothing, padding_idx
    )
    incoming = grad.clone()
    actual = SoftmaxCrossEntropyLoss.apply(logits, labels, *options)
    actual.backward(incoming)
    assert_close((actual, logits.grad, incoming), (loss, grad_logits, grad))


def test_classes_masked_with_infinity_and_padded_rows_stay_finite(device):
    logits = torch.tensor([[-torch.inf, 0, 0], [-torch.inf] * 3], device=device).requires_grad_()
    loss = SoftmaxCrossEntropyLoss.apply(logits, torch.tensor([1, 0], device=device))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.693147, 0])
    assert logits.grad.flatten().tolist() == pytest.approx([0, -0.5, 0.5, 0, 0, 0])


@pytest.mark.parametrize(
    ("labels", "smoothing", "message"),
    [([-1], 0, "out of bounds"), ([3], 0, "out of bounds"), ([1, 1], 0, "N, K"), ([1], 2, "got 2")],
)
def test_bad_labels_and_smoothing_are_refused(labels, smoothing, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        SoftmaxCrossEntropyLoss.apply(torch.ones(1, 3), torch.tensor(labels), smoothing)


def test_the_extension_treats_no_label_as_padding(device):
    logits, labels, grad, loss, grad_logits = problem(device, torch.half, [0, 6, 3], 0.1, -100)
    actual, log_sum = xentropy_cuda.forward(logits, labels, 0.1, True)
    assert_close((actual, log_sum), (loss, logits.double().logsumexp(1).float()))
    assert_close(xentropy_cuda.backward(grad, logits, log_sum, labels, 0.1), grad_logits)
    assert xentropy_cuda.forward(logits, labels, 0.1, False)[1].dtype == torch.half
