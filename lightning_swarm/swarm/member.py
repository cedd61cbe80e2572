"""A member's side of a round: reports to the coordinator, and keeps the history that its plans produce."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_swarm.swarm.history import Entry, History
from lightning_swarm.swarm.messages import (
    WORK,
    Done,
    Halt,
    Head,
    Key,
    Message,
    Pace,
    Plan,
    Position,
    Quota,
    Report,
    Stalled,
    Status,
    View,
)


@dataclass(frozen=True)
class Offer:
    """A member's part in a round. The vector must not change until the round is decided or asks for more."""

    report: Report
    vector: Any = None
    codec: str = "none"


@dataclass(frozen=True)
class StartExchange:
    plan: Plan
    members: list[str]
    offer: Offer


@dataclass(frozen=True)
class AbortExchange:
    pass


class Member:
    def __init__(
        self,
        name: str,
        head: Head,
        tell_leader: Callable[[Message], None],
        act: Callable[[StartExchange | AbortExchange], None],
    ) -> None:
        self.history = History(head)
        self.view: View | None = None
        """None while the group is forming."""
        self.plan: Plan | None = None
        """The plan whose exchange is under way."""
        self.key: Key | None = None
        self.offer: Offer | None = None
        self.quota: Quota | None = None
        self.pace: Pace | None = None
        self.min_peers = 1
        self.downloading = False
        self._name = name
        self._tell_leader = tell_leader
        self._act = act
        self._last_status: Status | None = None

    def wanted(self, key: Key) -> int:
        quota = self.quota
        return quota.samples if quota and key == (quota.step, WORK) else 0

    def reach(self, key: Key, offer: Offer | None) -> None:
        self.key, self.offer = key, offer

    def receive(self, message: Message) -> None:
        match message:
            case Halt(view):
                self.halt()
                self._tell_leader(Position(view, self.history.head, self.history.synced, self.history.held))
            case View():
                self.view = message
                if message.head and self._name in message.outdated:
                    self.history.restart(message.head, synced=False)
            case Quota() if self.view:
                self.quota = message
                if self.key and self.offer and self.wanted(self.key) > self.offer.report.samples:
                    self.offer = None
            case Plan() if self.view:
                self._begin(message, self.view.members)

    def halt(self) -> None:
        if self.plan:
            self._act(AbortExchange())
        self.view = self.plan = self.quota = None

    def exchanged(self, attempt: str, vector: Any) -> None:
        if self.plan and self.plan.attempt == attempt:
            plan, self.plan = self.plan, None
            if plan.head.id != self.history.head.id:
                self.history.append(Entry(plan, vector))
            if self.key and self.key <= plan.head.key:
                self.offer = None
            self._tell_leader(Done(attempt))

    def stalled(self, attempt: str, suspects: list[str]) -> None:
        if self.plan and self.plan.attempt == attempt:
            self._tell_leader(Stalled(attempt, suspects))

    def report_changes(self) -> None:
        if not self.history.synced and not self.plan:
            self.key = self.offer = None
        if self.view is None:
            return
        serial = self.quota.serial if self.quota else 0
        report = self.offer.report if self.offer else None
        needs_room = self.downloading and self.history.fill >= 0.5
        status = Status(
            self.view.id, serial, self.key, report, self.pace, self.history.synced, needs_room, self.min_peers
        )
        if self._is_news(status):
            self._last_status = status
            self._tell_leader(status)

    def _is_news(self, status: Status) -> bool:
        last = self._last_status
        if last is None or (last.view, last.key) != (status.view, status.key):
            return True
        if (last.synced, last.needs_room, last.min_peers) != (status.synced, status.needs_room, status.min_peers):
            return True
        # The coordinator knows that its own quota or plan voids a report.
        answers_quota = self.quota is not None and status.key == (self.quota.step, WORK)
        renewed = answers_quota and last.quota_serial != status.quota_serial
        return status.report is not None and (status.report is not last.report or renewed)

    def _begin(self, plan: Plan, members: list[str]) -> None:
        self.plan = plan
        if plan.report.size and not plan.resend_to:
            self.history.last = None  # Every member has that result by now, and the next one needs its memory.
        if not plan.report.size or members == [self._name]:
            self.exchanged(plan.attempt, None)
        elif plan.resend_to:
            last = self.history.last if self._name in plan.sources else None
            self._act(StartExchange(plan, members, Offer(plan.report, last.vector if last else None)))
        elif self.offer or self._name not in plan.sources:
            self._act(StartExchange(plan, members, self.offer or Offer(plan.report)))
        else:  # This member gave its state up while the plan was on its way.
            self.stalled(plan.attempt, [self._name])
