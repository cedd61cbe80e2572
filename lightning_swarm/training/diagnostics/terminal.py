"""Writing whole lines to a terminal that may be showing a progress bar."""

import logging
import sys
from typing import TextIO

from tqdm import tqdm

from lightning_swarm.errors import log
from lightning_swarm.patches import Patches


def write_above_bars(text: str, stream: TextIO) -> None:
    """Write text without breaking a progress bar that is showing."""
    if hasattr(stream, "rich_proxied_file"):  # A live rich bar's stand-in, which would break an invite into lines.
        from rich import get_console

        get_console().out(text, end="", highlight=False)
        return
    with tqdm.external_write_mode(file=stream):
        stream.write(text)
        stream.flush()


def ensure_log_output(patches: Patches) -> None:
    """Print our log lines, as Lightning does where it is imported, unless logging has been set up."""
    if not log.hasHandlers():
        log.addHandler(handler := logging.StreamHandler())
        patches.callback(log.removeHandler, handler)
    if not log.level and "lightning.pytorch" not in sys.modules:
        log.setLevel(logging.INFO)


def log_above_bars(patches: Patches) -> None:
    """Send log lines that go to the terminal through `write_above_bars`."""
    logger: logging.Logger | None = log
    while logger:
        for handler in logger.handlers:
            if vars(handler).get("stream") is sys.__stderr__:
                patches.set(handler, "stream", _StandardError())
        logger = logger.parent if logger.propagate else None


class _StandardError:
    def write(self, text: str) -> None:
        write_above_bars(text, sys.stderr)
