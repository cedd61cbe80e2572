"""The swarm as the training thread sees it: blocking calls that return the decided rounds in order."""

import concurrent.futures
import contextlib
import enum
import itertools
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lightning_swarm.errors import SwarmTimeoutError
from lightning_swarm.swarm import transfer
from lightning_swarm.swarm.history import Entry
from lightning_swarm.swarm.member import Member, Offer
from lightning_swarm.swarm.messages import WORK, Head, Key, Pace
from lightning_swarm.swarm.peer import Peer
from lightning_swarm.swarm.rules import Rules
from lightning_swarm.swarm.spec import Spec
from lightning_swarm.swarm.transfer import Download, Snapshot
from lightning_swarm.swarm.waiting import Reason, Waiter
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.links import short_name
from lightning_swarm.transport.thread import NetworkThread

T = TypeVar("T")
Capture = Callable[[Collection[bytes]], list[np.ndarray]]
"""Copies the training state, less the tensors whose digests it is given."""


class Turn(enum.Enum):
    MORE = "the round wants more samples"
    OFFER = "the round wants this peer's offer"
    SKIPPED = "the swarm went on without such a round"
    OUTDATED = "this peer must download the state"


@dataclass(frozen=True)
class Rejection:
    """The round goes on without this peer, whose terms are not these."""

    terms: bytes


