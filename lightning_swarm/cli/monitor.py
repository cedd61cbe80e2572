"""Following a run from outside: as a live picture in a terminal, or as lines of JSON."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console
from rich.live import Live

from lightning_swarm.cli.connecting import until_stopped, visiting
from lightning_swarm.cli.dashboard import Dashboard
from lightning_swarm.errors import SwarmTimeoutError
from lightning_swarm.swarm.overview import Overview
from lightning_swarm.swarm.visitor import Visitor
from lightning_swarm.transport.thread import NetworkThread

JSON_FORMAT = 1


def monitor(as_json: bool, once: bool, interval: float, **swarm: Any) -> int:
    console = Console()
    with until_stopped(), visiting(**swarm) as (visitor, thread):
        first = thread.submit(visitor.overview()).result()
        run_id, later = visitor.run_id or "", () if once else _follow(visitor, thread, interval)
        if as_json:
            _print_json(run_id, first)
            for overview in later:
                _print_json(run_id, overview)
        elif once or not console.is_interactive:
            console.print(Dashboard(run_id, first))
        else:
            with Live(Dashboard(run_id, first, fit_height=True), console=console, auto_refresh=False) as live:
                for overview in later:
                    live.update(Dashboard(run_id, overview, fit_height=True), refresh=True)
    return 0


def _follow(visitor: Visitor, thread: NetworkThread, interval: float) -> Iterator[Overview]:
    try:
        while True:
            time.sleep(interval)
            yield thread.submit(visitor.overview()).result()
    except SwarmTimeoutError:
        print("No peer answers any longer. The run has ended, or is out of reach.", file=sys.stderr)


def _print_json(run_id: str, overview: Overview) -> None:
    # msgspec writes null for a loss that is not finite, and `json` escapes all that a terminal might act on.
    fields = msgspec.json.decode(msgspec.json.encode(overview))
    print(json.dumps({"format": JSON_FORMAT, "run_id": run_id, **fields}), flush=True)
