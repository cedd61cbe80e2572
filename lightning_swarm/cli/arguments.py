"""The command line's arguments. Each command is a function of its name, in a module of its name, that takes them."""

import argparse
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lightning_swarm.errors import printable

MAX_LOCAL_PEERS = 64
_SECRETS = (
    "The secret is never an argument, which other users could read. It comes from the variable SWARM_INVITE or "
    "SWARM_SECRET, or from a file."
)


def parse(argv: list[str]) -> dict[str, Any]:
    """Return the command's name under "command", and its arguments. Exits with status 2 if they are wrong."""
    parser = argparse.ArgumentParser(
        prog="lightning-swarm",
        description="Train one model on many machines.",
        epilog="The exit status is 0 for success, 1 for a failure, and 2 for wrong arguments.",
    )
    parser.add_argument("--version", action="version", version=version("lightning-swarm"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog)

    add("demo", "Train a small CNN on handwritten digits with three local peers, one of which joins late.")
    _launch(launch := add("launch", "Run several peers of a training script on this machine."))
    _seed(add("seed", "Run a meeting point and relay, which has no model and keeps its address.", _SECRETS))
    _monitor(add("monitor", "Watch a swarm: its peers, their speeds, the loss and recent events.", _SECRETS))
    _pull(add("pull", "Save a swarm's current weights to a file. This needs none of the model's code.", _SECRETS))
    summary = "Check this machine's installation and devices, and its way to a swarm if an address is known."
    _listening(doctor := add("doctor", summary, _SECRETS))
    _observing(doctor)

    given = vars(parser.parse_args(argv))
    if given["command"] == "launch" and not given["module"] and not Path(given["script"]).is_file():
        launch.error(f"there is no file {printable(repr(given['script']))}. For a module, add -m.")
    return given


def _launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--peers", type=_peer_count, default=2, help="how many (default: 2)")
    parser.add_argument("-m", "--module", action="store_true", help="the script is the name of a module")
    parser.add_argument("script", help="a script whose Trainer has a SwarmStrategy")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def _seed(parser: argparse.ArgumentParser) -> None:
    _listening(parser)
    parser.add_argument(
        "--announce-maddrs", metavar="MADDRS", help="where others reach this machine, if not at its own addresses"
    )
    parser.add_argument(
        "--identity-file",
        type=Path,
        metavar="FILE",
        help="keeps the key, the port and the secret (default: ~/.local/state/lightning-swarm/seed.json)",
    )
    parser.add_argument("--invite-file", type=Path, metavar="FILE", help="write the invite here, and do not print it")
    parser.add_argument("--initial-peers", metavar="ADDRESSES", help="other seed nodes of the same swarm")
    _connecting(parser)


def _monitor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print a line of JSON for each update")
    parser.add_argument("--once", action="store_true", help="show the present state, and end")
    parser.add_argument(
        "--interval", type=_seconds, default=1.0, metavar="SECONDS", help="the time between updates (default: 1)"
    )
    _observing(parser)


def _pull(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, default="weights.pt", metavar="FILE", help="where to save (default: weights.pt)"
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace the file if it exists")
    parser.add_argument(
        "--wait",
        type=_seconds,
        default=600.0,
        metavar="SECONDS",
        help="how long to keep asking members that are busy, as in validation (default: 600)",
    )
    _observing(parser)


def _observing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        nargs="*",
        metavar="ADDRESS",
        help="of any peer or seed node (default: those in SWARM_INVITE and INITIAL_PEERS)",
    )
    parser.add_argument("--run-id", help="which run (default: the invite's, or the only one there is)")
    _connecting(parser)


def _listening(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--port", dest="host_maddrs", type=_everywhere_at, metavar="PORT", help="listen at this port on every interface"
    )
    where.add_argument(
        "--host-maddrs",
        metavar="MADDRS",
        help="where to listen (default: SWARM_HOST_MADDRS, or a free port on every interface)",
    )


def _connecting(parser: argparse.ArgumentParser) -> None:
    admission = parser.add_mutually_exclusive_group()
    admission.add_argument("--secret-file", metavar="FILE", help="a file that holds the swarm's secret")
    admission.add_argument("--open", action="store_true", help="the swarm has no secret, and lets anyone in")
    parser.add_argument(
        "--connect-timeout",
        type=_seconds,
        default=15.0,
        metavar="SECONDS",
        help="how long to try to reach a peer (default: 15)",
    )


def _whole_number(text: str, most: int) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}")
    return int(text)


def _peer_count(text: str) -> int:
    return _whole_number(text, MAX_LOCAL_PEERS)


def _everywhere_at(port: str) -> str:
    return f"/ip4/0.0.0.0/tcp/{_whole_number(port, 65535)}"


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError("must be a number of seconds above 0, and at most 1e6")
    return seconds
