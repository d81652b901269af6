"""Training goes on, with at most one warning, whatever is wrong with the compiler or the cache."""

import multiprocessing
import sys
import warnings
from ctypes import c_double

import pytest
import torch

from apex_compat._kernels import backend_name, diagnostics, reset_usage, self_check, step, usage
from apex_compat._kernels.runtime import devices, settings, toolchain
from apex_compat._kernels.runtime.cpu import CpuBackend
from apex_compat._kernels.runtime.settings import KernelError

from .example import FIELDS, twice_kernel

CPU = torch.device("cpu")
forking = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def restart():
    """Forget what this process has built and said."""
    devices.backends[CPU] = CpuBackend("baseline")
    settings.warned.clear()
    reset_usage()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_KERNELS", "auto")
    monkeypatch.setenv("APEX_COMPAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(devices, "backends", {})
    monkeypatch.setattr(settings, "warned", set())
    restart()
    return tmp_path / "cache"


@pytest.fixture
def twice(cache, tmp_path):
    return twice_kernel(tmp_path / "sources with $ and ü")


def run(*kernels):
    """The backends that ran and the warnings given, after checking the results."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kernel in kernels * 2:
            assert kernel(CPU, torch.tensor([1.5, -2])).tolist() == [3, -4]
    return {record.backend for record in usage()}, [str(warning.message) for warning in caught]


NATIVE = {"compiled C++ (baseline)"}


def test_a_second_start_compiles_nothing_until_a_source_changes(twice, cache, monkeypatch):
    assert run(twice) == (NATIVE, [])
    restart()
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "build", None)
        assert run(twice) == (NATIVE, [])
    assert run(twice_kernel(twice.family.root, ("++i", "i++"))) == (NATIVE, [])
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:5000], lambda b: b[:-40] + bytes(40)]
)
def test_a_damaged_library_is_built_again(twice, cache, damage):
    run(twice)
    (library,) = cache.iterdir()
    content = library.read_bytes()
    library.unlink()  # this process has the old file mapped
    library.write_bytes(damage(content))
    restart()
    assert run(twice) == (NATIVE, [])
    assert library.read_bytes() == content


def test_an_unusable_cache_costs_one_warning_and_no_speed(twice, cache, tmp_path):
    cache.write_text("a file, not a folder")
    backends, (warning,) = run(twice, twice_kernel(tmp_path / "second"))
    assert backends == NATIVE
    assert str(cache) in warning
    assert "APEX_COMPAT_CACHE" in warning


@forking
@pytest.mark.slow
def test_eight_processes_build_at_once(twice, cache):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)

    def build():
        start.wait()
        assert run(twice) == (NATIVE, [])

    children = [context.Process(target=build) for _ in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", "there is no C++ compiler"),
        ("CXX", "no-such-compiler", "CXX is 'no-such-compiler'"),
        ("CXX", "false", "could not compile"),
    ],
)
def test_without_a_compiler_there_is_one_warning(twice, monkeypatch, variable, value, cause):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    backends, (warning,) = run(twice, twice_kernel(twice.family.root))
    assert backends == {"torch"}
    assert cause in warning
    assert "Install g++" in warning
    assert cause in usage()[0].reason
    assert cause in backend_name("cpu")
    assert all(cause in check.error and "g++" in check.fix for check in self_check("cpu"))


def test_a_kernel_that_differs_from_its_definition_is_not_used(cache, tmp_path):
    backends, (warning,) = run(twice_kernel(tmp_path, ("2 *", "3 *")))
    assert backends == {"torch"}
    assert "differs from its torch definition" in warning


def test_strict_raises_and_a_struct_must_match_its_twin(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_KERNELS", "strict")
    with pytest.raises(KernelError, match=r"(?s)is strict.*Twice::count differs"):
        run(twice_kernel(tmp_path, fields=FIELDS | {"count": c_double}))


def test_the_torch_setting_builds_nothing_and_others_are_refused(twice, cache, monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_KERNELS", "torch")
    assert run(twice) == ({"torch"}, [])
    assert not cache.exists()
    monkeypatch.setenv("APEX_COMPAT_KERNELS", "off")
    with pytest.raises(ValueError, match="auto, strict or torch"):
        run(twice)


def test_the_check_is_invisible_to_the_caller(twice):
    state, seen = torch.get_rng_state(), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watch():
        assert twice.select(CPU) is not None
    assert seen == []
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("device", "platform", "hip", "cause"),
    [
        ("cpu", "win32", None, "Windows"),
        ("cuda:0", "win32", None, "Windows"),
        ("cuda:0", "linux", "6.2", "ROCm"),
        ("mps:0", "darwin", None, "mps devices"),
    ],
)
def test_other_platforms_warn_once(twice, monkeypatch, device, platform, hip, cause):
    devices.backends.clear()
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert [kernel.select(torch.device(device)) for kernel in (twice, step.COPY)] == [
            None,
            None,
        ]
    assert len(caught) == 1


@forking
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    source, target = torch.ones(2**18), torch.zeros(2**18)
    step.copy([source], [target])
    child = multiprocessing.get_context("fork").Process(target=step.copy, args=([source], [target]))
    child.start()
    child.join(60)
    exitcode = child.exitcode
    child.kill()
    assert exitcode == 0


def test_the_self_check_times_what_it_has_proved(device, monkeypatch):
    assert step.FAMILY in diagnostics.families()
    monkeypatch.setattr(diagnostics, "families", lambda: [step.FAMILY])
    checks = {check.name: check for check in self_check(device)}
    assert {check.error for check in checks.values()} == {None}
    assert {"unscale", "update_scale"} <= set(checks)
    assert checks["copy"].backend == backend_name(device)
    assert all(seconds > 0 for seconds in checks["copy"].time())
