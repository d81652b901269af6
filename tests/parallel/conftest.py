"""Three real processes that all the distributed tests share, since starting one takes seconds."""

import datetime
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=60)


def serve(rank, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    while True:
        store, size, device, check, arguments = connection.recv()
        try:
            # NCCL wants a GPU for each rank. gloo lets them share one.
            nccl = device == "cuda" and torch.cuda.device_count() >= size
            if nccl:
                torch.cuda.set_device(rank)
            backend = "nccl" if nccl else "gloo"
            dist.init_process_group(backend, store, TIMEOUT, world_size=size, rank=rank)
            # Lives until the next test: torch 2.4 can hang if it frees a group that was just used.
            _world = dist.group.WORLD
            torch.manual_seed(0)
            with torch.device(device):
                check(rank, size, *arguments)
            dist.barrier()
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


class Ranks:
    def __init__(self):
        self.workers = []

    def run(self, store, size, device, check, arguments):
        context = multiprocessing.get_context("spawn")
        while len(self.workers) < 3:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(len(self.workers), theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        waiting = [connection for _, connection in self.workers[:size]]
        for connection in waiting:
            connection.send((store, size, device, check, arguments))
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, 2 * TIMEOUT.total_seconds())
                assert ready, "the ranks hang"
                waiting.remove(ready[0])
                if failure := ready[0].recv():
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.close()  # The others may be stuck in a collective.
            raise

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []


@pytest.fixture(scope="package")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture
def on_ranks(ranks, tmp_path, device):
    """Runs ``check(rank, size, *arguments)`` in a fresh group, with ``device`` as the default."""

    def run(size, check, *arguments):
        ranks.run((tmp_path / "store").as_uri(), size, device, check, arguments)

    return run
