import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.virtual_gpu import build

# A kernel that fails to build must fail its test, not pass on the fallback.
os.environ.setdefault("APEX_COMPAT_KERNELS", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        try:
            build.torch_folder()
        except build.Unavailable as reason:
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"no GPU, and the virtual GPU cannot run here: {reason}")
        pytest.skip("no GPU: run `python -m tests.virtual_gpu -m pytest -m gpu`")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_amp():
    """amp's state is process-wide, so each test leaves it as it was at import."""
    yield
    if "apex_compat.amp" in sys.modules:
        sys.modules["apex_compat.amp"]._amp_state.reset()
    # Either of these would turn off torch's fast paths in later tests, and so hide their faults.
    assert not torch.overrides.has_torch_function((torch.empty(0),)), "a function mode is left on"
    assert not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))), "autocast is left on"
