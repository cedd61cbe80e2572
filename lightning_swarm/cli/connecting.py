"""What the commands that reach a swarm have in common."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from lightning_swarm.errors import SwarmError
from lightning_swarm.runtime.observer import Observer
from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.auth.access import choose_access
from lightning_swarm.transport.auth.invite import INVITE_VARIABLE, given_invite
from lightning_swarm.transport.seed import running
from lightning_swarm.transport.thread import NetworkThread


@contextlib.contextmanager
def checking_options() -> Iterator[None]:
    """Turn an invalid option's `ValueError` into a `SwarmError`, so that commands use the strategy's words."""
    try:
        yield
    except ValueError as error:
        raise SwarmError(str(error)) from None


def until_stopped() -> contextlib.AbstractContextManager[None]:
    """Treat Ctrl-C and SIGTERM as a command's normal end."""
    return contextlib.suppress(KeyboardInterrupt, SystemExit)


@contextlib.contextmanager
def observing(
    address: list[str], run_id: str | None, secret_file: str | None, open: bool, connect_timeout: float
) -> Iterator[tuple[Observer, NetworkThread]]:
    """Connect to a swarm as an observer, through `address` or the invite."""
    with checking_options():
        access = choose_access(LOOPBACK, address, only_given=True, secret_file=secret_file, open=open)
    if not access.initial_peers:
        raise SwarmError(f"Which swarm? Set {INVITE_VARIABLE} to its invite, or give the address of one of its peers.")
    # As a client it accepts no calls, and holds no part of the DHT that would vanish with it.
    with running(replace(access, client_mode=True), connect_timeout) as (endpoint, thread):
        yield Observer(endpoint, run_to_observe(run_id), connect_timeout), thread


def run_to_observe(run_id: str | None) -> str | None:
    """Return the run id that was given, or else the invite's."""
    return invite.run_id if run_id is None and (invite := given_invite()) else run_id
