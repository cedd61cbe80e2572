"""How state transfers use the links. `protocol/state_transfer.py` makes their decisions."""

from lightning_swarm.protocol.state_transfer import Snapshot

__all__ = ["CHANNEL", "Snapshot"]

CHANNEL = "state"
