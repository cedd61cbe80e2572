"""Endpoints without a model, for seed nodes and observers."""

import contextlib
from collections.abc import Iterator

from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.auth.access import Access
from lightning_swarm.transport.auth.identity import Identity
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.thread import NetworkThread


@contextlib.contextmanager
def running(access: Access, timeout: float = 30.0) -> Iterator[tuple[Endpoint, NetworkThread]]:
    """Open an endpoint on a network thread of its own, and close both afterwards."""
    thread, endpoint = NetworkThread(), Endpoint(access, Identity())
    opening = thread.submit(endpoint.open(timeout))
    try:
        opening.result()
        yield endpoint, thread
    finally:
        opening.cancel()
        thread.submit(endpoint.close()).result()
        thread.stop()


@contextlib.contextmanager
def seed_node() -> Iterator[list[str]]:
    """Run a meeting point on loopback, and give its addresses."""
    with running(Access(host_maddrs=[LOOPBACK])) as (endpoint, _):
        yield endpoint.addresses
