"""The errors that a swarm raises, and the logger that it writes to."""

import logging

# A child of Lightning's logger, so that our lines go wherever the user has sent Lightning's.
log = logging.getLogger("lightning.pytorch.swarm")


class SwarmError(RuntimeError):
    """This peer cannot go on. The message gives the cause and the fix."""


class SwarmMismatchError(SwarmError):
    """This peer's model, settings or trained parameters differ from the swarm's."""


class SwarmTimeoutError(SwarmError):
    """A wait reached its deadline."""


def printable(text: object, limit: int = 300) -> str:
    """Make text from a peer or a user safe to put in a terminal or a log."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)[:limit])
