"""Lightning's progress bars, in a swarm."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals.packages import package_of
from lightning_swarm.training.diagnostics.terminal import ensure_log_output, log_above_bars

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_REDRAW_SECONDS = 0.1
_DOWNLOAD = "Downloading the swarm's state"


class Bars:
    """Makes the progress bar count swarm steps, and show the swarm's figures and downloads."""

    def __init__(
        self, trainer: Trainer, patches: Patches, items: Callable[[], dict[str, str]], stepped: Callable[[], bool]
    ) -> None:
        """`items` are shown before the user's own, and `stepped` says whether the last batch completed a step."""
        self._trainer = trainer
        self._callbacks = callbacks = package_of(trainer).callbacks
        self._stepped = stepped
        self._bar: Any = trainer.progress_bar_callback
        self._download: Any = None
        """A tqdm bar or a rich task."""
        self._redraw_at = 0.0
        if self._bar is None:
            return
        patches.wrap(
            self._bar, "get_metrics", lambda get_metrics, *args, **kwargs: items() | get_metrics(*args, **kwargs)
        )
        if type(self._bar).on_train_batch_end in (
            callbacks.TQDMProgressBar.on_train_batch_end,
            callbacks.RichProgressBar.on_train_batch_end,
        ):
            patches.wrap(self._bar, "on_train_batch_end", self._after_batch)
        ensure_log_output(patches)
        log_above_bars(patches)

    def show_download(self, received: int, total: int) -> None:
        """Show or update a bar for the download of the swarm's state, in bytes."""
        bar = self._bar
        if isinstance(bar, self._callbacks.TQDMProgressBar) and bar.is_enabled:
            if self._download is None:
                tqdm = self._callbacks.progress.tqdm_progress.Tqdm
                self._download = tqdm(desc=_DOWNLOAD, unit="B", unit_scale=True, leave=False, file=sys.stdout)
            self._download.total, self._download.n = total, received
            self._download.refresh()
        elif isinstance(bar, self._callbacks.RichProgressBar) and bar.is_enabled:
            bar._init_progress(self._trainer)  # A joiner downloads before training starts.
            assert bar.progress is not None
            if self._download is None:
                self._download = bar.progress.add_task(f"{_DOWNLOAD} (kB)", total=total // 1000)
            bar.progress.update(self._download, completed=received // 1000, total=total // 1000, refresh=True)

    def hide_download(self) -> None:
        """Remove the download's bar, if there is one."""
        download, self._download = self._download, None
        if isinstance(download, self._callbacks.progress.tqdm_progress.Tqdm):
            download.close()
        elif download is not None:  # Not removed, as Lightning finds its own tasks by their position.
            self._bar.progress.update(download, visible=False)

    def _after_batch(
        self, draw: Callable[..., None], trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Advance the bar after a step. Within a step, redraw it at most ten times a second."""
        stepped, now = self._stepped(), time.monotonic()
        if stepped or now >= self._redraw_at:
            self._redraw_at = now + _REDRAW_SECONDS
            draw(trainer, module, outputs, batch, batch_idx - (not stepped))
