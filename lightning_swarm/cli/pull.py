"""Saving a live swarm's weights to a file, without the model's code."""

import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from lightning_swarm.cli.connecting import observing
from lightning_swarm.errors import SwarmError, SwarmTimeoutError, printable
from lightning_swarm.files import write_atomically
from lightning_swarm.protocol.state_transfer import Snapshot
from lightning_swarm.runtime.observer import Observer
from lightning_swarm.training.state import serialization
from lightning_swarm.training.state.weights import as_state_dict, blobs_under
from lightning_swarm.transport.names import short_name
from lightning_swarm.transport.thread import NetworkThread

WEIGHTS_FORMAT = 1
_RETRY_SECONDS = 1.0


def pull(output: Path, force: bool, wait: float, **swarm: Any) -> int:
    """Download a swarm's weights to `output`, and return the exit status."""
    path = output.expanduser()
    _check_target(path, force)
    with observing(**swarm) as (observer, thread):
        snapshot = _download(observer, thread, wait)
    state_dict, missing = as_state_dict(_weights_in(snapshot.blobs))
    content = {
        "format": WEIGHTS_FORMAT,
        "run_id": observer.run_id,
        "global_step": snapshot.head.steps,
        "samples": snapshot.head.samples,
        "state_dict": state_dict,
        "pytorch-lightning_version": version("lightning"),  # `load_from_checkpoint` asks for it.
    }
    _save(content, path, force)
    if missing:
        print(f"Left out, as they are neither data nor tensors: {printable(', '.join(missing))}", file=sys.stderr)
    print(f"Saved the weights of step {snapshot.head.steps:,} to {printable(path)} ({path.stat().st_size:,} bytes).")
    return 0


def _download(observer: Observer, thread: NetworkThread, wait: float) -> Snapshot:
    deadline, console = time.monotonic() + wait, Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Looking for the swarm", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, description="Downloading", completed=done, total=total)

        while time.monotonic() < deadline:
            # One that sits out is behind. The coordinator's link is the busiest, and a client needs a relay.
            peers = [peer for peer in thread.submit(observer.overview()).result().peers if not peer.sits_out]
            for peer in sorted(peers, key=lambda peer: ["member", "coordinator", "client"].index(peer.role)):
                bar.reset(task, description=f"Waiting for peer {short_name(peer.name)} to finish a batch")
                if snapshot := thread.submit(observer.download(peer.name, _choose_weights, show)).result():
                    return snapshot
                if time.monotonic() > deadline:
                    break
            time.sleep(_RETRY_SECONDS)
    raise SwarmTimeoutError(
        f"No member handed over the weights within {wait:g} s. Members do that between training batches, and for one "
        "observer at a time. Try again, or raise --wait."
    )


def _weights_in(blobs: list[np.ndarray]) -> Any:
    state = serialization.unflatten(blobs)
    return state.get("weights") if isinstance(state, dict) else None


def _choose_weights(blobs: list[np.ndarray]) -> set[int]:
    """The optimizer's state, which is most of a snapshot, stays where it is."""
    chosen = blobs_under(_weights_in(blobs), blobs)
    size, free = sum(blobs[position].size for position in chosen), psutil.virtual_memory().available
    if size > free:
        raise SwarmError(f"The weights have {size:,} bytes, and only {free:,} bytes of memory are free here.")
    return chosen


def _check_target(path: Path, force: bool) -> None:
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise SwarmError(f"{printable(path.parent)} is not a folder that this user can write to. Choose another.")
    if os.path.exists(path) and not path.is_file():
        raise SwarmError(f"{printable(path)} is not a file. Give a name such as weights.pt.")
    if os.path.lexists(path) and not force:
        raise SwarmError(f"{printable(path)} exists. Choose another name, or add --force to replace it.")


def _save(content: dict[str, Any], path: Path, force: bool) -> None:
    def write(temporary: str | Path) -> None:
        with open(temporary, "wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file)
        _check_target(path, force)  # Again, as the download may have taken long.

    try:
        write_atomically(path, write)
    except SwarmError:
        raise
    except (OSError, RuntimeError) as error:  # torch answers a failed write with an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise SwarmError(f"Cannot write {printable(path)}: {printable(cause)}.") from None
