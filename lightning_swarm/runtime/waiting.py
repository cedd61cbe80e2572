"""How training waits for the swarm: with a deadline, with an explanation, and open to interruption."""

import faulthandler
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from lightning_swarm.errors import SwarmTimeoutError, log

EXPLAIN_AFTER_SECONDS = 5.0
REPEAT_SECONDS = 60.0
_POLL_SECONDS = 0.1
_SHOW_AFTER_SECONDS = 0.3


@dataclass(frozen=True)
class Reason:
    """What a wait is for, and what the user can do about it."""

    what: str
    advice: str
    progress: float = 0.0
    """When bytes last moved for it. A transfer that moves is not cut."""


def explain(reason: Reason, waited: float) -> None:
    """Log what a long wait is for."""
    log.info(f"Swarm: waiting for {reason.what} ({waited:.0f} s so far).")


def timeout_error(reason: Reason, waited: float, option: str) -> SwarmTimeoutError:
    """Return the error for a wait that has reached the limit in the network option `option`."""
    return SwarmTimeoutError(
        f"Gave up after {waited:.0f} s of waiting for {reason.what}. {reason.advice} "
        f"To wait longer, raise network.{option}. {save_stacks()}"
    )


def save_stacks() -> str:
    """Write every thread's stack to a temporary file, and return a sentence that names it."""
    with tempfile.NamedTemporaryFile("w", prefix="lightning-swarm-stacks-", suffix=".txt", delete=False) as file:
        faulthandler.dump_traceback(file)
    return f"The stack traces of this process are in {file.name}"


class Waiter:
    """Blocks the training thread on a condition, and adds up the time that it waited."""

    def __init__(self, timeout: float, between_polls: Callable[[], None]) -> None:
        self.seconds_waited = 0.0
        self.seconds_in_transfers = 0.0
        """The part of `seconds_waited` in which tensors were on their way."""
        self._timeout = timeout
        self._between_polls = between_polls

    def until(
        self,
        lock: threading.Condition,
        done: Callable[[], bool],
        reason: Callable[[], Reason],
        show: Callable[[], None] | None = None,
    ) -> None:
        """Block until `done` holds, or raise `SwarmTimeoutError` with the `reason`.

        Both are called with the lock held. `between_polls` runs without it and may raise, as does `show`, which is
        called repeatedly during a wait that is long enough to notice.
        """
        started = time.monotonic()
        explain_at, show_at = started + EXPLAIN_AFTER_SECONDS, started + _SHOW_AFTER_SECONDS
        while True:
            with lock:
                if done():
                    break
                asleep_since, in_transfer = time.monotonic(), bool(reason().progress)
                woken = lock.wait(_POLL_SECONDS)
                self.seconds_in_transfers += in_transfer * (time.monotonic() - asleep_since)
                if woken and done():
                    break
                now, why = time.monotonic(), reason()
            self._between_polls()
            if now - max(started, why.progress) > self._timeout:
                raise timeout_error(why, now - started, "wait_timeout")
            if now > explain_at:
                explain_at = now + REPEAT_SECONDS
                explain(why, now - started)
            if show and now > show_at:
                show_at = now + _POLL_SECONDS
                show()
        self.seconds_waited += time.monotonic() - started
