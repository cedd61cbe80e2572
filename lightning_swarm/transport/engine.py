"""The one place that imports hivemind, undoing what that import does to the whole process."""

import logging
import multiprocessing
import sys
import warnings
from typing import Any

import torch.multiprocessing

_sharing_strategy = torch.multiprocessing.get_sharing_strategy()
_start_method = multiprocessing.get_start_method(allow_none=True)
_warning_level_name = logging.getLevelName(logging.WARNING)
with warnings.catch_warnings():
    from hivemind.compression import CompressionBase, Float16Compression, NoCompression, ScaledFloat16Compression
    from hivemind.dht.node import DHTNode
    from hivemind.p2p import P2P, P2PDaemonError, P2PHandlerError, PeerID
    from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
    from hivemind.utils import get_dht_time
    from hivemind.utils.multiaddr import Multiaddr
torch.multiprocessing.set_sharing_strategy(_sharing_strategy)
multiprocessing.set_start_method(_start_method, force=True)
logging.addLevelName(logging.WARNING, _warning_level_name)

__all__ = [
    "NETWORK_ERRORS",
    "CompressionBase",
    "DHTNode",
    "Daemon",
    "Float16Compression",
    "Multiaddr",
    "NoCompression",
    "P2PDaemonError",
    "PeerID",
    "ScaledFloat16Compression",
    "get_dht_time",
]

NETWORK_ERRORS = (OSError, EOFError, ControlFailure, P2PDaemonError, P2PHandlerError)

_IN_OWN_SESSION = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


class Daemon(P2P):
    """hivemind's libp2p daemon, kept out of the terminal's process group.

    Ctrl-C would otherwise end it before this peer has said goodbye. It still exits when its parent dies.
    """

    @staticmethod
    def _make_process_args(*args: Any, **kwargs: Any) -> list[str]:
        return [sys.executable, "-ISc", _IN_OWN_SESSION, *P2P._make_process_args(*args, **kwargs)]

    async def connect(self, peer: PeerID, address: Multiaddr) -> None:
        await self._client.connect(peer, [address])

    async def exited(self) -> None:
        await self._child.wait()
