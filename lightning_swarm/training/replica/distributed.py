"""A replica of several ranks, over `torch.distributed`.

Small messages go between rank 0 and one rank at a time, on a gloo group of their own, so that a wait or an error
can name the rank. A rank that fails leaves its cause in the process group's store for the others to report.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

from lightning_swarm.errors import SwarmError, SwarmMismatchError, printable
from lightning_swarm.protocol.messages import Report
from lightning_swarm.protocol.reports import merge
from lightning_swarm.runtime.watchdog import Watchdog
from lightning_swarm.training.gradients.accumulator import Accumulator
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.replica.replica import Replica
from lightning_swarm.training.state.serialization import as_bytes

T = TypeVar("T")

_FAILURE_KEY = "lightning-swarm/failure"
_POLL_SECONDS = 0.2
_RESULT, _ERROR, _STILL_WAITING = range(3)
_STUCK_ADVICE = "It is stuck in its loader, in a hook, or in a collective that the other ranks do not call."


class DistributedReplica(Replica):
    """A copy of the model on each rank of the default process group."""

    def __init__(self, watchdog: Watchdog, device: torch.device, timeout: float, first_timeout: float) -> None:
        super().__init__(device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._watchdog = watchdog
        self._store = dist.distributed_c10d._get_default_store()
        self._failure: str | None = None
        self._leading = False
        self._last_sign = 0.0
        self._closed = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="lightning-swarm ranks", daemon=True)
        advice = "On GPUs, try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO for details."
        with watchdog.waiting("the first collective between this peer's ranks", advice, first_timeout, "rank_timeout"):
            # Just after the watchdog's deadline, so that gloo lets go of a thread that no signal can interrupt.
            self._control = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout + 1))
            dist.all_reduce(probe := torch.ones(1, device=device))
            probe.item()
        self._listener.start()

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        if self.rank:
            while (answer := self._receive(0))[0] == _STILL_WAITING:
                pass
            if answer[0] == _ERROR:
                raise answer[1]
            return answer[1]
        self._leading, self._last_sign = True, time.monotonic()
        try:
            result = action()
        except (SwarmError, SystemExit) as error:
            if self._failure is None:
                self._tell_all((_ERROR, error))
            raise
        finally:
            self._leading = False
        self._tell_all((_RESULT, result))
        return result

    def gather(self, value: T) -> list[T]:
        if self.rank:
            self._send(0, value)
            return self._receive(0)
        values = [value, *(self._receive(rank) for rank in range(1, self.size))]
        self._tell_all(values)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            data = as_bytes(tensor)
            with self.collective("a broadcast"):
                dist.broadcast(data, 0, self._control if data.is_cpu else None)
            if self.rank and data.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(data.view(tensor.dtype).view(tensor.shape))

    def flatten_gradients(self, accumulator: Accumulator, layout: Layout, report: Report) -> Report:
        reports, vector = self.gather(report), accumulator.vector
        for rank, other in enumerate(reports):
            if other.layout_signature != report.layout_signature:
                difference = layout.difference(other.layout_signature).replace("in the swarm", f"on rank {rank}")
                raise SwarmMismatchError(f"The ranks of this peer disagree: {difference}. Make changes on every rank.")
        if report.samples:
            accumulator.seal()
            with self.collective("the sum of the gradients"):
                dist.reduce(vector, 0, group=self._control if vector.is_cpu else None)
            if self.rank:
                vector.zero_()  # The step may want more batches, and another sum.
        merged = merge({f"{rank:06}": replace(other, samples=0) for rank, other in enumerate(reports)})[0]
        return replace(merged, samples=report.samples)

    def load_state(self, download: Callable[[], list[np.ndarray] | None]) -> list[np.ndarray] | None:
        blobs: list[np.ndarray] = []

        def download_and_measure() -> list[int] | None:
            blobs.extend(download() or ())
            return [blob.size for blob in blobs] or None

        if (sizes := self.on_rank_zero(download_and_measure)) is None:
            return None
        blobs = blobs or [np.empty(size, np.uint8) for size in sizes]
        self.broadcast(map(torch.from_numpy, blobs))
        return blobs

    def collective(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._waiting(f"this peer's other ranks, in {what}", "another rank")

    def check(self) -> None:
        if self._failure:
            raise SwarmError(self._failure)
        if self._leading and time.monotonic() > self._last_sign + _POLL_SECONDS:
            self._tell_all((_STILL_WAITING, None))  # Rank 0's own deadlines decide how long is too long.
            self._last_sign = time.monotonic()

    def announce_failure(self, error: BaseException) -> None:
        if self._failure is None:
            cause = f"Rank {self.rank} of this peer has ended with {type(error).__name__}: {printable(error, 2000)}"
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(_FAILURE_KEY, "", cause)
            time.sleep(3 * _POLL_SECONDS)  # The store ends with rank 0, so the others need a moment to read it.

    def close(self) -> None:
        self._closed.set()
        self._listener.join()
        dist.destroy_process_group(self._control)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._closed.wait(_POLL_SECONDS):
                if self._store.check([_FAILURE_KEY]):
                    self._failure = self._store.get(_FAILURE_KEY).decode()
                    self._watchdog.must_end_soon(self._failure)
                    return

    def _tell_all(self, value: object) -> None:
        for rank in range(1, self.size):
            self._send(rank, value)

    def _send(self, rank: int, value: object) -> None:
        with self._waiting(f"rank {rank} of this peer", f"rank {rank}"):
            dist.send_object_list([value], rank, self._control)

    def _receive(self, rank: int) -> Any:
        box = [None]
        with self._waiting(f"rank {rank} of this peer", f"rank {rank}"):
            dist.recv_object_list(box, rank, self._control)
        return box[0]

    @contextlib.contextmanager
    def _waiting(self, what: str, who: str) -> Iterator[None]:
        if self._failure:
            raise SwarmError(self._failure)
        with self._watchdog.waiting(what, _STUCK_ADVICE):
            try:
                yield
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._listener.join(3 * _POLL_SECONDS)
                gone = (
                    f"This peer has lost {who}, which gave no cause. The system may have killed it for lack of memory."
                )
                raise SwarmError(self._failure or gone) from error
