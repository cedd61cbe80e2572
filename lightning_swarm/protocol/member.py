"""A member's side of a round: reports to the coordinator, and keeps the history that its plans produce."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_swarm.protocol.messages import (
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
    StandingQuota,
    Status,
    View,
    Waiting,
    tag,
)
from lightning_swarm.protocol.round_log import Entry, RoundLog


@dataclass(frozen=True)
class Contribution:
    """A member's part in a round. The vector must not change until the round is decided or asks for more."""

    report: Report
    vector: Any = None
    """Encoded, if the report names a codec."""
    solo: bool = False
    """Whether the member was alone, and so skipped encoding its vector and taking its norm."""


@dataclass(frozen=True)
class StartExchange:
    """Effect: run this member's part of a plan's all-reduce. Members are given by name, not by tag."""

    attempt: str
    report: Report
    sources: dict[str, float]
    reducers: list[str]
    receivers: list[str]
    vector: Any
    resend: bool = False
    """Whether the one source's vector is the round's encoded result, which is passed on as it is."""


@dataclass(frozen=True)
class AbortExchange:
    """Effect: abandon the all-reduce under way."""


class Member:
    """Follows one coordinator: reports this peer's status to it, and carries out its quotas and plans."""

    def __init__(
        self,
        name: str,
        head: Head,
        tell_coordinator: Callable[[Message], None],
        act: Callable[[StartExchange | AbortExchange], None],
    ) -> None:
        self.round_log = RoundLog(head)
        self.view: View | None = None
        """None while the group is forming."""
        self.plan: Plan | None = None
        """The plan whose exchange is under way."""
        self.key: Key | None = None
        self.contribution: Contribution | None = None
        self.quota: Quota | None = None
        self.standing_quota: StandingQuota | None = None
        self.pace: Pace | None = None
        self.min_peers = 1
        self.downloading = False
        self._name = name
        self._tell_coordinator = tell_coordinator
        self._act = act
        self._last_status: Status | None = None

    @property
    def resting(self) -> bool:
        """Whether this member is excluded from rounds for now."""
        view = self.view  # Read once, as the training thread asks without the lock.
        return view is not None and self._name in view.resting

    def wanted(self, key: Key) -> int:
        """Return the samples that the coordinator has asked for in the round `key`, or 0."""
        quota = self.quota
        return quota.samples if quota and key == (quota.step, WORK) else 0

    def reach(self, key: Key, contribution: Contribution | None) -> None:
        """Record that training has arrived at the round `key`, with its contribution if that is ready."""
        self.key, self.contribution = key, contribution

    def receive(self, message: Message) -> None:
        """Handle a message from the coordinator."""
        match message:
            case Halt(view):
                self.halt()
                self._tell_coordinator(Position(view, self.round_log.head, self.round_log.synced, self.round_log.held))
            case View():
                self.view = message
                if message.head and self._name in message.outdated:
                    self.round_log.fall_behind(message.head)
                if self.contribution and self.contribution.solo and len(message.members) > 1:
                    self.contribution = None
            case StandingQuota():
                self.standing_quota = message
            case Quota() if self.view:
                self.quota = message
                if self.key and self.contribution and self.wanted(self.key) > self.contribution.report.samples:
                    self.contribution = None
            case Plan() if self.view:
                self._begin(message, self.view.active)

    def halt(self) -> None:
        """Abandon the view, and with it the quota and the exchange under way."""
        if self.plan:
            self._act(AbortExchange())
        self.view = self.plan = self.quota = None

    def exchanged(self, attempt: str, vector: Any, leftover: Any = None) -> None:
        """Log the result of a finished exchange, unless that attempt has been abandoned."""
        if self.plan and self.plan.attempt == attempt:
            plan, self.plan = self.plan, None
            if plan.head.id != self.round_log.head.id:
                self.round_log.append(Entry(plan, vector), leftover)
            if self.key and self.key <= plan.head.key:
                self.contribution = None
            self._tell_coordinator(Done(attempt))

    def tell(self, message: Stalled | Waiting) -> None:
        """Pass an exchange's trouble on to the coordinator, unless that attempt has been abandoned."""
        if self.plan and self.plan.attempt == message.attempt:
            self._tell_coordinator(message)

    def report_changes(self, *, holding: bool) -> None:
        """Send a `Status` if anything has changed. `holding` asks that no round be closed."""
        if not self.round_log.synced and not self.plan:
            self.key = self.contribution = self.standing_quota = None
        if self.view is None or self.resting:
            return
        status = Status(
            view=self.view.id,
            quota_serial=self.quota.serial if self.quota else 0,
            key=self.key,
            report=self.contribution.report if self.contribution else None,
            pace=self.pace,
            synced=self.round_log.synced,
            holding=holding or (self.downloading and self.round_log.fill >= 0.5),
            downloading=self.downloading,
            min_peers=self.min_peers,
        )
        if self._is_worth_sending(status):
            self._last_status = status
            self._tell_coordinator(status)

    def _is_worth_sending(self, status: Status) -> bool:
        last = self._last_status
        if last is None or _outline(last) != _outline(status):
            return True
        # The coordinator knows that its own quota or plan voids a report.
        answers_quota = self.quota is not None and status.key == (self.quota.step, WORK)
        renewed = answers_quota and last.quota_serial != status.quota_serial
        return status.report is not None and (status.report is not last.report or renewed)

    def _begin(self, plan: Plan, members: list[str]) -> None:
        self.plan = plan
        if not plan.report.size or (self.contribution and self.contribution.solo):
            self.exchanged(plan.attempt, None)
            return
        names, is_source = {tag(name): name for name in members}, tag(self._name) in plan.sources
        if plan.resend_to:
            vector = self.round_log.last.vector if self.round_log.last and is_source else None
        else:
            vector = self.contribution.vector if self.contribution else None
            self.round_log.make_room()  # Every member has the last result by now, and this one needs memory.
        named = {*plan.sources, *plan.reducers, *plan.resend_to}
        if (is_source and vector is None) or not (named <= names.keys() and plan.sources and plan.reducers):
            self.tell(Stalled(plan.attempt, [self._name]))  # It gave its state up while the plan was on its way.
            return
        sources = {names[each]: norm for each, norm in plan.sources.items()}
        reducers, receivers = [names[each] for each in plan.reducers], [names[each] for each in plan.resend_to]
        resend = bool(plan.resend_to)
        self._act(StartExchange(plan.attempt, plan.report, sources, reducers, receivers or members, vector, resend))


def _outline(status: Status) -> tuple[object, ...]:
    flags = status.synced, status.holding, status.downloading, status.pace is None
    return status.view, status.key, status.min_peers, flags
