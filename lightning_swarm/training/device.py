"""Reading results and timings from a device that runs behind the host, without draining its queue."""

import torch
from torch import Tensor


def is_asynchronous(device: torch.device) -> bool:
    """Whether operations on the device return before they have run."""
    return device.type == "cuda"


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """Mark the end of the work queued so far. Returns None on a device that has no queue."""
    if not is_asynchronous(device):
        return None
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


class Readback:
    """A flag on its way to the host, with the time that the device took for the work since the event `start`."""

    def __init__(self, flag: Tensor, start: torch.cuda.Event | None) -> None:
        self._flag = flag.to("cpu", non_blocking=True)
        self._start, self._end = start, record_event(flag.device)

    def wait(self) -> tuple[bool, float]:
        """Return the flag and the seconds. Work that was queued later is not waited for."""
        if self._start is None or self._end is None:
            return bool(self._flag), 0.0
        self._end.synchronize()
        return bool(self._flag), self._start.elapsed_time(self._end) / 1000
