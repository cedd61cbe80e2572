"""Finding a run's other peers through the DHT, which is never on the path of a step."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator

from lightning_swarm.errors import log, printable
from lightning_swarm.transport.endpoint import RECORD_SECONDS, Endpoint
from lightning_swarm.transport.links import is_name

_MAX_LOOK_INTERVAL = 10.0
_MAX_PEERS = 1024


class Directory:
    def __init__(self, endpoint: Endpoint, run_id: str, name: str) -> None:
        self._endpoint = endpoint
        self._run_id = run_id
        self._key = f"run/{hashlib.sha256(ascii(run_id).encode()).hexdigest()}"
        self._name = name
        self._identity = name.partition("-")[2]

    async def enter(self) -> list[str]:
        """Publishing before looking means that of two peers that start together, at least one finds the other."""
        await self._publish()
        peers = await self._peers()
        if not peers:
            for identity in self._endpoint.initial_identities:
                for run_id in await self._endpoint.look_up(f"peer/{identity}"):
                    if run_id != ascii(self._run_id):
                        log.warning(
                            f"Swarm: an initial peer trains run_id={printable(run_id)}, and this peer has "
                            f"run_id={printable(ascii(self._run_id))}, so they train apart. Use one run_id to join it."
                        )
        return peers

    async def watch(self) -> AsyncIterator[list[str]]:
        interval, published = 0.5, time.monotonic()
        while True:
            await asyncio.sleep(interval)
            interval = min(2 * interval, _MAX_LOOK_INTERVAL)
            if time.monotonic() - published > RECORD_SECONDS / 10:
                published = time.monotonic()
                await self._endpoint.greet_initial_peers()
                await self._publish()
            yield await self._peers()

    async def withdraw(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._endpoint.publish(self._key, self._identity, None), 0.5)

    async def _publish(self) -> None:
        await asyncio.gather(
            self._endpoint.publish(self._key, self._identity, self._name),
            self._endpoint.publish(f"peer/{self._identity}", "run_id", ascii(self._run_id)),
        )

    async def _peers(self) -> list[str]:
        names = await self._endpoint.look_up(self._key)
        return sorted(name for name in names if is_name(name) and not name.endswith(self._identity))[-_MAX_PEERS:]
