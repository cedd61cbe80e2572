"""A stand-in for a CUDA stream, under which a CPU takes the paths of a GPU. Its time is virtual."""

from dataclasses import dataclass

import pytest
import torch

from lightning_swarm.training import device

any_gpu = pytest.mark.parametrize("gpu", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@dataclass
class _Event:
    stream: "SimulatedStream"
    time: float

    def synchronize(self):
        self.stream.awaited = max(self.stream.awaited, self.time)

    def elapsed_time(self, end):
        assert self.stream.awaited >= end.time, "CUDA refuses to time an event that has not happened"
        return 1000 * (end.time - self.time)


class SimulatedStream:
    """`queued` is when all work so far will be done, and `awaited` the latest moment that the host has waited for."""

    name = "cpu"

    def __init__(self, monkeypatch):
        self.queued = self.awaited = 0.0
        monkeypatch.setattr(device, "is_asynchronous", lambda _: True)
        monkeypatch.setattr(device, "record_event", lambda _: _Event(self, self.queued))
        for read in "item", "tolist", "__float__":
            monkeypatch.setattr(torch.Tensor, read, self._draining(getattr(torch.Tensor, read)))

    def work(self, seconds):
        self.queued += seconds

    @property
    def busy(self):
        return self.queued > self.awaited

    def _draining(self, read):
        def drain_and_read(tensor):
            self.awaited = self.queued
            return read(tensor)

        return drain_and_read


class CudaStream:
    """The same interface for a real one. `work` takes at least that long on any GPU of up to 3 GHz."""

    name = "cuda"

    def work(self, seconds):
        torch.cuda._sleep(int(seconds * 3e9))

    @property
    def busy(self):
        return not torch.cuda.current_stream().query()


@pytest.fixture
def gpu(request, monkeypatch):
    return CudaStream() if request.param == "cuda" else SimulatedStream(monkeypatch)
