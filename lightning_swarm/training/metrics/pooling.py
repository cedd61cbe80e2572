"""Making what was logged for a validation or an epoch one value on all peers."""

from collections.abc import Collection, Sequence

import msgspec
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_swarm.errors import log, printable
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import Report
from lightning_swarm.protocol.reports import MAX_GATHERED_BYTES, add_totals
from lightning_swarm.training.clock import Clock
from lightning_swarm.training.metrics.means import Means, read_means
from lightning_swarm.training.metrics.metric_states import (
    NotPoolableError,
    State,
    compute_pooled,
    read_state,
    state_bytes,
)
from lightning_swarm.training.rounds import Decision, Rounds

# Half of the limit leaves room for names and shapes, and for members that have just come.
MAX_STATE_BYTES = MAX_GATHERED_BYTES // 2
"""For the states of all metrics on all peers together. Each device has an equal part."""

LoggedValue = tuple[str, Tensor, float | None]
"""A name, a value, and the samples behind it, or None for a sum."""
_States = dict[str, State | None]
"""One device's metrics. None stands for one that it cannot give."""
_Pooled = dict[str, tuple[Tensor, int]]
"""Values, with the peers that they cover."""


class Pooling:
    """Averages logged values over all peers, and merges the states of torchmetrics objects."""

    def __init__(self, clock: Clock, rounds: Rounds) -> None:
        self.peers: dict[str, int] = {}
        """For each logged `Metric`, the peers that its latest value covers."""
        self._clock = clock
        self._replica = rounds.replica
        self._rounds = rounds
        self._told: set[str] = set()

    def is_decided(self, phase: int) -> bool:
        """Whether the others have pooled without this peer. For rank 0."""
        phases = phase, phase + 1  # The metrics' states, and then the means.
        return any(self._rounds.client.is_decided((self._clock.step, each)) for each in phases)

    def pool(self, phase: int, values: Sequence[LoggedValue], metrics: dict[str, Metric]) -> dict[str, float] | None:
        """Return the swarm's values, or None if there was nobody to pool with. `metrics` are behind some of them."""
        company = self._replica.on_rank_zero(lambda: len(self._rounds.client.members) > 1 or self.is_decided(phase))
        if company or self._replica.size > 1:
            pooled: _Pooled = {}
            in_time = True
            if company and any(self._replica.gather(bool(metrics))):
                pooled, in_time = self._pool_states(phase, metrics)
            # Pooled values go through the mean too, as unlike hardware may have rounded them differently.
            means = Means()
            for name, value, weight in values:
                if name in pooled or name not in metrics or in_time:
                    means.add(name, pooled[name][0] if name in pooled else value, weight)
            outcome = self._rounds.run_round(
                (self._clock.step, phase + 1),
                lambda: Contribution(Report(metrics=add_totals(self._replica.gather(means.totals())))),
            )
            if isinstance(outcome, Decision):
                plan = outcome.plan
                self.peers |= {
                    name: pooled[name][1] if name in pooled else len(plan.samples_by_member) for name in metrics
                }
                return read_means(plan.report.metrics)
        return None

    def _pool_states(self, phase: int, metrics: dict[str, Metric]) -> tuple[_Pooled, bool]:
        """Return the metrics' values on the states of all peers, and whether this peer was in time."""
        # A metric may have several names, such as "accuracy" and "accuracy_epoch". It travels under the first.
        names: dict[int, list[str]] = {}
        for name in sorted(metrics):
            names.setdefault(id(metrics[name]), []).append(name)
        own = self._replica.gather(self._read_states({first: metrics[first] for first, *_ in names.values()}))
        gathered, in_time = self._rounds.all_gather((self._clock.step, phase), msgspec.msgpack.encode(own))
        peers = _decode(gathered)
        pooled: _Pooled = {}
        for first, *others in names.values():
            covered = [devices for devices in peers if any(first in states for states in devices)]
            parts = [states[first] for devices in covered for states in devices if first in states]
            if (value := self._compute(first, metrics[first], parts)) is not None:
                pooled |= dict.fromkeys([first, *others], (value, len(covered)))
        return pooled, in_time

    def _read_states(self, metrics: dict[str, Metric]) -> _States:
        room = MAX_STATE_BYTES // self._replica.size // max(2, self._rounds.peers)
        states: _States = dict.fromkeys(metrics)
        for name, metric in metrics.items():
            try:
                states[name] = state = read_state(metric, room)
                room -= state_bytes(state)
            except NotPoolableError as error:
                self._tell(name, str(error))
        return states

    def _compute(self, name: str, metric: Metric, parts: list[State | None]) -> Tensor | None:
        if not parts:
            return None
        if None in parts:
            self._tell(name, "another peer cannot give its state. That peer's log says why")
            return None
        try:
            return torch.as_tensor(compute_pooled(metric, [part for part in parts if part is not None])).reshape(())
        except Exception as error:  # The metric's own code runs here, on states from other peers.
            self._tell(name, f"their states do not merge ({printable(error, 120)}). Use one metric on all peers")
            return None

    def _tell(self, name: str, reason: str) -> None:
        if name not in self._told and not self._replica.rank:
            self._told.add(name)
            log.warning(f"Swarm: '{printable(name)}' is only the mean of the peers' results, as {reason}.")


def _decode(parts: Collection[bytes]) -> list[list[_States]]:
    """By peer and device. A part that cannot be read is left out, on every peer alike."""
    peers = []
    for part in parts:
        try:
            peers.append(msgspec.msgpack.decode(part, type=list[_States]))
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
    return peers
