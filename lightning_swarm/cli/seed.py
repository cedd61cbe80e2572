"""A meeting point and relay that has no model, and keeps its address and invite across restarts."""

import os
from pathlib import Path

from lightning_swarm.cli.connecting import checking_options, until_stopped
from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.files import write_atomically
from lightning_swarm.transport.addresses import is_loopback, is_public, read_announced
from lightning_swarm.transport.auth.access import choose_access
from lightning_swarm.transport.auth.invite import INVITE_VARIABLE
from lightning_swarm.transport.endpoint import Endpoint
from lightning_swarm.transport.seed import running


def seed(
    host_maddrs: str | None,
    announce_maddrs: str | None,
    identity_file: Path | None,
    invite_file: Path | None,
    initial_peers: str | None,
    secret_file: str | None,
    open: bool,
    connect_timeout: float,
) -> int:
    """Run a seed node until it is stopped."""
    with checking_options():
        access = choose_access(
            host_maddrs,
            initial_peers,
            announce_maddrs=read_announced(announce_maddrs),
            identity_file=str(identity_file or _default_identity_file()),
            secret_file=secret_file,
            open=open,
            relay=True,
        )
    with until_stopped(), running(access, connect_timeout) as (endpoint, thread):
        if invite_file:
            _write_invite(invite_file.expanduser(), endpoint.invite(None))
        print("\n".join(_greeting(endpoint, invite_file)), flush=True)
        thread.submit(endpoint.gate.daemon.exited()).result()
        raise SwarmError(
            "hivemind's network daemon (p2pd) has exited. If nobody killed it, check the system log for a lack of "
            "memory. Start the seed node again: its invite stays valid."
        )
    return 0


def _default_identity_file() -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "lightning-swarm").expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SwarmError(f"Cannot make {printable(folder)}: {error.strerror}. Set --identity-file.") from None
    return folder / "seed.json"


def _write_invite(path: Path, invite: str) -> None:
    start = f"{INVITE_VARIABLE}="

    def write(temporary: str | Path) -> None:
        Path(temporary).touch(0o600)
        Path(temporary).write_text(f"{start}{invite}\n")

    try:
        if path.exists() and not (path.is_file() and _is_one_line(path, start.encode())):
            raise SwarmError(f"{printable(path)} exists, and holds something else than an invite. Name another file.")
        write_atomically(path, write)
    except OSError as error:
        raise SwarmError(f"Cannot write the invite to {printable(path)}: {error.strerror}.") from None


def _is_one_line(path: Path, start: bytes) -> bool:
    """True of an empty file too."""
    with path.open("rb") as file:
        return (file.readline(1 << 16) or start).startswith(start) and not file.read(1)


def _greeting(endpoint: Endpoint, invite_file: Path | None) -> list[str]:
    access, addresses = endpoint.access, endpoint.useful_addresses
    lines = ["This seed node is at", *(f"  {address}" for address in addresses)]
    if all(map(is_loopback, addresses)):
        lines.append("Only this machine can reach that.")
    elif not any(map(is_public, addresses)):
        lines.append("That works within this network only. Behind a forwarded port, set --announce-maddrs.")
    if access.open and not access.is_local:
        lines.append("Its swarms are open. Anyone who can reach it can read their models and send updates.")
    lines.append(f"Its identity is kept in {printable(access.identity_file)}.")
    if invite_file:
        return [*lines, f"The invite is in {printable(invite_file)}."]
    if endpoint.has_secret and not endpoint.made_secret:
        return [*lines, "Start each peer with the same secret and", f"  INITIAL_PEERS={','.join(addresses)}"]
    secret = "secret " * endpoint.has_secret
    return [*lines, f"Start each peer with this {secret}invite:", f"  {INVITE_VARIABLE}={endpoint.invite(None)}"]
