"""Connects a run's batches and steps to what shows and explains them."""

import contextlib
from collections.abc import Iterator

from lightning_swarm.patches import Patches
from lightning_swarm.strategy._internals.bars import Bars
from lightning_swarm.strategy._internals.loggers import ExtraFigures
from lightning_swarm.strategy.fit import Fit
from lightning_swarm.strategy.steps import Steps
from lightning_swarm.training.diagnostics.advice import Adviser
from lightning_swarm.training.diagnostics.diagnoses import Diagnoses
from lightning_swarm.training.diagnostics.duplicates import Duplicates
from lightning_swarm.training.diagnostics.outlook import Outlook
from lightning_swarm.training.diagnostics.stats import StatsCollector
from lightning_swarm.training.metrics.means import read_marks
from lightning_swarm.training.rounds import Rounds


class Watch:
    """Every rank measures, and only the leader speaks."""

    _outlook: Outlook

    def __init__(self, fit: Fit, rounds: Rounds, steps: Steps, patches: Patches) -> None:
        trainer = fit.loops.trainer
        self.meter = StatsCollector(fit, rounds, steps)
        self.figures = ExtraFigures(trainer, patches, self.meter.figures)
        self._fit = fit
        self._rounds = rounds
        self._swarm = rounds.swarm
        self._steps = steps
        self._speaks = False
        self._bars = Bars(trainer, patches, self._bar_items, lambda: steps.stepped)
        self._diagnoses = Diagnoses(fit, steps)
        self._duplicates = Duplicates(fit)
        self._adviser = Adviser(fit.settings, rounds.swarm)

    def start(self) -> None:
        """Call this once the peer has the state that it trains from."""
        self.meter.restart()
        self._speaks = self._fit.replica.rank == 0
        if self._speaks:
            self._outlook = Outlook(self._fit)

    @contextlib.contextmanager
    def downloading(self) -> Iterator[None]:
        waiter = self._swarm.waiter
        with Patches() as patches:
            patches.set(waiter, "show", self._show_download)
            patches.callback(self._bars.hide_download)
            yield
        self.meter.restart()
        if self._speaks:
            for part in (self._outlook, self._diagnoses, self._adviser):
                part.jumped()

    def begin_step(self) -> None:
        if self._speaks and self.meter.peers > 1:
            self._adviser.begin_step(self._fit.clock.step, at_milestone=self._steps.at_milestone())

    def before_batch(self) -> None:
        if self._speaks:
            self._duplicates.before_batch(self._steps.gradients.means, self._rounds.peers)

    def after_batch(self) -> None:
        stepped = self._steps.stepped
        merged = stepped and self.meter.note_step()
        if not self._speaks:
            return
        self._diagnoses.after_batch()
        if not self._outlook.told:
            self._outlook.after_batch(self._steps.gradients.counter.pace, stepped=stepped)
        if stepped:
            self._after_update(merged=merged)

    def end_step(self) -> None:
        self._adviser.end_step()

    def _after_update(self, *, merged: bool) -> None:
        groups = (group for optimizer in self._steps.optimizer.layout.optimizers for group in optimizer.param_groups)
        # An optimizer that chooses its own rate has none in its groups.
        rate = max((1.0 if group.get("lr") is None else float(group["lr"]) for group in groups), default=1.0)
        self._outlook.after_step(rate)
        self._diagnoses.after_step(rate)
        if merged and (merge := self._rounds.last_merge):
            company = self._rounds.peers > 1 and not self._swarm.peer.node.member.resting
            self._diagnoses.after_merge(self.meter.at_last_merge, self._rounds.peers if company else 1, rate)
            if company:
                self._duplicates.after_merge(read_marks(merge.plan.report.sums))

    def _bar_items(self) -> dict[str, str]:
        meter, target = self.meter, self._fit.settings.target_batch_size
        items = {"step": self._fit.clock.step, "samples": f"{meter.step_samples}/{target}", "peers": meter.peers}
        if meter.downloads:
            items["downloads"] = meter.downloads
        # As text, or a bar would round them.
        return {name: str(value) for name, value in items.items()}

    def _show_download(self) -> None:
        if (download := self._swarm.peer.download) and download.total:
            self._bars.show_download(download.received, download.total)
