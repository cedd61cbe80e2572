"""Splitting a step's samples so that fast and slow members finish together."""

import heapq
from collections.abc import Mapping

from lightning_swarm.protocol.messages import Pace


def split_samples(samples: int, paces: Mapping[str, Pace], busy_for: Mapping[str, float]) -> dict[str, int]:
    """Give each batch to the member that would finish it first. The quotas add up to exactly `samples`."""
    quotas = dict.fromkeys(paces, 0)
    total_rate = sum(pace.samples / pace.seconds for pace in paces.values())
    next_finish = [(busy_for[name] + pace.seconds, name) for name, pace in paces.items()]
    heapq.heapify(next_finish)
    while samples > 0:
        finish, name = next_finish[0]
        pace = paces[name]
        # No plan ends sooner than all members at full rate, so this many batches can be given in one go.
        batches = max(1, int(samples / total_rate / pace.seconds))
        quota = min(samples, batches * pace.samples)
        quotas[name] += quota
        samples -= quota
        heapq.heapreplace(next_finish, (finish + batches * pace.seconds, name))
    return quotas


def seconds_for(samples: int, pace: Pace | None) -> float:
    """Return the time that so many samples take in whole batches, or 0 if the pace is unknown."""
    return 0.0 if pace is None else -(-samples // pace.samples) * pace.seconds
