"""Every use of Lightning's private names. tests/test_clock.py and its neighbours pin down what each relies on."""

from lightning_swarm.strategy._internals.logged import LoggedValues
from lightning_swarm.strategy._internals.loggers import claim_log_folder
from lightning_swarm.strategy._internals.loops import Loops

__all__ = ["LoggedValues", "Loops", "claim_log_folder"]
