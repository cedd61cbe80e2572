"""Runs a command, and turns how it ends into an exit status."""

import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence

from lightning_swarm.cli.arguments import parse
from lightning_swarm.errors import SwarmError

_INVITE = re.compile(r"swarm1_[\w-]{40}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `lightning-swarm` command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if any(map(_INVITE.search, words)):
        return _fail(
            "An invite holds the secret, and other users can read a command's arguments. Give it as a variable: "
            "SWARM_INVITE=... lightning-swarm ...",
            2,
        )
    given = parse(words)
    command = given.pop("command")
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        # Imported only now, as torch takes seconds that --help and a mistake need not wait for.
        return getattr(importlib.import_module(f"lightning_swarm.cli.{command}"), command)(**given)
    except SwarmError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more when it exits.
        return 128 + signal.SIGPIPE
    finally:
        signal.signal(signal.SIGTERM, previous)


def _fail(message: str, status: int) -> int:
    print(f"lightning-swarm: {message}", file=sys.stderr)
    return status
