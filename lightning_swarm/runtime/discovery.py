"""Finding a run's other peers, from the initial peers and in the DHT. Neither is ever on the path of a step."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import msgspec

from lightning_swarm.errors import log, printable
from lightning_swarm.transport.endpoint import RECORD_SECONDS, Endpoint, first_true
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.names import identity_of, is_client, is_name
from lightning_swarm.transport.reception import MAX_GUESTS, Card, Guests
from lightning_swarm.transport.stream import BadFrameError

_MAX_LOOK_INTERVAL = 10.0
# An initial peer that knows the run has named its members, and the DHT could only add stragglers.
_SECOND_OPINION_SECONDS = 0.5


class Directory:
    def __init__(self, endpoint: Endpoint, run_id: str, card: Card | None) -> None:
        """Without a card, this peer only looks."""
        self._endpoint = endpoint
        self._run_id = ascii(run_id)
        self._card = card

    async def enter(self) -> list[str]:
        """Signing in before looking means that of two peers that start together, at least one finds the other."""
        in_dht = asyncio.create_task(self._publish_and_look())
        guests = await self._sign_in(self._card)
        await asyncio.wait([in_dht], timeout=_SECOND_OPINION_SECONDS if guests else None)
        peers = self._note([*(guests.cards if guests else ()), *(in_dht.result() if in_dht.done() else ())])
        if guests and not peers and (others := [each for each in guests.run_ids if each != self._run_id]):
            log.warning(
                f"Swarm: an initial peer has run_id={printable(others[0])}, and this peer has "
                f"run_id={printable(self._run_id)}, so they train apart. Use one run_id to join it."
            )
        # A client that is in a group with a reachable peer is met there. Calling it may take long to fail.
        return [name for name in peers if not is_client(name)] or peers

    async def watch(self, wanted: Callable[[], bool]) -> AsyncIterator[list[str]]:
        interval, published = 0.5, time.monotonic()
        while True:
            await asyncio.sleep(interval)
            interval = min(2 * interval, _MAX_LOOK_INTERVAL)
            if time.monotonic() - published > RECORD_SECONDS / 10:
                published = time.monotonic()
                await self._endpoint.greet()
                await asyncio.gather(self._sign_in(self._card), self._publish(self._card))
            if wanted():
                yield await self.find()

    async def find(self) -> list[str]:
        guests, found = await asyncio.gather(self._sign_in(self._card), self._look())
        return self._note([*(guests.cards if guests else ()), *found])

    async def introductions(self) -> list[str]:
        """Those whom an initial peer names. That is quicker than `find`, which may wait for departed peers."""
        guests = await self._sign_in(self._card)
        return self._note(guests.cards if guests else [])

    async def runs(self) -> list[str]:
        """The run ids that an initial peer knows of."""
        guests = await self._sign_in(self._card)
        # They travel as `ascii` writes them.
        return [each[1:-1].encode().decode("unicode_escape", "replace") for each in (guests.run_ids if guests else ())]

    async def withdraw(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(self._publish(None), self._sign_in(None)), 0.5)

    async def _sign_in(self, card: Card | None) -> Guests | None:
        async def at(host: str) -> Guests | None:
            with contextlib.suppress(*NETWORK_ERRORS, BadFrameError):
                return await self._endpoint.reception.sign_in(host, self._run_id, card)
            return None

        return await first_true(map(at, self._endpoint.hosts))

    async def _publish(self, card: Card | None) -> None:
        await self._endpoint.publish(self._run_id, msgspec.to_builtins(card))

    async def _look(self) -> list[Card]:
        cards = []
        for value in (await self._endpoint.look_up(self._run_id))[-MAX_GUESTS:]:
            with contextlib.suppress(msgspec.ValidationError):
                cards.append(msgspec.convert(value, Card))
        return cards

    async def _publish_and_look(self) -> list[Card]:
        if self._card:
            await self._publish(self._card)
        return await self._look()

    def _note(self, cards: list[Card]) -> list[str]:
        cards = [card for card in cards if is_name(card.name) and identity_of(card.name) != self._endpoint.identity]
        for card in cards:
            self._endpoint.gate.note(identity_of(card.name), card.addresses)
        return sorted({card.name for card in cards})
