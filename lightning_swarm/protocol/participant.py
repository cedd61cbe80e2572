"""Training's side of the protocol: when to contribute, which round to apply next, and how to catch up.

A call that may have to wait is a generator. It yields each `Wait`, and its driver resumes it once `Wait.done` holds.
`SwarmClient` drives it with a lock and a real clock, and the tests' simulator with a simulated one. Messages to send
are left in the node's outbox.
"""

import contextlib
import enum
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lightning_swarm.errors import SwarmTimeoutError
from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import (
    WORK,
    Key,
    Message,
    Pace,
    Plan,
    ReplayRequest,
    Report,
    StandingQuota,
    StateRequest,
)
from lightning_swarm.protocol.node import Node
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.state_transfer import Download, Snapshot, unpack_entries
from lightning_swarm.transport.frames import BadFrameError

_MAX_REPLAY_REQUESTS = 4
# A resting member spends at most a quarter of its time on a donor's link.
_FOLLOW_PAUSE_FACTOR = 3
_MIN_FOLLOW_PAUSE = 0.5


class RoundStatus(enum.Enum):
    """Why a call returned without a decided round."""

    MORE = "the round wants more samples"
    CONTRIBUTE = "the round wants this peer's contribution"
    SKIPPED = "the swarm went on without such a round"
    UNDECIDED = "the round is still open or under way"
    OUTDATED = "this peer must download the state"


@dataclass(frozen=True)
class Rejection:
    """The round goes on without this peer, whose parameter layout differs from the swarm's."""

    layout_signature: bytes
    """The swarm's."""


@dataclass(frozen=True)
class Wait:
    """A condition that a call waits for. `done` may change the node, so it needs the same lock as the call."""

    done: Callable[[], bool]
    fetching: str | None = None
    """What is being downloaded, in words. None in a wait for a round."""


T = TypeVar("T")
Call = Generator[Wait, None, T]


class Listener(Protocol):
    """Learns what a `Participant` does, for telemetry."""

    def on_round_taken(self, plan: Plan, now: float) -> None:
        """Training has reached this decided round."""

    def on_replay(self, step: int) -> None:
        """This peer has fetched the rounds that it missed, from `step` on."""

    def on_left_alone(self) -> None:
        """All other members have left while this peer was resting."""


