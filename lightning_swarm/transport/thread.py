"""The background thread that runs all network code."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from lightning_swarm.errors import log

T = TypeVar("T")


class NetworkThread:
    """Runs an asyncio loop in a daemon thread, whose tensor arithmetic uses one core."""

    def __init__(self) -> None:
        # Not uvloop, which learns of the daemon's exit through SIGCHLD. Lightning and DataLoader replace that handler.
        self._loop = asyncio.SelectorEventLoop()
        # hivemind leaves failed tasks behind for every peer that vanishes; ours report their own errors.
        self._loop.set_exception_handler(lambda _, context: log.debug("network thread: %s", context))
        self._thread = threading.Thread(target=self._run, name="lightning-swarm", daemon=True)
        self._thread.start()
        callers_threads = torch.get_num_threads()
        self.submit(_compute_on_one_core()).result()
        torch.set_num_threads(callers_threads)  # The last value set is also the one that new threads get.

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        """Start a coroutine on the thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Call a function on the thread."""
        self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        """Cancel all tasks, and wait for the thread to end."""
        self.call_soon(self._loop.stop)
        self._thread.join()

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._cancel_tasks())
        self._loop.close()

    async def _cancel_tasks(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)
        await self._loop.shutdown_asyncgens()
        await self._loop.shutdown_default_executor()


async def _compute_on_one_core() -> None:
    """Limit this thread to one core. Its own pool would spin on training's cores, and slow steps several times."""
    torch.get_num_threads()  # A thread's first call would overwrite the setting.
    torch.set_num_threads(1)
