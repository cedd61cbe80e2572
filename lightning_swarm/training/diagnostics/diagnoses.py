"""Noticing that a run does not learn, or that this peer does not help it. Each cause is told once."""

import math

import torch

from lightning_swarm.errors import log
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.diagnostics.stats import Totals
from lightning_swarm.training.gradients.batch_counter import LATE, NOT_FINITE
from lightning_swarm.training.gradients.collector import GradientCollector
from lightning_swarm.training.state.reconcile import digests

ZERO_RATE_STEPS = 5
# A loss scaler overflows up to 16 times while it finds its scale.
OVERFLOW_BATCHES = 50
# Reading the weights takes a pass over them, so it happens after these merges only.
WEIGHT_CHECKS = (1, 5, 50, 500, 5000, 50_000)
SHARE_MERGES, SHARE_SECONDS = 20, 30.0
LITTLE_SHARE = 0.1
"""Of an even share."""


class Diagnoses:
    """Warns of overflows, a rate of zero, weights that stand still, and a peer that adds almost nothing."""

    def __init__(self, clock: Clock, gradients: GradientCollector, target_batch_size: int, ranks: int) -> None:
        self._clock = clock
        self._gradients = gradients
        self._batch_counter = gradients.counter
        self._target = target_batch_size
        self._ranks = ranks
        self._told: set[str] = set()
        self._batches = self._overflows = self._zero_rate_steps = self._merges = 0
        self._weights: tuple[int, list[int]] | None = None
        self._in_company: tuple[int, Totals, int] | None = None
        """The merges, the totals and the late batches when this peer's share began to be measured."""

    def after_batch(self) -> None:
        """Warn if most recent batches have overflowed."""
        self._batches += 1
        if self._batches % OVERFLOW_BATCHES:
            return
        before, self._overflows = self._overflows, self._batch_counter.dropped[NOT_FINITE]
        dropped, batches = self._overflows - before, OVERFLOW_BATCHES * self._ranks
        if 2 * dropped > batches:
            half = self._gradients.scaling.active or any(
                p.dtype == torch.float16 for p in self._gradients.layout.trained[0]
            )
            fix = 'Use precision="bf16-mixed" or "32-true"' if half else "Check the data and the loss for NaN"
            self._warn(
                "most batches overflow",
                f"{dropped} of the last {batches} had a gradient that was not finite, and were dropped. "
                f"{fix}, or lower the learning rate.",
            )

    def after_step(self, rate: float) -> None:
        """Warn if `rate`, the largest of all parameter groups, stays at zero."""
        self._zero_rate_steps = 0 if rate else self._zero_rate_steps + 1
        if self._zero_rate_steps == ZERO_RATE_STEPS:
            self._warn(
                "the learning rate is zero",
                f"it has been for {ZERO_RATE_STEPS} steps, up to step {self._clock.step:,}. Check the optimizer's "
                'lr, and that the schedule has "interval": "step" and lasts for trainer.estimated_stepping_batches.',
            )

    def after_merge(self, totals: Totals, peers: int, rate: float) -> None:
        """Check the weights and this peer's share of the samples. `peers` is 1 while it sits out."""
        self._merges += 1
        if self._merges in WEIGHT_CHECKS:
            self._check_weights(rate)
        if peers < 2:
            self._in_company = None
            return
        late = self._batch_counter.dropped[LATE]
        merges, start, late_before = self._in_company = self._in_company or (self._merges, totals, late)
        if self._merges - merges >= SHARE_MERGES and totals.seconds - start.seconds >= SHARE_SECONDS:
            self._in_company = self._merges, totals, late
            self._check_share(totals.since(start), peers, late - late_before)

    def jumped(self) -> None:
        """Begin measuring this peer's share anew."""
        self._in_company = None

    def _check_weights(self, rate: float) -> None:
        step, parameters = self._clock.step, [each for group in self._gradients.layout.trained for each in group]
        before, self._weights = self._weights, (step, digests(parameters))
        if before and before[1] == self._weights[1] and rate:
            half = any(parameter.itemsize < 4 for parameter in parameters)
            fix = 'use precision="bf16-mixed", as 16-bit weights round small updates away'
            self._warn(
                "the weights did not move",
                f"from step {before[0]:,} to {step:,}, no trained parameter changed. Raise the learning rate of "
                f"{rate:.3g}, or {fix if half else 'check that the loss depends on the parameters in the optimizer'}.",
            )

    def _check_share(self, recent: Totals, peers: int, late: int) -> None:
        share = recent.own_samples / max(1, recent.samples)
        if share < LITTLE_SHARE / peers:
            self._warn(
                "this peer contributes almost nothing",
                f"{share:.1%} of the samples in the last {recent.steps:,} steps. {self._remedy(recent, peers, late)}",
            )

    def _remedy(self, recent: Totals, peers: int, late: int) -> str:
        target, pace = self._target, self._batch_counter.pace
        if pace is None:
            return "It would be useful with a larger target_batch_size, as the steps have needed none of its batches."
        size, step_seconds = pace.samples // self._ranks, recent.seconds / max(1, recent.steps)
        if pace.seconds > step_seconds:
            fits = int(size * step_seconds / pace.seconds)
            return (
                f"Its batch takes {pace.seconds:.2g} s, and a step {step_seconds:.2g} s. It would be useful with "
                + (f"a batch size of {fits:,} or less, or with " if fits else "")
                + f"target_batch_size={target * math.ceil(pace.seconds / step_seconds)} on every peer."
            )
        if late * size > recent.own_samples:
            return f"{late:,} of its batches came too late. It would be useful with a higher matchmaking_time."
        if target < peers * pace.samples:
            return (
                f"A step has too few batches for {peers} peers. It would be useful with smaller batches or "
                f"target_batch_size={peers * pace.samples} on every peer."
            )
        return (
            f"It computes {pace.samples / pace.seconds:,.0f} samples a second, and the swarm "
            f"{recent.samples / recent.seconds:,.0f}. It would be useful with a faster device, more devices, or more "
            "loader workers if data is what it waits for."
        )

    def _warn(self, cause: str, details: str) -> None:
        if cause not in self._told:
            self._told.add(cause)
            log.warning(f"Swarm: {cause}: {details}")
