import math
import multiprocessing

import pytest

from apex_compat._kernels.runtime.settings import KernelError

from .backend import emulated
from .build import SANITIZED
from .planted import sum_to_150


@pytest.mark.parametrize("backwards", [False, True])
def test_a_correct_kernel_passes_in_either_order(backwards):
    with emulated(reversed=backwards, find_races=True) as backend:
        assert sum_to_150(backend) == 150 * 151 / 2


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("missing barrier", "race within a block"),
        ("plain add across blocks", "race between blocks"),
        ("divergent barrier", "not every thread reaches the barrier"),
        ("shuffle without all lanes", "not every lane"),
    ],
)
def test_a_bug_of_synchronisation_fails_the_launch(bug, message):
    with emulated(find_races=True) as backend:
        with pytest.raises(KernelError, match=message):
            sum_to_150(backend, bug)
        assert sum_to_150(backend) == 150 * 151 / 2


def test_shared_memory_starts_poisoned_in_each_block():
    with emulated() as backend:
        assert math.isnan(sum_to_150(backend, "uninitialized shared"))


if SANITIZED:

    @pytest.mark.parametrize(
        ("bug", "message"),
        [
            ("read past the end", "heap-buffer-overflow"),
            ("shared past the end", "out of bounds"),
            ("misaligned vector", "misaligned address"),
            ("index overflow", "signed integer overflow"),
        ],
    )
    def test_the_sanitizers_stop_a_bad_access(bug, message, capfd):
        with emulated() as backend:
            assert sum_to_150(backend) == 150 * 151 / 2
            child = multiprocessing.get_context("fork").Process(
                target=sum_to_150, args=(backend, bug)
            )
            child.start()
            child.join()
        assert child.exitcode != 0
        assert message in capfd.readouterr().err
