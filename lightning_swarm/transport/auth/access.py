"""Where a peer listens, whom it calls first, and whom it lets in. Beyond loopback, the default is private."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_swarm.errors import SwarmError, printable
from lightning_swarm.transport.addresses import EVERYWHERE, LOOPBACK, is_loopback, read_addresses
from lightning_swarm.transport.auth.admission import new_secret
from lightning_swarm.transport.auth.identity import Identity, read_private
from lightning_swarm.transport.auth.invite import INVITE_VARIABLE, given_invite

INITIAL_PEERS_VARIABLES = ("PL_INITIAL_PEERS", "INITIAL_PEERS")
HOST_VARIABLE = "SWARM_HOST_MADDRS"
SECRET_VARIABLE = "SWARM_SECRET"
SECRET_FILE_VARIABLE = "SWARM_SECRET_FILE"
MIN_SECRET_LENGTH = 16


class NoSecretError(ValueError):
    """A peer wants to join a swarm beyond loopback, and has neither a secret nor `open`."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """A peer's addresses and admission settings.

    It never holds the secret, only where to find it, so that it can be printed, saved and pickled.
    """

    host_maddrs: list[str]
    initial_peers: list[str] = field(default_factory=list)
    announce_maddrs: list[str] = field(default_factory=list)
    client_mode: bool | None = None
    """None to find out."""
    open: bool = False
    secret_file: str | None = None
    identity_file: str | None = None
    relay: bool = False

    @property
    def is_local(self) -> bool:
        """Whether every address is on loopback."""
        return all(map(is_loopback, [*self.host_maddrs, *self.announce_maddrs, *self.initial_peers]))

    def check(self) -> None:
        """Raise `ValueError` if the settings contradict each other, or lack a secret."""
        if self.client_mode and not self.initial_peers:
            raise ValueError("With client_mode=True nobody can call this peer, so it needs initial_peers or an invite.")
        given = self.given_secret()
        if given and self.open:
            raise ValueError("An open swarm has no secret, but one is given. Leave out one of the two.")
        if self.initial_peers and not (given or self.open or self.is_local or self.identity_file):
            raise NoSecretError(
                f"Beyond loopback, a swarm is private, and this peer has no secret. Start it with the "
                f"{INVITE_VARIABLE} that the first peer printed, or give every peer the same {SECRET_VARIABLE}. "
                "To let in anyone who can reach a peer, set network.open on every peer."
            )

    def secret(self, identity: Identity) -> str:
        """Return the swarm's secret, or "" if it has none. A first peer makes one, and keeps it in `identity`."""
        if (given := self.given_secret()) or self.open or self.is_local:
            return given
        if not self.initial_peers:
            identity.secret = identity.secret or new_secret()
        if not identity.secret:
            raise SwarmError(f"The identity file holds no secret. Set {INVITE_VARIABLE} or {SECRET_VARIABLE}.")
        return identity.secret

    def given_secret(self) -> str:
        """Return the secret from the invite, the variable or the file, or "". They must agree."""
        invite, file = given_invite(), self.secret_file or os.environ.get(SECRET_FILE_VARIABLE, "").strip()
        sources = {
            INVITE_VARIABLE: invite.secret if invite else "",
            SECRET_VARIABLE: os.environ.get(SECRET_VARIABLE, ""),
        }
        found = {name: text.strip() for name, text in sources.items() if text.strip()}
        if file:
            content = read_private(Path(file).expanduser(), "secret file")
            found[f"the file {printable(file)}"] = content.decode("utf-8-sig", "replace").strip()
        for name, secret in found.items():
            if len(secret) < MIN_SECRET_LENGTH or not secret.isprintable() or "\ufffd" in secret:
                raise ValueError(
                    f"The secret in {name} must be one line of at least {MIN_SECRET_LENGTH} characters, in UTF-8. "
                    "`openssl rand -hex 16` makes one."
                )
        if len(set(found.values())) > 1:
            raise ValueError(f"{' and '.join(found)} hold different secrets. Give one.")
        return next(iter(found.values()), "")


def choose_access(host_maddrs: Any, initial_peers: Any, *, only_given: bool = False, **options: Any) -> Access:
    """Fill in what the user has left unset, from the variables or by default.

    An invite's addresses are added to `initial_peers`, or with `only_given` used only if there are none.
    """
    invite = given_invite()
    peers = _first_given({"initial_peers": initial_peers}, INITIAL_PEERS_VARIABLES, names_peer=True)
    if invite and not (only_given and initial_peers):
        peers = list(dict.fromkeys([*peers, *invite.addresses]))
    hosts = _first_given({"host_maddrs": host_maddrs}, [HOST_VARIABLE], names_peer=False)
    default = LOOPBACK if peers and all(map(is_loopback, peers)) else EVERYWHERE
    options["open"] = options.get("open") or (invite is not None and not invite.secret)
    access = Access(host_maddrs=hosts or [default], initial_peers=peers, **options)
    access.check()
    return access


def _first_given(argument: dict[str, Any], variables: Sequence[str], *, names_peer: bool) -> list[str]:
    for name, value in (argument | {name: os.environ.get(name) for name in variables}).items():
        if found := read_addresses(name, value, names_peer=names_peer):
            return found
    return []
