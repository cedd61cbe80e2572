"""What a peer says once it is connected."""

import sys

from lightning_swarm.errors import log
from lightning_swarm.runtime.client import SwarmClient
from lightning_swarm.training.diagnostics.terminal import write_above_bars
from lightning_swarm.transport.addresses import is_loopback, is_public
from lightning_swarm.transport.auth.invite import INVITE_VARIABLE
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.names import short_name


def greet(endpoint: Endpoint, swarm: SwarmClient, run_id: str) -> None:
    """Say that this peer has joined or started a swarm, and how others can join."""
    how = "joined a swarm" if len(swarm.members) > 1 else "started a swarm"
    news, addresses = f"Swarm: peer {short_name(swarm.name)} has {how}.", endpoint.useful_addresses
    if endpoint.is_client:
        log.info(f"{news} Others cannot call it, so it takes part as a client.")
    elif endpoint.made_secret:
        log.info(f"{news} {reach_of(addresses)}")
        # Not through the log, which is often kept and shared.
        invite = f"{INVITE_VARIABLE}={endpoint.invite(run_id)}"
        write_above_bars(f"To join, run the same script with this secret invite:\n  {invite}\n", sys.stdout)
    else:
        secret = " the same secret and" * endpoint.has_secret
        log.info(f"{news} Others join by running the same script with{secret}\n  INITIAL_PEERS={','.join(addresses)}")
    if not endpoint.access.is_local and all(map(is_loopback, addresses)):
        log.warning(f"Swarm: this peer's address is of no use to other machines. {reach_of(addresses)}")
    if endpoint.access.open and not endpoint.access.is_local:
        log.warning("Swarm: this swarm is open. Anyone who can reach this peer can read the model and send updates.")


def reach_of(addresses: list[str]) -> str:
    """Say from where these addresses can be reached."""
    if any(map(is_public, addresses)):
        return f"It listens at {addresses[0].rpartition('/p2p/')[0]}."
    if all(map(is_loopback, addresses)):
        return "It has only a loopback address. Connect this machine to a network, or set host_maddrs."
    return (
        f"Its address {addresses[0].rpartition('/p2p/')[0]} works within this network only. For machines elsewhere, "
        "forward a port and set network.announce_maddrs, or run lightning-swarm seed on a public host."
    )
