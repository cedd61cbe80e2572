"""What the commands that reach a swarm have in common."""

import contextlib
from collections.abc import Iterator

from lightning_swarm.errors import SwarmError


@contextlib.contextmanager
def checking_options() -> Iterator[None]:
    """What would stop the strategy's constructor stops a command, in the same words."""
    try:
        yield
    except ValueError as error:
        raise SwarmError(str(error)) from None


def until_stopped() -> contextlib.AbstractContextManager[None]:
    """For a command whose normal end is Ctrl-C or SIGTERM."""
    return contextlib.suppress(KeyboardInterrupt, SystemExit)