class Participant:
    """Answers the training loop's questions about rounds, and replays or downloads when this peer falls behind.

    `result_bytes` gives the size of a round's encoded result, against which replayed rounds are checked.
    """

    def __init__(
        self,
        node: Node,
        config: ProtocolConfig,
        clock: Callable[[], float],
        result_bytes: Callable[[Report], int],
        listener: Listener,
    ) -> None:
        self.replays = 0
        self._node = node
        self._member = node.member
        self._log = node.member.round_log
        self._config = config
        self._clock = clock
        self._result_bytes = result_bytes
        self._listener = listener
        self._follow_at = 0.0
        self._was_resting = False

    @property
    def outdated(self) -> bool:
        """Whether this peer must `download` before it can go on."""
        return not self._log.synced and self._log.replay_from is None

    def wants_more(self, key: Key, samples: int) -> bool:
        """Return True if the round needs another batch and nothing else needs attention. Changes nothing."""
        undisturbed = self._log.synced and not self._member.contribution and not self._node.transfers.uploads.requests
        return undisturbed and self._member.wanted(key) > samples

    def run_round(
        self, key: Key, samples: int, pace: Pace | None, contribution: Contribution | None, *, wait: bool = True
    ) -> Call[Entry | Rejection | RoundStatus]:
        """Wait until the round `key` is decided, or needs something from this peer, which has `samples` for it.

        An earlier round that merged work is returned first. Other rounds that only others asked for are skipped.
        """
        member, log = self._member, self._log
        first_attempt: float | None = None

        def decide() -> Entry | Rejection | RoundStatus | None:
            nonlocal first_attempt
            must_contribute = log.head.key < key and member.wanted(key) <= samples
            if not member.resting and (member.key != key or (must_contribute and not member.contribution)):
                if must_contribute and (contribution is None or (contribution.solo and len(self._node.members) > 1)):
                    return RoundStatus.CONTRIBUTE
                member.pace = pace or member.pace
                member.reach(key, contribution if must_contribute else None)
                self._update()
            if entry := self._take(key):
                return entry
            if log.head.key >= key:
                return RoundStatus.SKIPPED
            if member.wanted(key) > samples:
                return RoundStatus.MORE
            if member.quota and (member.quota.step, WORK) == key and member.quota.other_signature is not None:
                return Rejection(member.quota.other_signature)
            if member.plan and member.plan.head.key == key:
                first_attempt = first_attempt or self._clock()
            self._check_limit("averaging_timeout", self._config.averaging_timeout, first_attempt, "The exchange")
            return None if wait else RoundStatus.UNDECIDED

        return self._until_decided(decide)

    def standing_quota(
        self, step: int, pace: Pace | None, take_before: int
    ) -> Call[StandingQuota | Entry | RoundStatus]:
        """Wait for this peer's quota in an overlapped step. A round before step `take_before` is returned first."""
        member, log = self._member, self._log

        def decide() -> StandingQuota | Entry | None:
            if entry := self._take((take_before, -1)):
                return entry
            if log.head.steps > step:
                return StandingQuota(0, log.head.steps)
            if member.key is None or (member.pace is None and pace):
                member.pace = pace
                member.reach(member.key or log.head.key, member.contribution)
                self._update()
            return None if member.resting else member.standing_quota

        return self._until_decided(decide)

    def give_up_state(self) -> None:
        """Declare this peer's training state unusable, so that it has to `download`."""
        self._log.give_up()
        self._update()

    def start_over(self, steps: int, samples: int) -> None:
        """Begin a new history from this peer's own state, after `download` has found none."""
        self._node.start_over(steps, samples)
        self._update()

    def download(self, have: list[bytes]) -> Call[Snapshot | None]:
        """Fetch the state, less the frozen tensors whose digests are in `have`. None if no member has it any longer."""
        member, log = self._member, self._log
        self.give_up_state()

        def ends(download: Download) -> bool:
            if (snapshot := download.snapshot) and member.resting:
                log.restart(snapshot.head, synced=True)
            elif snapshot and snapshot.head.index <= log.head.index and not log.resume_from(snapshot.head):
                download.restart()
            nobody_has_it = member.view is not None and member.view.head is None and not self._node.awaits_reunion
            return log.synced or nobody_has_it

        def request(number: int) -> Message:
            return StateRequest(number, 0 if member.resting else log.applied.index, have)

        snapshot = yield from self._fetch("the swarm's state", request, ends)
        return snapshot if log.synced else None

    def _until_decided(self, decide: Callable[[], T | None]) -> Call[T | RoundStatus]:
        """Wait until `decide` has an answer, replaying missed rounds on the way."""
        outcome: T | None = None

        def done() -> bool:
            nonlocal outcome
            self._notice_if_left_alone()
            outcome = decide() if self._log.synced else None
            return outcome is not None or not self._log.synced or self._member.resting

        while True:
            yield Wait(done)
            if outcome is not None:
                return outcome
            if self.outdated or not (yield from self._replay()):
                self.give_up_state()
                return RoundStatus.OUTDATED

    def _take(self, key: Key) -> Entry | None:
        """Consume the backlog up to `key`, and stop at the first round that training has to apply."""
        while self._log.backlog and self._log.backlog[0].key <= key:
            entry = self._log.take()
            self._listener.on_round_taken(entry.plan, self._clock())
            if entry.key == key or entry.key[1] == WORK:
                return entry
        return None

    def _notice_if_left_alone(self) -> None:
        if self._member.view:
            if self._was_resting and len(self._node.members) == 1:
                self._listener.on_left_alone()
            self._was_resting = self._member.resting

    def _replay(self) -> Call[bool]:
        """Fetch the rounds that this peer has missed. False if it needs the whole state."""
        member, log = self._member, self._log
        following = log.synced  # A resting member has valid state, and only polls for new rounds.

        def active_again() -> bool:
            return following and member.view is not None and not member.resting

        def ends(download: Download) -> bool:
            if active_again():
                return True
            if download.snapshot:
                with contextlib.suppress(BadFrameError):
                    if log.splice(unpack_entries(download.snapshot, self._result_bytes)):
                        return True
                download.declined += 1
                download.restart()
            if download.declined >= _MAX_REPLAY_REQUESTS or (member.view and not self._node.donors):
                log.give_up()
            return self.outdated

        def request(number: int) -> Message:
            if log.replay_from:
                return ReplayRequest(number, log.replay_from.id, log.applied.id)
            return ReplayRequest(number, log.head.id, None)

        yield from self._fetch("the rounds that this peer missed", request, ends)
        if log.synced and not following:
            self.replays += 1
            self._listener.on_replay(log.applied.steps)
        return not self.outdated

    def _fetch(
        self, what: str, request: Callable[[int], Message], ends: Callable[[Download], bool]
    ) -> Call[Snapshot | None]:
        started = max(self._clock(), self._follow_at * self._member.resting)

        def done() -> bool:
            self._check_limit("load_state_timeout", self._config.load_state_timeout, started, f"The download of {what}")
            return ends(download)

        download = self._node.transfers.start_download(request, started, self._clock())
        self._update()
        try:
            yield Wait(done, what)
        finally:
            self._node.transfers.end_download()
            self._update()
        now = self._clock()
        self._follow_at = now + max(_MIN_FOLLOW_PAUSE, _FOLLOW_PAUSE_FACTOR * (now - started))
        return download.snapshot

    def _update(self) -> None:
        self._node.update(self._clock())

    def _check_limit(self, option: str, limit: float | None, started: float | None, what: str) -> None:
        if limit is not None and started is not None and self._clock() - started > limit:
            raise SwarmTimeoutError(
                f"{what} took longer than {option}={limit:g} s. Raise that option, or leave it unset: "
                "by default a transfer is never cut while it moves."
            )
