"""A meeting point without a model."""

import contextlib
from collections.abc import Iterator

from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.endpoint import Endpoint, Identity
from lightning_swarm.transport.thread import NetworkThread


@contextlib.contextmanager
def seed_node(host_maddr: str = LOOPBACK) -> Iterator[list[str]]:
    """Run a DHT node, and give its addresses."""
    thread, endpoint = NetworkThread(), Endpoint([host_maddr], [], Identity())
    try:
        thread.submit(endpoint.open(timeout=0)).result()
        yield endpoint.addresses
    finally:
        thread.submit(endpoint.close()).result()
        thread.stop()
