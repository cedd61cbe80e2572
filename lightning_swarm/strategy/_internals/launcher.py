"""A process group for a peer with one device, as it would have under `strategy="ddp"`."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from lightning_swarm.training.replica.launch import gloo_on_loopback

_INTERFACE = "GLOO_SOCKET_IFNAME"


class SingleProcessLauncher:
    """Runs a call of the Trainer in a process group of one rank.

    A launcher encloses all hooks, also those that follow the strategy's `teardown`.
    """

    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        """Call the function, in the user's process group if there is one."""
        if not dist.is_available() or dist.is_initialized():
            return function(*args, **kwargs)
        with _group_of_one(), _without_sync_dist_advice():
            return function(*args, **kwargs)

    def kill(self, signum: int) -> None:
        """Do nothing, as there are no other processes."""


@contextlib.contextmanager
def _group_of_one() -> Iterator[None]:
    """The group is gloo's on every device, as NCCL would take GPU memory and listen beyond loopback."""
    interface, excepthook = os.environ.pop(_INTERFACE, None), sys.excepthook
    try:
        with gloo_on_loopback():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    finally:
        sys.excepthook = excepthook  # torch's own puts "[rank0]:" before each line of a traceback, for good.
        if interface is not None:
            os.environ[_INTERFACE] = interface
    try:
        yield
    finally:  # A group that stayed would be mistaken for its own by a later Trainer with several devices.
        if dist.is_initialized():
            dist.destroy_process_group()


@contextlib.contextmanager
def _without_sync_dist_advice() -> Iterator[None]:
    """Lightning recommends `sync_dist` wherever there is a group. On one rank, it has no effect."""
    warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
