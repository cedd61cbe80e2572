"""Telling the user what happens to the swarm."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable

from lightning_swarm.errors import log
from lightning_swarm.protocol.messages import Plan, Refusal, RestCause, tag
from lightning_swarm.transport.names import short_name

_REMEMBERED_EVENTS = 20
_REST_CAUSES: dict[RestCause, tuple[str, str]] = {
    "slow link": (
        "its link is far slower than the others'",
        'It would be useful with grad_compression="4bit" or algorithm=DiLoCo() on every peer, or a larger '
        "target_batch_size.",
    ),
    "late": (
        "the others wait longer for it than its batches save them",
        "It would be useful with smaller batches, quicker validation and hooks, or a larger target_batch_size.",
    ),
    "cut off": (
        "its exchanges with another member keep failing",
        "If a firewall or a router keeps other peers from calling it, set client_mode=True.",
    ),
    "bad updates": (
        "its updates keep being refused",
        "Check that it has the same loss, data scaling and code as the others, and sound hardware.",
    ),
}


class EventLog:
    def __init__(self, name: str) -> None:
        self.recent: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED_EVENTS)
        self.refused: dict[str, Counter[str]] = {}
        """By peer and reason."""
        self.departed: deque[str] = deque(maxlen=_REMEMBERED_EVENTS)
        self._name = name
        self._told: set[object] = set()

    def tell(self, text: str, level: int = logging.INFO, *, once_for: object = None) -> None:
        if once_for not in self._told:
            self.recent.append((time.monotonic(), text))
            log.log(level, f"Swarm: {text}")
        if once_for is not None:
            self._told.add(once_for)

    def rested(self, name: str, cause: RestCause) -> None:
        reason, advice = _REST_CAUSES[cause]
        if name == self._name:
            text = f"this peer sits out for a while, and only follows the run, as {reason}. {advice}"
            self.tell(text, logging.WARNING, once_for=(name, cause))
        else:
            self.tell(f"peer {short_name(name)} sits out for a while, as {reason}.", once_for=(name, cause))

    def count_refusals(self, plan: Plan, known: Iterable[str]) -> None:
        names = {tag(name): name for name in known}
        for each, refusal in plan.refused.items():
            self._count(names.get(each, "former"), refusal)

    def _count(self, name: str, refusal: Refusal) -> None:
        self.refused.setdefault(short_name(name), Counter())[refusal] += 1
        whose = "this peer" if name == self._name else f"peer {short_name(name)}"
        text = f"an update of {whose} was left out ({refusal}). strategy.stats counts further ones."
        self.tell(text, logging.WARNING, once_for=(name, refusal))
