"""Giving every member the bytes of all others, with rounds that can only add."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import Key, Report, tag
from lightning_swarm.training.gradients.encoder import VectorEncoder
from lightning_swarm.training.rounds import Decision, Rounds

GATHER_PHASES = 2
# fp32 holds whole numbers of this many bytes exactly, and adding zeros changes none.
_VALUE_BYTES = 3


@dataclass(frozen=True)
class Gathered:
    parts: list[bytes]
    """The same on every member. Empty if fewer than two had anything, or if all together are past the limit."""
    in_time: bool
    """False if the swarm had gone on without this peer's part."""


def gather(rounds: Rounds, key: Key, own: bytes, max_bytes: int) -> Gathered:
    """The first round tells the sizes, and the second sums vectors in which each member fills its own slot."""
    name = rounds.replica.on_rank_zero(lambda: tag(rounds.client.name).hex())
    told = rounds.run_round(key, lambda: Contribution(Report(sums={name: len(own)})))
    if not isinstance(told, Decision):
        return Gathered([], in_time=False)
    sizes = {each: int(size) for each, size in sorted(told.plan.report.sums.items()) if 0 < size <= max_bytes}
    if len(sizes) < 2 or sum(sizes.values()) > max_bytes:
        return Gathered([], told.merged)
    edges = [0, *itertools.accumulate(-(-size // _VALUE_BYTES) for size in sizes.values())]
    slots = {each: slice(*ends) for each, ends in zip(sizes, itertools.pairwise(edges), strict=True)}
    vector = torch.zeros(edges[-1], dtype=torch.float32, device="cpu")
    if sizes.get(name) == len(own):
        vector[slots[name]] = _to_values(own)
    report = Report(size=len(vector))
    summed = rounds.run_round((key[0], key[1] + 1), lambda: VectorEncoder(rounds, "none").encode(report, vector))
    if not isinstance(summed, Decision) or summed.plan.report.size != len(vector):
        return Gathered([], told.merged)
    rounds.read_result(vector)
    present = {each.hex() for each in summed.plan.sources}
    return Gathered([_to_bytes(vector[slots[each]])[: sizes[each]] for each in sizes if each in present], told.merged)


def _to_values(data: bytes) -> torch.Tensor:
    digits = np.frombuffer(data + bytes(-len(data) % _VALUE_BYTES), np.uint8).reshape(-1, _VALUE_BYTES)
    return torch.from_numpy(np.pad(digits, ((0, 0), (0, 1))).view("<u4").ravel().astype(np.float32))


def _to_bytes(values: torch.Tensor) -> bytes:
    return values.numpy().astype("<u4").view(np.uint8).reshape(-1, 4)[:, :_VALUE_BYTES].tobytes()
