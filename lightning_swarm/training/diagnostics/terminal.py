"""Writing whole lines to a terminal that may be showing a progress bar."""

import logging
import sys
from typing import TextIO

from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from lightning_swarm.errors import log
from lightning_swarm.patches import Patches


def write_above_bars(text: str, stream: TextIO) -> None:
    if hasattr(stream, "rich_proxied_file"):  # A live rich bar's stand-in, which would break an invite into lines.
        from rich import get_console

        get_console().out(text, end="", highlight=False)
        return
    with Tqdm.external_write_mode(file=stream):
        stream.write(text)
        stream.flush()


def log_above_bars(patches: Patches) -> None:
    logger: logging.Logger | None = log
    while logger:
        for handler in logger.handlers:
            if vars(handler).get("stream") is sys.__stderr__:
                patches.set(handler, "stream", _StandardError())
        logger = logger.parent if logger.propagate else None


class _StandardError:
    def write(self, text: str) -> None:
        write_above_bars(text, sys.stderr)
