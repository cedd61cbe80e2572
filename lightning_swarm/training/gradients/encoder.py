"""A vector on its way into a round: measured, and encoded if there is a codec."""

import torch
from msgspec.structs import replace
from torch import Tensor

from lightning_swarm.exchange.codecs import CODECS
from lightning_swarm.exchange.norms import norm_of
from lightning_swarm.exchange.staging import to_host
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import CodecName, Report
from lightning_swarm.training.gradients.error_feedback import ErrorFeedback
from lightning_swarm.training.rounds import Rounds


class VectorEncoder:
    """Does its work on the leader. The other ranks' offers are never read."""

    def __init__(self, rounds: Rounds, codec: CodecName) -> None:
        self._rounds = rounds
        self._codec = codec
        self._leads = rounds.replica.rank == 0
        self._feedback = ErrorFeedback(CODECS[codec]) if codec in CODECS and self._leads else None
        self._rows: Tensor | None = None

    def forget(self) -> None:
        if self._feedback:
            self._feedback.forget()

    def fade(self, factor: float) -> None:
        if self._feedback:
            self._feedback.residual.mul_(factor)

    def encode(self, report: Report, vector: Tensor | None, *, final: bool = False) -> Contribution:
        """`vector` is None if no round will read it. After a `final` offer, it is free for other use."""
        self._rows = None
        if not self._leads:
            return Contribution(report)
        if alone := not self._rounds.swarm.has_company:
            self.forget()
            if not final:
                return Contribution(report, solo=True)
        report = replace(report, codec="none" if alone else self._codec)
        if vector is None:
            return Contribution(report)
        if alone or self._feedback is None:
            return Contribution(replace(report, norm=norm_of(vector)), to_host(vector, copy=True) if final else vector)
        norm = norm_of(vector) + norm_of(self._feedback.residual)
        rows = self._rows = self._feedback.encode(vector)
        if final:
            self.commit(vector)
        return Contribution(replace(report, norm=norm), rows)

    def commit(self, vector: Tensor) -> None:
        """The last offer, which was of `vector`, counts."""
        if self._feedback and self._rows is not None:
            self._feedback.commit(vector, self._rows)
        self._rows = None

    def read_result(self, vector: Tensor) -> None:
        leftover = self._rounds.read_result(vector)
        if self._feedback and leftover:
            self._feedback.add(leftover[0], torch.from_numpy(leftover[1]))
