"""Explanations and deadlines for waits that cannot be polled, such as a data loader's or a collective's."""

import os
import signal
import threading
import time
from types import TracebackType

from lightning_swarm.errors import SwarmTimeoutError, log
from lightning_swarm.runtime import waiting
from lightning_swarm.runtime.waiting import Reason

# A thread that is blocked in native code cannot be interrupted. After this long, the process is ended instead.
GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.25


class Phase:
    """A context manager around one blocking call that the watchdog times. Raises if it has timed out."""

    def __init__(self, watchdog: "Watchdog", reason: Reason, timeout: float, option: str) -> None:
        self.reason, self.timeout, self.option = reason, timeout, option
        self.started = 0.0
        self.error: SwarmTimeoutError | None = None
        self._watchdog = watchdog

    def __enter__(self) -> None:
        self.started = time.monotonic()
        self._outer, self._watchdog.phase = self._watchdog.phase, self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._watchdog.phase = self._outer
        if self.error:
            raise self.error from None


class Watchdog:
    """A thread that explains its creator's long waits, and interrupts or ends the process at their deadlines."""

    def __init__(self, timeout: float) -> None:
        self.phase: Phase | None = None
        self._timeout = timeout
        self._watched = threading.current_thread()
        self._explained: dict[str, float] = {}
        self._forced_exit: tuple[float, str] | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-swarm watchdog", daemon=True)
        self._thread.start()

    def waiting(self, what: str, advice: str, timeout: float | None = None, option: str = "wait_timeout") -> Phase:
        """Return a context manager for a wait for `what`. `option` names the setting behind its timeout."""
        return Phase(self, Reason(what, advice), timeout or self._timeout, option)

    def must_end_soon(self, cause: str) -> None:
        """End the process after `GRACE_SECONDS`, unless `reprieve` or `stop` is called first."""
        self._forced_exit = self._forced_exit or (time.monotonic() + GRACE_SECONDS, cause)

    def reprieve(self) -> None:
        """Call off the forced exit, as the watched thread has got the error and is handling it."""
        self._forced_exit = (float("inf"), "")

    def stop(self) -> None:
        """End the watchdog's thread."""
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            now, phase, forced_exit = time.monotonic(), self.phase, self._forced_exit
            if forced_exit and now > forced_exit[0]:
                log.error(
                    f"Swarm: ending this process, which does not respond. {forced_exit[1]} {waiting.save_stacks()}"
                )
                os._exit(1)
            if phase is None or phase.error:
                continue
            waited, what = now - phase.started, phase.reason.what
            if waited > phase.timeout:
                phase.error = waiting.timeout_error(phase.reason, waited, phase.option)
                self.must_end_soon(str(phase.error))
                if self._watched is threading.main_thread() and self._watched.ident:
                    signal.pthread_kill(self._watched.ident, signal.SIGINT)
            elif waited > waiting.EXPLAIN_AFTER_SECONDS and now >= self._explained.get(what, now):
                self._explained[what] = now + waiting.REPEAT_SECONDS
                waiting.explain(phase.reason, waited)
