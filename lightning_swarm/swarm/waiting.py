"""The one way in which training waits: with a deadline, with an explanation, and open to interruption."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from lightning_swarm.errors import SwarmTimeoutError, log

EXPLAIN_AFTER_SECONDS = 5.0
_REPEAT_SECONDS = 60.0
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Reason:
    what: str
    advice: str
    progress: float = 0.0
    """When bytes last moved for it. A transfer that moves is not cut."""


class Waiter:
    def __init__(self, timeout: float, between_polls: Callable[[], None]) -> None:
        self.seconds_waited = 0.0
        self._timeout = timeout
        self._between_polls = between_polls

    def until(self, lock: threading.Condition, done: Callable[[], bool], reason: Callable[[], Reason]) -> None:
        """Call `done` and `reason` with the lock held. `between_polls` runs without it, and may raise."""
        started = time.monotonic()
        explain_at = started + EXPLAIN_AFTER_SECONDS
        while True:
            with lock:
                if done() or (lock.wait(_POLL_SECONDS) and done()):
                    break
                now, why = time.monotonic(), reason()
            self._between_polls()
            if now - max(started, why.progress) > self._timeout:
                raise SwarmTimeoutError(
                    f"Gave up after {now - started:.0f} s of waiting for {why.what}. {why.advice} "
                    "To wait longer, raise network.wait_timeout."
                )
            if now > explain_at:
                explain_at = now + _REPEAT_SECONDS
                log.info(f"Swarm: waiting for {why.what} ({now - started:.0f} s so far).")
        self.seconds_waited += time.monotonic() - started
