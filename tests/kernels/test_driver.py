"""The CUDA runtime against the rules of cuda.h and nvrtc.h, which the fake driver enforces."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest
import torch

from apex_compat._kernels import reset_usage, step, usage
from apex_compat._kernels.lists.launch import CHUNK
from apex_compat._kernels.runtime import driver, nvrtc, pack, settings, struct
from apex_compat._kernels.runtime.settings import KernelError
from apex_compat._kernels.runtime.source import translation_unit
from apex_compat._kernels.runtime.verify import verify
from apex_compat.optimizers import FusedAdam
from tests.emulator import build, checks, planted
from tests.emulator.backend import EmulatedBackend, emulated
from tests.optimizers import reference as ref

from .example import twice_kernel

PROTOTYPE_CHECK = """
#include <tuple>
template <class T> constexpr int kind = sizeof(T) + 100 * std::is_pointer_v<T>;
template <class T> constexpr int pointee = 0;
template <class T> constexpr int pointee<T*> = kind<T>;
template <int... N> struct Kinds {};
template <class R, class... A> Kinds<kind<R>, kind<A>...> kinds(R (*)(A...));
template <int I, class R, class... A>
std::tuple_element_t<I, std::tuple<A...>> argument(R (*)(A...));
"""


def kind(ctype):
    is_pointer = ctype in (c_void_p, ctypes.c_char_p) or hasattr(ctype, "contents")
    return ctypes.sizeof(ctype) + 100 * is_pointer


@pytest.mark.parametrize(("header", "module"), [("cuda.h", driver), ("nvrtc.h", nvrtc)])
def test_each_prototype_matches_the_header(header, module):
    lines = [f'#include "{build.cuda_header(header)}"', PROTOTYPE_CHECK]
    for name, parameters in module.PROTOTYPES.items():
        kinds = ", ".join(str(kind(ctype)) for ctype in (ctypes.c_int, *parameters))
        lines.append(f"static_assert(std::is_same_v<decltype(kinds({name})), Kinds<{kinds}>>);")
        lines.append(f'#ifdef {name}\n#error "the header renames {name}"\n#endif')
        for index, ctype in enumerate(parameters):
            if hasattr(ctype, "contents"):
                pointee = f"pointee<decltype(argument<{index}>({name}))>"
                lines.append(f"static_assert({pointee} == {kind(ctype._type_)});")
    lines += [f"static_assert({k} == {v});" for k, v in vars(module).items() if k.startswith("CU_")]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def current_context(backend):
    context = c_void_p()
    assert backend.library.cuCtxGetCurrent(byref(context)) == 0
    return context.value


def copies():
    target = torch.zeros(5)
    step.copy([torch.ones(5)], [target])
    return bool(target.all())


def test_a_new_thread_launches_on_its_own_stream_and_is_left_without_a_context():
    def work():
        with backend.new_stream() as stream:
            return copies(), backend.controls.last_stream == stream, current_context(backend)

    with emulated() as backend, ThreadPoolExecutor(1) as pool:
        assert copies()
        assert pool.submit(work).result() == (True, True, None)


def test_a_second_gpu_gets_its_own_module_and_leaves_the_current_one_current():
    first, second = EmulatedBackend(0), EmulatedBackend(1)
    assert (first.name, second.name) == ("CUDA by NVRTC (sm_86)", "CUDA by NVRTC (sm_120)")
    first.driver.call("cuCtxPushCurrent_v2", first._context)
    try:
        with emulated(second), second.new_stream():
            assert copies()
        assert current_context(first) == first._context
    finally:
        first.driver.call("cuCtxPopCurrent_v2", None)


@pytest.mark.parametrize(
    ("attribute", "wrong", "error"),
    [
        ("_context", lambda other: other._context, "INVALID_HANDLE"),
        ("_context", lambda other: None, "INVALID_CONTEXT"),
        ("stream", lambda other: lambda: other.library.emulator_new_stream(1), "INVALID_HANDLE"),
    ],
)
def test_the_fake_driver_refuses_a_foreign_context_or_stream(attribute, wrong, error):
    with emulated(EmulatedBackend(0)) as backend:
        assert copies()
        setattr(backend, attribute, wrong(EmulatedBackend(1)))
        with pytest.raises(KernelError, match=error):
            copies()


def test_a_captured_launch_owns_its_arguments():
    sources, targets = [torch.zeros(3) for _ in range(300)], [torch.zeros(3) for _ in range(300)]
    with emulated() as backend:
        assert copies()
        with backend.capture() as replay:
            step.copy(sources, targets)
        assert copies()
        torch._foreach_add_(sources, 2)
        assert not torch.cat(targets).any()
        assert replay() == 0
    assert (torch.cat(targets) == 2).all()


def test_a_replayed_adam_reads_its_rate_and_count_from_the_device():
    params = ref.parameters()
    optimizer = FusedAdam(params, lr=0.1, capturable=True)
    ref.give_gradients(params, 0)
    with emulated() as backend:
        optimizer.step()
        with backend.capture() as replay:
            optimizer.step()
        replay()
        optimizer.param_groups[0]["step"] += 1  # torch's part of the graph
        replay()
        optimizer.param_groups[0]["lr"].zero_()
        replay()
    ref.assert_near(params, ref.follow(ref.adam, [0, 0, 0], lr=0.1))


def test_a_first_use_during_a_capture_waits_with_its_check():
    with emulated(EmulatedBackend()) as backend:
        reset_usage()
        with backend.capture():
            assert copies()
        assert copies()
    assert [record.backend for record in usage()] == ["torch", backend.name]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (222, "UNSUPPORTED_PTX_VERSION. Upgrade the NVIDIA driver"),
        (2, "OUT_OF_MEMORY"),
        (999, "error 999"),
    ],
)
def test_a_module_that_does_not_load_costs_one_warning(code, message, monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_KERNELS", "auto")
    monkeypatch.setattr(settings, "warned", set())
    with emulated(EmulatedBackend(), fail_next_load=code) as backend:
        with pytest.warns(RuntimeWarning, match=message):
            assert copies()
        assert backend.controls.launches == 0
        assert current_context(backend) is None


def test_a_failed_launch_raises_and_restores_the_context():
    with emulated() as backend:
        assert copies()
        backend.controls.fail_next_launch = 1
        with pytest.raises(
            KernelError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"
        ):
            copies()
        assert current_context(backend) is None


def test_a_missing_driver_is_named():
    with pytest.raises(KernelError, match="driver could not be loaded"):
        driver.Driver("libno-such-driver.so")


@pytest.mark.parametrize("grid", [2**31, 2**32 + 1, (1, 65536), (1, 1, 65536), -1])
def test_a_grid_past_the_limits_is_refused(grid):
    with emulated() as backend, pytest.raises(KernelError, match="CUDA allows"):
        planted.sum_to_150(backend, grid=grid)


def test_an_empty_grid_launches_nothing():
    with emulated() as backend:
        assert planted.sum_to_150(backend, grid=(3, 0)) == 0


def test_arguments_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="limit is 4096"):
        struct("Large", values=ctypes.c_float * 1025)
    with pytest.raises(OverflowError, match=r"Planted\.count"):
        pack(planted.ARGS, values=None, total=None, count=2**31, bug=0)


def test_offsets_reach_past_two_to_the_31_elements():
    try:
        huge = torch.empty(2**31 + CHUNK + 11, dtype=torch.float16)  # only its end gets touched
    except RuntimeError:
        pytest.skip("needs 4 GB of address space")
    end = huge[2**31 :].fill_(8)
    with emulated() as backend:
        step.multiply([end], [end], 0.5)
        backend.controls.only_last_blocks = 2
        step.multiply([huge], [huge], 0.5)
    assert (end == 2).all()


def test_any_struct_and_all_four_dtypes_go_through_the_emulator_and_nvrtc(tmp_path):
    twice = twice_kernel(tmp_path)
    checks.assert_no_races(twice)
    checks.assert_no_spills(twice.family, 75)
    wrong = twice_kernel(tmp_path, ("2 *", "3 *"))
    with emulated() as backend, pytest.raises(KernelError, match="differs"):
        backend.load(wrong.family, wrong.entries)
        verify(wrong, backend)


def test_a_gpu_newer_than_nvrtc_gets_ptx(tmp_path):
    twice = twice_kernel(tmp_path)
    checks.compiled(twice.family, 75)
    source = translation_unit(twice.family, twice.entries, "cuda")
    image = nvrtc.compile_source(source, twice.family.include_folders, 990).image
    assert f".target sm_{max(nvrtc.architectures())}".encode() in image
    assert image.endswith(b"\0")
    with pytest.raises(KernelError, match="older than any"):
        nvrtc.compile_source(source, twice.family.include_folders, 20)
    with pytest.raises(KernelError, match=r"(?s)could not compile.*undeclared"):
        nvrtc.compile_source("int x = undeclared;", [], 75)


@pytest.mark.parametrize(
    ("version", "path"),
    [
        ("13.0", "nvidia/cu13/lib/libnvrtc.so.13"),
        ("12.1", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("11.8", "nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2"),
        ("12.8", "torch/lib/libnvrtc-b51b459d.so.12"),
    ],
)
def test_nvrtc_is_found_in_each_kind_of_wheel_and_only_for_torchs_cuda(version, path, tmp_path):
    for name in (path, "nvidia/cuda_nvrtc/lib/libnvrtc.so.10.2"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    *found, system = nvrtc.candidates(version, [tmp_path])
    assert found == [str(tmp_path / path)]
    assert system.startswith(f"libnvrtc.so.{version[:2]}")
