"""The swarm as the training thread sees it: blocking calls that return the decided rounds in order."""

import concurrent.futures
import contextlib
import enum
import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lightning_swarm.config.protocol import ProtocolConfig
from lightning_swarm.errors import SwarmTimeoutError
from lightning_swarm.protocol.member import Contribution, Member
from lightning_swarm.protocol.messages import WORK, Head, Key, Message, Pace, ReplayRequest, StandingQuota, StateRequest
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.runtime.peer import Peer
from lightning_swarm.runtime.state_transfer import Download, Snapshot, unpack_entries
from lightning_swarm.runtime.waiting import Reason, Waiter
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.names import short_name
from lightning_swarm.transport.stream import BadFrameError
from lightning_swarm.transport.thread import NetworkThread

T = TypeVar("T")
Capture = Callable[[Collection[bytes]], list[np.ndarray]]
"""Copies the training state, less the tensors whose digests it is given."""

_MAX_REPLAY_REQUESTS = 4
# A resting member spends at most a quarter of its time on a donor's link.
_FOLLOW_PAUSE_FACTOR = 3
_MIN_FOLLOW_PAUSE = 0.5


class RoundStatus(enum.Enum):
    MORE = "the round wants more samples"
    CONTRIBUTE = "the round wants this peer's offer"
    SKIPPED = "the swarm went on without such a round"
    UNDECIDED = "the round is still open or under way"
    OUTDATED = "this peer must download the state"


@dataclass(frozen=True)
class Rejection:
    """The round goes on without this peer, whose terms are not these."""

    layout_signature: bytes


