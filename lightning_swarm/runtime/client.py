"""The swarm as the training thread sees it: blocking calls that return the decided rounds in order."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import Head, Key, Pace, StandingQuota
from lightning_swarm.protocol.participant import Call, Rejection, RoundStatus, Wait
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.protocol.state_transfer import Snapshot, Upload
from lightning_swarm.runtime.peer import Peer
from lightning_swarm.runtime.waiting import Reason, Waiter
from lightning_swarm.telemetry.status import ClientStatus
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.names import short_name
from lightning_swarm.transport.thread import NetworkThread

__all__ = ["Capture", "Rejection", "RoundStatus", "SwarmClient"]

T = TypeVar("T")
Capture = Callable[[Collection[bytes]], list[np.ndarray]]
"""Copies the training state, less the tensors whose digests it is given."""


class SwarmClient:
    """Makes the calls of a `Participant` block, with the peer's lock, a deadline and an explanation.

    Use it from one thread. `check_interrupt` is called during every wait, and may raise to end it.
    """

    def __init__(self, endpoint: Endpoint, config: ProtocolConfig, check_interrupt: Callable[[], None]) -> None:
        self._capture: Capture | None = None
        """Set only while the training state is the one after the last entry taken. See `serving`."""
        self._finished = False
        self._waiter = Waiter(config.wait_timeout, self._between_polls)
        self._endpoint = endpoint
        self._config = config
        self._check_interrupt = check_interrupt
        self._cleanup = contextlib.ExitStack()
        self._peer: Peer | None = None

    def connect(self, run_id: str, spec: Spec, steps: int, samples: int, avoid: Collection[str] = ()) -> None:
        """Start the network thread, and become a member of a swarm without the peers in `avoid`.

        `steps` and `samples` say how far this peer's own state has been trained.
        """
        self._thread = NetworkThread()
        self._cleanup.callback(self._thread.stop)
        self._cleanup.callback(lambda: self._finish(self._endpoint.close()))
        reason = Reason("one of initial_peers to answer", "Check the addresses.")
        self._run(self._endpoint.open(self._config.connect_timeout), reason)

        async def start() -> None:
            peer = self._peer = Peer(self._endpoint, run_id, spec, self._config, steps, samples, avoid)
            self._cleanup.callback(lambda: self._finish(peer.stop(self._config.shutdown_timeout)))
            await peer.start()

        reason = Reason("the run's other peers to answer", "Check that they can reach this machine.")
        self._run(start(), reason)
        self._cleanup.callback(self._say_goodbye)
        self._waiter.until(self.peer.lock, lambda: self.peer.node.settled, lambda: reason)
        self._raise_failure()

    def close(self, capture: Capture | None = None, *, finished: bool = False) -> None:
        """Say goodbye and stop the network thread.

        With `capture`, members that have asked for the state get it first. If the run has `finished`, resting members
        are waited for too.
        """
        self._capture, self._finished = capture, finished
        self._cleanup.close()

    @property
    def connected(self) -> bool:
        """Whether this process is, or has been, a member."""
        return self._peer is not None

    @property
    def peer(self) -> Peer:
        """The network thread's side. Exists once `connected`."""
        assert self._peer is not None
        return self._peer

    @property
    def name(self) -> str:
        """This peer's name in the swarm."""
        return self.peer.name

    @property
    def members(self) -> list[str]:
        """The members' names, the coordinator first."""
        return self.peer.node.members

    @property
    def outdated(self) -> bool:
        """Whether this peer must `download` before it can go on."""
        return self.peer.participant.outdated

    @property
    def has_peers(self) -> bool:
        """Whether another peer may want this one's results."""
        with self.peer.lock:
            return self.peer.node.has_peers

    @property
    def applied(self) -> Head:
        """The last round that training has taken."""
        return self.peer.node.member.round_log.applied

    @property
    def status(self) -> ClientStatus:
        """A snapshot for statistics, bars and advice. It takes no lock, so it never waits for the network thread."""
        peer, waiter = self._peer, self._waiter
        if peer is None:
            return ClientStatus(seconds_waited=waiter.seconds_waited)
        member = peer.node.member
        standing, quota = member.standing_quota, member.quota
        return ClientStatus(
            members=tuple(peer.node.members),
            resting=member.resting,
            uploading=bool(peer.uploads.sending),
            quota=round(standing.samples) if standing else quota.samples if quota else 0,
            quota_step=quota.step if quota and not standing else None,
            replays=peer.participant.replays,
            refused_updates={name: dict(counts) for name, counts in peer.events.refused.items()},
            bytes_sent=peer.links.bytes_sent,
            bytes_received=peer.links.bytes_received,
            seconds_waited=waiter.seconds_waited,
            seconds_in_transfers=waiter.seconds_in_transfers,
        )

    def is_decided(self, key: Key) -> bool:
        """Return whether the round `key` has happened already, without this peer."""
        with self.peer.lock:
            return any(entry.key == key for entry in self.peer.node.member.round_log.backlog)

    def wants_more(self, key: Key, samples: int) -> bool:
        """Check, without the lock, whether the round needs another batch. If False, `run_round` has the answer."""
        self._check_interrupt()
        return not self.peer.failure and self.peer.participant.wants_more(key, samples)

    def run_round(
        self, key: Key, samples: int, pace: Pace | None, contribution: Contribution | None, *, wait: bool = True
    ) -> Entry | Rejection | RoundStatus:
        """Wait until the round `key` is decided, or needs something from this peer. See `Participant.run_round`."""
        self._between_polls()
        return self._drive(self.peer.participant.run_round(key, samples, pace, contribution, wait=wait))

    def standing_quota(self, step: int, pace: Pace | None, take_before: int) -> StandingQuota | Entry | RoundStatus:
        """Wait for this peer's quota in an overlapped step. See `Participant.standing_quota`."""
        self._between_polls()
        return self._drive(self.peer.participant.standing_quota(step, pace, take_before))

    def give_up_state(self) -> None:
        """Declare this peer's training state unusable, so that it has to `download`."""
        with self._locked():
            self.peer.participant.give_up_state()

    def download(self, have: list[bytes], on_progress: Callable[[int, int], None] | None = None) -> Snapshot | None:
        """Fetch the state, less the frozen tensors whose digests are in `have`. None if no member has it any longer.

        During a long download, `on_progress` gets the bytes received and the total, on the calling thread.
        """

        def show() -> None:
            if on_progress and (download := self.peer.download) and download.total:
                on_progress(download.received, download.total)

        return self._drive(self.peer.participant.download(have), show if on_progress else None)

    def start_over(self, steps: int, samples: int) -> None:
        """Begin a new history from this peer's own state, after `download` has found none."""
        with self._locked():
            self.peer.participant.start_over(steps, samples)

    @contextlib.contextmanager
    def serving(self, capture: Capture | None) -> Iterator[None]:
        """Let calls in this block give the state to joiners. It must be the one after the last entry taken."""
        self._capture = capture
        try:
            yield
        finally:
            self._capture = None

    def serve_state(self) -> None:
        """Capture one snapshot for all requests that are due, if the state can be captured now."""
        peer = self.peer
        if self._capture is None or not peer.uploads.requests:
            return
        with peer.lock:
            head, due = self.applied, peer.node.transfers.take_due(time.monotonic())
        if due:
            snapshot = Snapshot(head, self._capture(set.intersection(*(set(request.have) for request in due.values()))))
            for name, request in due.items():
                self._thread.call_soon(partial(peer.upload, Upload(name, request.id, snapshot)))

    def _drive(self, call: Call[T], show: Callable[[], None] | None = None) -> T:
        """Run a call to its end. It holds the lock, except while it waits."""

        def done(wait: Wait) -> bool:
            with self._locked():
                return wait.done()

        try:
            while True:
                with self._locked():
                    try:
                        wait = next(call)
                    except StopIteration as end:
                        return end.value
                self._waiter.until(self.peer.lock, partial(done, wait), partial(self._reason, wait), show)
        except BaseException:
            with self._locked():
                call.close()
            raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock, and then have the network thread carry out what the node has queued."""
        with self.peer.lock:
            try:
                yield
            finally:
                if self.peer.node.outbox:
                    self._thread.call_soon(self.peer.flush)

    def _between_polls(self) -> None:
        self._check_interrupt()
        if self._peer:
            self._raise_failure()
            self.serve_state()

    def _raise_failure(self) -> None:
        if self.peer.failure:
            raise self.peer.failure

    def _reason(self, wait: Wait) -> Reason:
        member, members = self.peer.node.member, self.members
        if wait.fetching and (download := self.peer.download):
            source = "a member"
            if download.donor:
                source = f"peer {short_name(download.donor)}, {download.received / max(1, download.total):.0%} in"
            advice = "Check that another peer is training."
            return Reason(f"{wait.fetching} from {source}", advice, download.last_progress)
        if member.plan:
            what = f"the exchange with {len(members) - 1} other peers"
            return Reason(what, "Check the links between the peers.", self.peer.exchanges.last_progress)
        if member.view is None:
            return Reason(f"the group to form around peer {short_name(self.peer.node.coordinator)}", "Check its link.")
        if self.peer.node.awaits_reunion:
            return Reason("the members that this peer has lost, before it goes on without them", "Check its link.")
        if len(members) < member.min_peers:
            whom = "min_peers" if len(members) < self._config.min_peers else "the peers that were launched together"
            return Reason(
                f"{whom}: {len(members)} of {member.min_peers} peers are here",
                f"Start more peers with initial_peers={self._endpoint.useful_addresses}, or lower min_peers.",
            )
        others = ", ".join(short_name(name) for name in members[:8] if name != self.name)
        return Reason(f"other peers ({others}) to finish their part, or for their min_peers", "Check their logs.")

    def _say_goodbye(self) -> None:
        peer, deadline = self.peer, time.monotonic() + self._config.shutdown_timeout
        # The last state may be the only chance of a peer that joined just now.
        while self._capture and time.monotonic() < deadline:
            if not (
                peer.uploads.requests or peer.uploads.sending or (self._finished and {*peer.node.resting} - {self.name})
            ):
                break
            self.serve_state()
            time.sleep(0.01)
        with self._locked():
            peer.node.leave()
            peer.node.update(time.monotonic())
        with peer.lock:
            peer.lock.wait_for(lambda: peer.node.released or peer.failure, deadline - time.monotonic())

    def _run(self, coroutine: Coroutine[Any, Any, T], reason: Reason) -> T:
        future, lock = self._thread.submit(coroutine), threading.Condition()

        def wake(_: object) -> None:
            with lock:
                lock.notify()

        future.add_done_callback(wake)
        try:
            self._waiter.until(lock, future.done, lambda: reason)
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def _finish(self, coroutine: Coroutine[Any, Any, None]) -> None:
        with contextlib.suppress(concurrent.futures.TimeoutError):
            self._thread.submit(coroutine).result(self._config.shutdown_timeout + 1)
