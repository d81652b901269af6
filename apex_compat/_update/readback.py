"""Reading a few numbers from a device without making the host wait for it."""

import torch


class Readback:
    """The values that a small int32 vector holds at this point of the current stream.

    On CUDA they travel to pinned memory behind the work already queued, unless the caller is going
    to ``wait`` at once. Do not make one during a graph capture: see `capturing`.
    """

    __slots__ = ("_arrived", "_host")

    def __init__(self, source: torch.Tensor, wait: bool = False) -> None:
        self._arrived: torch.cuda.Event | None = None
        self._host: torch.Tensor | list[int]
        if source.is_cuda and not wait:
            self._host = source.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(source.get_device()).record_event()
        else:
            self._host = source.tolist()

    def ready(self) -> bool:
        """Whether `values` would return without waiting."""
        if self._arrived is not None and self._arrived.query():
            self._arrived = None
        return self._arrived is None

    def values(self) -> list[int]:
        """The numbers, after waiting for them if they are still on their way."""
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._host if isinstance(self._host, list) else self._host.tolist()


def capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded into a CUDA graph instead of being run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
