"""The doctor's look at the network. It enters a swarm as a peer does, so what stops a peer has the same words here."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from lightning_swarm.cli.connecting import checking_options, run_to_observe
from lightning_swarm.cli.findings import Finding
from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.runtime.observer import Observer
from lightning_swarm.transport.addresses import LOOPBACK, is_loopback, is_public, place_of
from lightning_swarm.transport.auth.access import Access, NoSecretError, choose_access
from lightning_swarm.transport.endpoint import RECORD_SECONDS, Endpoint
from lightning_swarm.transport.engine import NETWORK_ERRORS
from lightning_swarm.transport.frames import BadFrameError
from lightning_swarm.transport.names import short_name
from lightning_swarm.transport.reception import CallBack
from lightning_swarm.transport.seed import running

SLOW_MBIT = 100
_MEASURE_SECONDS = 2.0
_RUN_PATIENCE = 3.0
# A member sends up to twice its gradient in a step: here of 10 million values in fp32.
_EXAMPLE_BYTES = 2 * 4 * 10**7


def check_network(
    address: list[str],
    run_id: str | None,
    host_maddrs: str | None,
    secret_file: str | None,
    open: bool,
    connect_timeout: float,
) -> Iterator[Finding]:
    """Yield findings on the daemon, the initial peers, reachability, the clock, the link and the run."""
    yield (daemon := _check_daemon())
    if daemon.verdict == "FAIL":
        return
    try:
        with checking_options():
            try:
                access = choose_access(host_maddrs, address, only_given=True, secret_file=secret_file, open=open)
            except NoSecretError as error:
                yield Finding("secret", "FAIL", str(error))
                access = choose_access(host_maddrs, address, only_given=True, open=True)  # It may be dead besides.
        with running(replace(access, client_mode=False), connect_timeout) as (endpoint, thread):
            if not endpoint.hosts:
                yield _check_own_address(endpoint)
                return
            yield from thread.submit(_check_hosts(endpoint, connect_timeout)).result()
            if endpoint.call_back:
                yield from thread.submit(_check_link(endpoint)).result()
                yield thread.submit(_check_run(Observer(endpoint, run_to_observe(run_id), _RUN_PATIENCE))).result()
    except SwarmError as error:
        yield Finding("address", "FAIL", str(error))


def _check_daemon() -> Finding:
    try:
        with running(Access(host_maddrs=[LOOPBACK])):
            return Finding("daemon", "ok", "hivemind's network daemon (p2pd) starts")
    except (SwarmError, *NETWORK_ERRORS) as error:
        return Finding(
            "daemon",
            "FAIL",
            f"hivemind's network daemon (p2pd) does not start on loopback ({printable(error.__context__ or error)}). "
            "Reinstall it with pip install --force-reinstall --no-deps hivemind, and check that /tmp is writable.",
        )


def _check_own_address(endpoint: Endpoint) -> Finding:
    addresses = endpoint.useful_addresses
    where = f"A first peer would listen at {', '.join(map(place_of, addresses))}"
    more = "To check calls from outside, the clock and the link, give the address or invite of a live peer."
    if all(map(is_loopback, addresses)):
        fix = "Connect this machine to a network, or set host_maddrs."
        return Finding("reachability", "warn", f"{where}, which no other machine can reach. {fix} {more}")
    reach = "" if any(map(is_public, addresses)) else ", which works within this network only"
    return Finding("reachability", "ok", f"{where}{reach}. {more}")


async def _check_hosts(endpoint: Endpoint, timeout: float) -> list[Finding]:
    async def check(host: str) -> Finding:
        addresses = ", ".join(each for each in endpoint.access.initial_peers if each.endswith(host))
        with contextlib.suppress(asyncio.TimeoutError):
            if await asyncio.wait_for(endpoint.try_host(host), timeout):
                return Finding("address", "ok", f"{addresses} answers")
        how = "has another secret" if host in endpoint.refusers else "does not answer"
        return Finding("address", "warn", f"{addresses} {how}. That is harmless while another address works.")

    findings = await asyncio.gather(*map(check, endpoint.hosts))
    if not endpoint.call_back:
        text = "Only a stock DHT node answers. To check more, give the address of a peer or a seed node."
        findings.append(Finding("reachability", "warn", text))
    return findings


async def _check_link(endpoint: Endpoint) -> list[Finding]:
    host = endpoint.called_back_by
    if call_back := await endpoint.request_call_back(host):
        findings = [_reachability(call_back), _clock(time.time() - call_back.wall_time, host)]
        with contextlib.suppress(*NETWORK_ERRORS, BadFrameError):
            return [*findings, _speed(*await endpoint.reception.measure_link(host, _MEASURE_SECONDS), host)]
    text = f"The connection to peer {short_name(host)} broke or stalled. Check that it still runs, and the network."
    return [Finding("link", "FAIL", text)]


def _reachability(call_back: CallBack) -> Finding:
    place = printable(place_of(call_back.address))
    if call_back.reachable:
        return Finding("reachability", "ok", f"Others can call this machine at {place}")
    others = "The seed node relays between clients." if call_back.relays else "Two clients need a seed node's relay."
    return Finding(
        "reachability",
        "warn",
        f"A call back to {place or 'this machine'} did not arrive, so a peer here takes part as a client. {others} "
        "To be a full member, open or forward a TCP port, and name it in host_maddrs. --port tries one.",
    )


def _clock(ahead: float, host: str) -> Finding:
    side = "ahead of" if ahead > 0 else "behind"
    text = f"{abs(ahead):,.1f} s {side} peer {short_name(host)}'s"
    if abs(ahead) < RECORD_SECONDS:
        return Finding("clock", "ok", text)
    return Finding(
        "clock",
        "FAIL",
        f"This machine's clock is {text}. Beyond {RECORD_SECONDS:g} s, peers cannot find each other in the DHT. "
        "Set both clocks, as with timedatectl set-ntp true.",
    )


def _speed(round_trip: float, bytes_a_second: float, host: str) -> Finding:
    mbit = bytes_a_second * 8e-6
    text = (
        f"{mbit:,.{int(mbit < 100)}f} Mbit/s to peer {short_name(host)} and back, round trip {round_trip * 1e3:.1f} ms"
    )
    if mbit >= SLOW_MBIT:
        return Finding("link", "ok", text)
    return Finding(
        "link",
        "warn",
        f"{text}. Exchanging the gradient of 10 million parameters would take up to "
        f'{_EXAMPLE_BYTES / bytes_a_second:,.0f} s a step. Use grad_compression="4bit", algorithm=DiLoCo(), or a '
        "larger target_batch_size.",
    )


async def _check_run(observer: Observer) -> Finding:
    try:
        overview = await observer.overview()
    except SwarmError as error:
        return Finding("run", "warn", str(error))
    others = [peer for peer in overview.peers if peer.role != "client"]
    answers = await asyncio.gather(*(observer.ask(peer.name) for peer in others))
    text = f"{printable(repr(observer.run_id))} is at step {overview.step:,}, peers: {len(overview.peers)}"
    silent = [
        f"peer {short_name(peer.name)} at {printable(', '.join(map(place_of, peer.addresses)))}"
        for peer, answer in zip(others, answers, strict=True)
        if not answer
    ]
    if not silent:
        return Finding("run", "ok", text)
    fix = "A member must reach all others that are not clients. Check their firewalls and announce_maddrs."
    return Finding("run", "FAIL", f"{text}, but this machine cannot call {'; '.join(silent)}. {fix}")
