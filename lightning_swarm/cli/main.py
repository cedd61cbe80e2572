"""The command line's arguments."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from lightning_swarm.cli.demo import demo
from lightning_swarm.cli.launch import launch
from lightning_swarm.errors import SwarmError, printable

MAX_LOCAL_PEERS = 64


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-swarm", description="Train one model on many machines.")
    parser.add_argument("--version", action="version", version=version("lightning-swarm"))
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Run several peers of a training script on this machine."
    launcher = commands.add_parser("launch", help=summary, description=summary)
    launcher.add_argument("-n", "--peers", type=_peer_count, default=2, help="how many (default: 2)")
    launcher.add_argument("-m", "--module", action="store_true", help="the script is the name of a module")
    launcher.add_argument("script", help="a script whose Trainer has a SwarmStrategy")
    launcher.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")

    summary = "Train a small CNN on handwritten digits with three local peers, one of which joins late."
    commands.add_parser("demo", help=summary, description=summary)

    given = parser.parse_args(argv)
    try:
        if given.command == "demo":
            return demo()
        if not given.module and not Path(given.script).is_file():
            launcher.error(f"there is no file {printable(repr(given.script))}. For a module, add -m.")
        return launch([*["-m"] * given.module, given.script, *given.arguments], given.peers)
    except SwarmError as error:
        print(f"lightning-swarm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _peer_count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_LOCAL_PEERS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MAX_LOCAL_PEERS}")
    return int(text)
