import pytest
import torch

from tests import virtual_gpu


@pytest.fixture(autouse=True)
def _on_the_virtual_gpu(request):
    if request.node.get_closest_marker("gpu") and not virtual_gpu.ACTIVE:
        pytest.skip("tests the virtual GPU, and this is a real one")
    torch.manual_seed(0)
