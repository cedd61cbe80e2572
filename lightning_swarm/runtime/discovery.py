"""Finding a run's other peers, from the initial peers and in the DHT. Neither is ever on the path of a step."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import msgspec

from lightning_swarm.errors import log, printable
from lightning_swarm.transport.endpoint import RECORD_SECONDS, Endpoint, first_true
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.names import identity_of, is_client, is_name
from lightning_swarm.transport.reception import MAX_LISTED_PEERS, Contact, PeerListing

_MAX_LOOK_INTERVAL = 10.0
# An initial peer that knows the run has named its members, and the DHT could add only a few more.
_DHT_GRACE_SECONDS = 0.5


class Directory:
    """Registers this peer under a run id, and lists the run's other peers. Without a `contact`, it only looks."""

    def __init__(self, endpoint: Endpoint, run_id: str, contact: Contact | None) -> None:
        self._endpoint = endpoint
        self._run_id = ascii(run_id)
        self._contact = contact

    async def enter(self) -> list[str]:
        """Register, and return the peers to greet.

        Registering before looking means that of two peers that start together, at least one finds the other.
        """
        in_dht = asyncio.create_task(self._publish_and_look())
        listing = await self._register(self._contact)
        await asyncio.wait([in_dht], timeout=_DHT_GRACE_SECONDS if listing else None)
        peers = self._note([*(listing.contacts if listing else ()), *(in_dht.result() if in_dht.done() else ())])
        if listing and not peers and (others := [each for each in listing.run_ids if each != self._run_id]):
            log.warning(
                f"Swarm: an initial peer has run_id={printable(others[0])}, and this peer has "
                f"run_id={printable(self._run_id)}, so they train apart. Use one run_id to join it."
            )
        # A client that is in a group with a reachable peer is met there. Calling it may take long to fail.
        return [name for name in peers if not is_client(name)] or peers

    async def watch(self, wanted: Callable[[], bool]) -> AsyncIterator[list[str]]:
        """Keep this peer registered, and yield the run's peers now and then while `wanted` holds."""
        interval, published = 0.5, time.monotonic()
        while True:
            await asyncio.sleep(interval)
            interval = min(2 * interval, _MAX_LOOK_INTERVAL)
            if time.monotonic() - published > RECORD_SECONDS / 10:
                published = time.monotonic()
                await self._endpoint.greet()
                await asyncio.gather(self._register(self._contact), self._publish(self._contact))
            if wanted():
                yield await self.find()

    async def find(self) -> list[str]:
        """Return the peers that an initial peer or the DHT knows of."""
        listing, found = await asyncio.gather(self._register(self._contact), self._look())
        return self._note([*(listing.contacts if listing else ()), *found])

    async def introductions(self) -> list[str]:
        """Return the peers that an initial peer lists. Quicker than `find`, which may wait for departed peers."""
        listing = await self._register(self._contact)
        return self._note(listing.contacts if listing else [])

    async def runs(self) -> list[str]:
        """Return the run ids that an initial peer knows of."""
        listing = await self._register(self._contact)
        # They travel as `ascii` writes them.
        return [
            each[1:-1].encode().decode("unicode_escape", "replace") for each in (listing.run_ids if listing else ())
        ]

    async def withdraw(self) -> None:
        """Remove this peer's registration, as far as half a second allows."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(self._publish(None), self._register(None)), 0.5)

    async def _register(self, contact: Contact | None) -> PeerListing | None:
        async def at(host: str) -> PeerListing | None:
            with contextlib.suppress(*NETWORK_ERRORS, BadFrameError):
                return await self._endpoint.reception.register(host, self._run_id, contact)
            return None

        return await first_true(map(at, self._endpoint.hosts))

    async def _publish(self, contact: Contact | None) -> None:
        await self._endpoint.publish(self._run_id, msgspec.to_builtins(contact))

    async def _look(self) -> list[Contact]:
        contacts = []
        for value in (await self._endpoint.look_up(self._run_id))[-MAX_LISTED_PEERS:]:
            with contextlib.suppress(msgspec.ValidationError):
                contacts.append(msgspec.convert(value, Contact))
        return contacts

    async def _publish_and_look(self) -> list[Contact]:
        if self._contact:
            await self._publish(self._contact)
        return await self._look()

    def _note(self, contacts: list[Contact]) -> list[str]:
        contacts = [
            contact
            for contact in contacts
            if is_name(contact.name) and identity_of(contact.name) != self._endpoint.identity
        ]
        for contact in contacts:
            self._endpoint.gate.note(identity_of(contact.name), contact.addresses)
        return sorted({contact.name for contact in contacts})