class Swarm:
    def __init__(self, endpoint: Endpoint, rules: Rules, check_interrupt: Callable[[], None]) -> None:
        self.capture: Capture | None = None
        """Set only while the training state is the one after the last entry taken."""
        self.waiter = Waiter(rules.wait_timeout, self._between_polls)
        self._endpoint = endpoint
        self._rules = rules
        self._check_interrupt = check_interrupt
        self._request_ids = itertools.count()
        self._cleanup = contextlib.ExitStack()
        self._peer: Peer | None = None

    def connect(self, run_id: str, spec: Spec, steps: int, samples: int, avoid: Collection[str] = ()) -> None:
        """Become a member, of a swarm without the peers in `avoid`.

        `steps` and `samples` say how far this peer's own state has been trained.
        """
        self._thread = NetworkThread()
        self._cleanup.callback(self._thread.stop)
        self._cleanup.callback(lambda: self._finish(self._endpoint.close()))
        reason = Reason("one of initial_peers to answer", "Check the addresses.")
        self._run(self._endpoint.open(self._rules.connect_timeout), reason)

        async def start() -> None:
            peer = self._peer = Peer(self._endpoint, run_id, spec, self._rules, steps, samples, avoid)
            self._cleanup.callback(lambda: self._finish(peer.stop(self._rules.shutdown_timeout)))
            await peer.start()

        reason = Reason("the run's other peers to answer", "Check that they can reach this machine.")
        self._run(start(), reason)
        self._cleanup.callback(self._say_goodbye)
        self.waiter.until(self.peer.lock, lambda: self.peer.node.settled, lambda: reason)
        self._raise_failure()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def connected(self) -> bool:
        """Whether this process is, or has been, a member."""
        return self._peer is not None

    @property
    def peer(self) -> Peer:
        assert self._peer is not None
        return self._peer

    @property
    def name(self) -> str:
        return self.peer.name

    @property
    def members(self) -> list[str]:
        return self.peer.node.members

    @property
    def outdated(self) -> bool:
        """Whether this peer must `download` before it can go on."""
        return not self._member.history.synced

    @property
    def applied(self) -> Head:
        return self._member.history.applied

    def is_decided(self, key: Key) -> bool:
        """Whether the round `key` has happened already, without this peer."""
        with self.peer.lock:
            return any(entry.key == key for entry in self._member.history.backlog)

    def plainly_wants_more(self, key: Key, samples: int) -> bool:
        """A quick look, without the lock, for after each batch. If False, `take_part` has the answer."""
        self._check_interrupt()
        peer, member = self.peer, self._member
        undisturbed = member.history.synced and not member.offer and not peer.uploads.requests and not peer.failure
        return undisturbed and member.wanted(key) > samples

    def take_part(self, key: Key, samples: int, pace: Pace | None, offer: Offer | None) -> Entry | Rejection | Turn:
        """Wait until the round `key` is decided, or needs something from this peer, which has `samples` for it.

        Earlier rounds, which only other peers asked for, are skipped.
        """
        self._between_polls()
        member, history = self._member, self._member.history
        outcome: Entry | Rejection | Turn | None = None
        first_attempt: float | None = None

        def consider() -> Entry | Rejection | Turn | None:
            nonlocal first_attempt
            if not history.synced:
                return Turn.OUTDATED
            open_round = history.head.key < key
            must_offer = open_round and member.wanted(key) <= samples
            if member.key != key or (must_offer and not member.offer):
                if must_offer and offer is None:
                    return Turn.OFFER
                with self._changing():
                    member.pace = pace
                    member.reach(key, offer if must_offer else None)
            while history.backlog and history.backlog[0].key <= key:
                if (entry := history.take()).key == key:
                    return entry
            if history.head.key >= key:
                return Turn.SKIPPED
            if member.wanted(key) > samples:
                return Turn.MORE
            if member.quota and (member.quota.step, WORK) == key and member.quota.other_terms is not None:
                return Rejection(member.quota.other_terms)
            if member.plan and member.plan.head.key == key:
                first_attempt = first_attempt or time.monotonic()
            _check_limit("averaging_timeout", self._rules.averaging_timeout, first_attempt, "The exchange")
            return None

        def decided() -> bool:
            nonlocal outcome
            outcome = consider()
            return outcome is not None

        self.waiter.until(self.peer.lock, decided, self._round_reason)
        assert outcome is not None
        return outcome

    def give_up_state(self) -> None:
        with self._changing():
            self._member.history.synced = False

    def download(self, max_bytes: int, have: list[bytes]) -> Snapshot | None:
        """Fetch the state that the history goes on from. None if no member has it any longer."""
        peer, history, started = self.peer, self._member.history, time.monotonic()
        download = Download(peer.send, self._request_ids, max_bytes, have)

        def finished() -> bool:
            _check_limit("load_state_timeout", self._rules.load_state_timeout, started, "The download of the state")
            if download.snapshot and download.snapshot.head.index <= history.head.index:
                if history.resume_from(download.snapshot.head):
                    return True
                download.restart()
            view = self._member.view
            return view is not None and view.head is None

        def reason() -> Reason:
            what = "a member to send the swarm's state"
            if download.donor:
                what = f"the state from peer {short_name(download.donor)}, {download.received / download.total:.0%} in"
            return Reason(what, "Check that another peer is training.", download.last_progress)

        with self._changing():
            peer.download = download
            peer.tend_download(started)
        try:
            self.waiter.until(peer.lock, finished, reason)
        finally:
            with self._changing():
                download.cancel()
                peer.download = None
                peer.tend_download(started)
        return download.snapshot if history.synced else None

    def start_over(self, steps: int, samples: int) -> None:
        with self._changing():
            self.peer.node.start_over(steps, samples)

    def serve_state(self) -> None:
        peer = self.peer
        if self.capture is None or not peer.uploads.requests:
            return
        with peer.lock:
            head = self.applied
            due = {} if self.outdated else peer.uploads.take_due(head)
        if due:
            snapshot = Snapshot(head, self.capture(set.intersection(*(set(request.have) for request in due.values()))))
            for name, request in due.items():
                frames = peer.uploads.frames(name, request.id, snapshot)
                self._thread.call_soon(partial(peer.links.send, name, transfer.CHANNEL, frames))

    @property
    def _member(self) -> Member:
        return self.peer.node.member

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self.peer.lock:
            yield
            self.peer.node.update(time.monotonic())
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

    def _round_reason(self) -> Reason:
        member, members = self._member, self.members
        if member.plan:
            what = f"the exchange with {len(members) - 1} other peers"
            return Reason(what, "Check the links between the peers.", self.peer.exchanges.last_progress)
        if member.view is None:
            return Reason(f"the group to form around peer {short_name(self.peer.node.leader)}", "Check its link.")
        if len(members) < member.min_peers:
            whom = "min_peers" if len(members) < self._rules.min_peers else "the peers that were launched together"
            return Reason(
                f"{whom}: {len(members)} of {member.min_peers} peers are here",
                f"Start more peers with initial_peers={self._endpoint.addresses}, or lower min_peers.",
            )
        others = ", ".join(short_name(name) for name in members[:8] if name != self.name)
        return Reason(f"other peers ({others}) to finish their part, or for their min_peers", "Check their logs.")

    def _say_goodbye(self) -> None:
        peer, deadline = self.peer, time.monotonic() + self._rules.shutdown_timeout
        # The last state may be the only chance of a peer that joined just now.
        while self.capture and (peer.uploads.requests or peer.uploads.sending) and time.monotonic() < deadline:
            self.serve_state()
            time.sleep(0.01)
        with self._changing():
            peer.node.leave()
        with peer.lock:
            peer.lock.wait_for(lambda: peer.node.released or peer.failure, deadline - time.monotonic())

    def _run(self, coroutine: Coroutine[Any, Any, T], reason: Reason) -> T:
        future, lock = self._thread.submit(coroutine), threading.Condition()

        def wake(_: object) -> None:
            with lock:
                lock.notify()

        future.add_done_callback(wake)
        try:
            self.waiter.until(lock, future.done, lambda: reason)
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def _finish(self, coroutine: Coroutine[Any, Any, None]) -> None:
        with contextlib.suppress(concurrent.futures.TimeoutError):
            self._thread.submit(coroutine).result(self._rules.shutdown_timeout + 1)


def _check_limit(option: str, limit: float | None, started: float | None, what: str) -> None:
    if limit is not None and started is not None and time.monotonic() - started > limit:
        raise SwarmTimeoutError(
            f"{what} took longer than {option}={limit:g} s. Raise that option, or leave it unset: "
            "by default a transfer is never cut while it moves."
        )
