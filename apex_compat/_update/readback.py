"""Reading a few numbers from a device without making the host wait for it."""

import ctypes

import torch


class Readback:
    """The values that a small int32 tensor holds at this point of the current stream.

    On CUDA they travel to pinned memory behind the work already queued. Do not make one during
    a graph capture, where that work does not run: see `capturing`.
    """

    __slots__ = ("_arrived", "_host")

    def __init__(self, source: torch.Tensor) -> None:
        self._arrived: torch.cuda.Event | None = None
        self._host: torch.Tensor | bytes
        if source.is_cuda:
            self._host = torch.empty(source.shape, dtype=torch.int32, device="cpu", pin_memory=True)
            self._host.copy_(source, non_blocking=True)
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(source.device))
        else:
            here = source.is_cpu and source.dtype is torch.int32
            self._host = host_bytes(source if here else source.to("cpu", torch.int32))

    def ready(self) -> bool:
        """Whether `values` would return without waiting."""
        return self._arrived is None or self._arrived.query()

    def values(self) -> list[int]:
        """The numbers, after waiting for them if they are still on their way."""
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        content = self._host if isinstance(self._host, bytes) else host_bytes(self._host)
        return memoryview(content).cast("i").tolist()


def host_bytes(tensor: torch.Tensor) -> bytes:
    """The memory of a contiguous tensor that is on the host."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded into a CUDA graph instead of being run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
