"""Following a run from outside: as a live picture in a terminal, or as lines of JSON."""

import itertools
import json
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
from rich.console import Console
from rich.live import Live

from lightning_swarm.cli.connecting import observing, until_stopped
from lightning_swarm.cli.dashboard import Dashboard
from lightning_swarm.errors import SwarmTimeoutError
from lightning_swarm.runtime.observer import Observer
from lightning_swarm.telemetry.status import Overview
from lightning_swarm.transport.thread import NetworkThread

JSON_FORMAT = 1
_LATE_SECONDS = 3.0


def monitor(as_json: bool, once: bool, interval: float, **swarm: Any) -> int:
    """Show a run until it ends or the user stops, or only once. `swarm` has the arguments of `observing`."""
    console = Console()
    with until_stopped(), observing(**swarm) as (observer, thread):
        first = thread.submit(observer.overview()).result()
        run_id, later = observer.run_id or "", () if once else _follow(observer, thread, interval)
        try:
            if as_json:
                for overview in itertools.chain([first], later):
                    _print_json(run_id, overview)
            elif console.is_interactive and not once:
                _show_live(console, Dashboard(run_id, first), later, interval)
            else:
                console.print(Dashboard(run_id, first))
        except SwarmTimeoutError:
            print("No peer answers any longer. The run has ended, or is out of reach.", file=sys.stderr)
    return 0


def _follow(observer: Observer, thread: NetworkThread, interval: float) -> Iterator[Overview]:
    while True:
        time.sleep(interval)
        yield thread.submit(observer.overview()).result()


def _show_live(console: Console, picture: Dashboard, later: Iterable[Overview], interval: float) -> None:
    """On the terminal's second screen, which survives resizing. The last picture stays on the first."""
    shown = time.monotonic()

    def draw() -> Dashboard:
        silence = time.monotonic() - shown
        return replace(picture, fit_height=True, silence=silence if silence > interval + _LATE_SECONDS else 0.0)

    try:
        with Live(get_renderable=draw, console=console, screen=True, refresh_per_second=2):
            for overview in later:
                picture, shown = replace(picture, overview=overview), time.monotonic()
    finally:
        console.print(picture)


def _print_json(run_id: str, overview: Overview) -> None:
    # msgspec writes null for a loss that is not finite, and `json` escapes all that a terminal might act on.
    fields = msgspec.json.decode(msgspec.json.encode(overview))
    print(json.dumps({"format": JSON_FORMAT, "run_id": run_id, **fields}), flush=True)
