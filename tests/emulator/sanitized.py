"""The pytest plugin of `checks.run_sanitized`, which puts the CPU kernels under the sanitizers."""

from apex_compat._kernels.runtime import toolchain

from .build import SANITIZERS


def pytest_configure():
    # Optimising instrumented code takes far longer than the tests then run.
    toolchain._FLAGS += [*SANITIZERS, "-O0"]