class SwarmClient:
    def __init__(self, endpoint: Endpoint, config: ProtocolConfig, check_interrupt: Callable[[], None]) -> None:
        self.capture: Capture | None = None
        """Set only while the training state is the one after the last entry taken."""
        self.finished = False
        """Whether the run has reached its end, so that resting members need this peer's state."""
        self.replays = 0
        self.waiter = Waiter(config.wait_timeout, self._between_polls)
        self._endpoint = endpoint
        self._config = config
        self._check_interrupt = check_interrupt
        self._request_ids = itertools.count()
        self._cleanup = contextlib.ExitStack()
        self._peer: Peer | None = None
        self._follow_at = 0.0
        self._was_resting = False

    def connect(self, run_id: str, spec: Spec, steps: int, samples: int, avoid: Collection[str] = ()) -> None:
        """Become a member, of a swarm without the peers in `avoid`.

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
        round_log = self._member.round_log
        return not round_log.synced and round_log.replay_from is None

    @property
    def has_company(self) -> bool:
        with self.peer.lock:
            return self.peer.node.has_company

    @property
    def applied(self) -> Head:
        return self._member.round_log.applied

    def is_decided(self, key: Key) -> bool:
        """Whether the round `key` has happened already, without this peer."""
        with self.peer.lock:
            return any(entry.key == key for entry in self._member.round_log.backlog)

    def plainly_wants_more(self, key: Key, samples: int) -> bool:
        """A quick look, without the lock, for after each batch. If False, `run_round` has the answer."""
        self._check_interrupt()
        peer, member = self.peer, self._member
        undisturbed = (
            member.round_log.synced and not member.contribution and not peer.uploads.requests and not peer.failure
        )
        return undisturbed and member.wanted(key) > samples

    def run_round(
        self, key: Key, samples: int, pace: Pace | None, contribution: Contribution | None, *, wait: bool = True
    ) -> Entry | Rejection | RoundStatus:
        """Wait until the round `key` is decided, or needs something from this peer, which has `samples` for it.

        An earlier round that merged work is returned first. Other rounds that only others asked for are skipped.
        """
        member, round_log = self._member, self._member.round_log
        first_attempt: float | None = None

        def consider() -> Entry | Rejection | RoundStatus | None:
            nonlocal first_attempt
            open_round = round_log.head.key < key
            must_contribute = open_round and member.wanted(key) <= samples
            if not member.resting and (member.key != key or (must_contribute and not member.contribution)):
                if must_contribute and (contribution is None or (contribution.solo and len(self.members) > 1)):
                    return RoundStatus.CONTRIBUTE
                with self._changing():
                    member.pace = pace or member.pace
                    member.reach(key, contribution if must_contribute else None)
            if entry := self._take(key):
                return entry
            if round_log.head.key >= key:
                return RoundStatus.SKIPPED
            if member.wanted(key) > samples:
                return RoundStatus.MORE
            if member.quota and (member.quota.step, WORK) == key and member.quota.other_signature is not None:
                return Rejection(member.quota.other_signature)
            if member.plan and member.plan.head.key == key:
                first_attempt = first_attempt or time.monotonic()
            _check_limit("averaging_timeout", self._config.averaging_timeout, first_attempt, "The exchange")
            return None if wait else RoundStatus.UNDECIDED

        return self._consult(consider)

    def share(self, step: int, pace: Pace | None, take_before: int) -> StandingQuota | Entry | RoundStatus:
        """For training that overlaps its rounds: this peer's part in a step, or first a round before `take_before`."""
        member, round_log = self._member, self._member.round_log

        def consider() -> StandingQuota | Entry | None:
            if entry := self._take((take_before, -1)):
                return entry
            if round_log.head.steps > step:
                return StandingQuota(0, round_log.head.steps)
            if member.key is None or (member.pace is None and pace):
                with self._changing():
                    member.pace = pace
                    member.reach(member.key or round_log.head.key, member.contribution)
            return None if member.resting else member.share

        return self._consult(consider)

    def give_up_state(self) -> None:
        with self._changing():
            self._member.round_log.give_up()

    def download(self, have: list[bytes]) -> Snapshot | None:
        """Fetch the state that the history goes on from. None if no member has it any longer."""
        member, round_log = self._member, self._member.round_log
        self.give_up_state()

        def ends(download: Download) -> bool:
            if (snapshot := download.snapshot) and member.resting:
                round_log.restart(snapshot.head, synced=True)
            elif snapshot and snapshot.head.index <= round_log.head.index and not round_log.resume_from(snapshot.head):
                download.restart()
            nobody_has_it = member.view is not None and member.view.head is None and not self.peer.node.awaits_reunion
            return round_log.synced or nobody_has_it

        def request(number: int) -> Message:
            return StateRequest(number, 0 if member.resting else round_log.applied.index, have)

        snapshot = self._fetch("the swarm's state", request, ends)
        return snapshot if round_log.synced else None

    def start_over(self, steps: int, samples: int) -> None:
        with self._changing():
            self.peer.node.start_over(steps, samples)

    def serve_state(self) -> None:
        peer = self.peer
        if self.capture is None or not peer.uploads.requests:
            return
        with peer.lock:
            head = self.applied
            due = peer.uploads.take_due(head, time.monotonic()) if self._member.round_log.synced else {}
        if due:
            snapshot = Snapshot(head, self.capture(set.intersection(*(set(request.have) for request in due.values()))))
            for name, request in due.items():
                self._thread.call_soon(partial(peer.upload, name, request.id, snapshot))

    @property
    def _member(self) -> Member:
        return self.peer.node.member

    def _consult(self, consider: Callable[[], T | None]) -> T | RoundStatus:
        """Wait until `consider` has an answer, replaying missed rounds on the way."""
        member, round_log = self._member, self._member.round_log
        outcome: T | None = None

        def decided() -> bool:
            nonlocal outcome
            self._mind_the_rest()
            outcome = consider() if round_log.synced else None
            return outcome is not None or not round_log.synced or member.resting

        self._between_polls()
        while True:
            self.waiter.until(self.peer.lock, decided, self._round_reason)
            if outcome is not None:
                return outcome
            if self.outdated or not self._replay():
                self.give_up_state()
                return RoundStatus.OUTDATED

    def _take(self, key: Key) -> Entry | None:
        round_log = self._member.round_log
        while round_log.backlog and round_log.backlog[0].key <= key:
            entry = round_log.take()
            if entry.key[1] == WORK:
                self.peer.progress.note(entry.plan, time.monotonic())
            if entry.plan.refused:
                self.peer.events.count_refusals(entry.plan, [*self.members, *self.peer.events.departed])
            if entry.key == key or entry.key[1] == WORK:
                return entry
        return None

    def _mind_the_rest(self) -> None:
        if self._was_resting and self._member.view and len(self.members) == 1:
            text = "the others have left while this peer sat out. It goes on from the last step of theirs that it has."
            self.peer.events.tell(text, logging.WARNING)
        if self._member.view:
            self._was_resting = self._member.resting

    def _replay(self) -> bool:
        """Fetch the rounds that this peer has missed. False if it needs the whole state."""
        member, round_log = self._member, self._member.round_log
        following = round_log.synced

        def overtaken() -> bool:
            return following and member.view is not None and not member.resting

        def ends(download: Download) -> bool:
            if download.snapshot and not overtaken():
                with contextlib.suppress(BadFrameError):
                    if round_log.splice(unpack_entries(download.snapshot)):
                        return True
                download.declined += 1
                download.restart()
            if overtaken():
                return True
            if download.declined >= _MAX_REPLAY_REQUESTS or (member.view and not self.peer.donors):
                round_log.give_up()
            return self.outdated

        def request(number: int) -> Message:
            if round_log.replay_from:
                return ReplayRequest(number, round_log.replay_from.id, round_log.applied.id)
            return ReplayRequest(number, round_log.head.id, None)

        self._fetch("the rounds that this peer missed", request, ends)
        if round_log.synced and not following:
            self.replays += 1
            self.peer.events.tell(f"this peer is back, and replays from step {round_log.applied.steps}.")
        return not self.outdated

    def _fetch(self, what: str, request: Callable[[int], Message], ends: Callable[[Download], bool]) -> Snapshot | None:
        peer = self.peer
        started = max(time.monotonic(), self._follow_at * self._member.resting)
        download = Download(peer.send, self._request_ids, self._config.max_bytes, request, started)

        def finished() -> bool:
            _check_limit("load_state_timeout", self._config.load_state_timeout, started, f"The download of {what}")
            return ends(download)

        def reason() -> Reason:
            source = "a member"
            if download.donor:
                source = f"peer {short_name(download.donor)}, {download.received / max(1, download.total):.0%} in"
            return Reason(f"{what} from {source}", "Check that another peer is training.", download.last_progress)

        with self._changing():
            peer.download = download
            peer.tend_download(time.monotonic())
        try:
            self.waiter.until(peer.lock, finished, reason)
        finally:
            with self._changing():
                download.cancel()
                peer.download = None
                peer.tend_download(now := time.monotonic())
        self._follow_at = now + max(_MIN_FOLLOW_PAUSE, _FOLLOW_PAUSE_FACTOR * (now - started))
        return download.snapshot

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
        while self.capture and time.monotonic() < deadline:
            if not (
                peer.uploads.requests or peer.uploads.sending or (self.finished and {*peer.node.resting} - {self.name})
            ):
                break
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
            self._thread.submit(coroutine).result(self._config.shutdown_timeout + 1)


def _check_limit(option: str, limit: float | None, started: float | None, what: str) -> None:
    if limit is not None and started is not None and time.monotonic() - started > limit:
        raise SwarmTimeoutError(
            f"{what} took longer than {option}={limit:g} s. Raise that option, or leave it unset: "
            "by default a transfer is never cut while it moves."
        )
