"""Removing what equal updates cannot keep equal: buffers, and parameters rounded differently on unlike hardware."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from lightning_swarm.errors import log
from lightning_swarm.optimizer.accumulator import all_finite
from lightning_swarm.optimizer.rounds import BUFFERS, COMPARE, REPAIR, Decision, Rounds
from lightning_swarm.optimizer.tree import as_bytes
from lightning_swarm.swarm.member import Offer
from lightning_swarm.swarm.messages import Report
from lightning_swarm.swarm.spec import pack

_DIGEST_WORDS = 1 << 18


def digests(tensors: Sequence[Tensor]) -> list[int]:
    """Checksums that are computed on the tensors' device, and equal on any device: integer sums do not round."""
    checksums = []
    for tensor in tensors:
        data = as_bytes(tensor)
        aligned = data.numel() % 4 == 0 and data.storage_offset() % 4 == 0 and data.numel() > 0
        words = data.view(torch.int32) if aligned else data
        total = torch.zeros((), dtype=torch.int32, device=tensor.device)
        for piece in words.split(_DIGEST_WORDS):
            piece = piece.int()
            # Not linear, or one value rounded up would hide another rounded down.
            total += (piece * (2 * piece + 1)).sum(dtype=torch.int32)
        checksums.append(total.to(tensors[0].device))
    return torch.stack(checksums).tolist() if checksums else []


class Reconciler:
    def __init__(self, module: Module, rounds: Rounds, codec: str) -> None:
        self.repairs = 0
        """How often parameters were found to differ."""
        self._module = module
        self._rounds = rounds
        self._codec = codec
        self._samples_before = 0
        self.remember_buffers()

    def remember_buffers(self) -> None:
        self._good = [(buffer, buffer.clone()) for buffer in self._buffers().values() if buffer.is_floating_point()]

    def rescue_buffers(self) -> None:
        """Undo what a batch that was not finite did to running statistics, before it can spread to other peers."""
        for buffer, good in self._good:
            if not all_finite([buffer]):
                buffer.copy_(good)

    @torch.no_grad()
    def reconcile(self, step: int, samples: int, *, alone: bool) -> None:
        """`samples` counts all that this peer has merged so far. Its buffers weigh as much as the new ones."""
        weight, self._samples_before = samples - self._samples_before, samples
        buffers = self._buffers()
        self._rounds.team.broadcast(buffers.values())
        if not alone:
            self._compare(step, buffers, dict(self._module.named_parameters()), weight)
        self.remember_buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return {
            f"{prefix}.{name}": buffer
            for prefix, module in self._module.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def _compare(self, step: int, buffers: dict[str, Tensor], parameters: dict[str, Tensor], weight: int) -> None:
        tensors = buffers | parameters
        terms = pack([sum(tensor.numel() for tensor in tensors.values()), len(tensors)])
        decision = self._round(step, COMPARE, terms, lambda: Offer(Report(terms, digests=digests([*tensors.values()]))))
        if decision is None:
            return
        differing = [name for name, differs in zip(tensors, decision.plan.report.digests, strict=True) if differs]
        averaged = {name for name in differing if name in buffers and buffers[name].is_floating_point()}
        if averaged:
            self._average(step, [tensors[name] for name in differing if name in averaged], max(weight, 1))
        if copied := [tensors[name] for name in differing if name not in averaged]:
            self._copy(step, copied)
        if drifted := [name for name in differing if name in parameters]:
            self.repairs += 1
            if self.repairs == 1:
                log.info(
                    f"Swarm: at step {step}, {len(drifted)} parameters ({drifted[0]} first) differed between peers, "
                    "and were made equal. Unlike hardware causes that, as does code that edits weights in each batch."
                )

    def _average(self, step: int, tensors: list[Tensor], weight: int) -> None:
        double = any(tensor.dtype == torch.float64 for tensor in tensors)
        vector = torch.cat([tensor.flatten().to(torch.float64 if double else torch.float32) for tensor in tensors])
        vector *= weight
        report = Report(b"", vector.numel(), "float64" if double else "float32", sums={"weight": weight})
        if decision := self._round(step, BUFFERS, b"", lambda: Offer(report, vector, self._codec)):
            self._rounds.read_result(vector)
            vector /= decision.plan.report.sums["weight"]
            for tensor, values in zip(tensors, vector.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(values.view(tensor.shape))

    def _copy(self, step: int, tensors: list[Tensor]) -> None:
        """Take the values that most peers hold, bit for bit."""
        vector = torch.cat([as_bytes(tensor).cpu() for tensor in tensors])
        report = Report(b"", vector.numel(), "uint8", exclusive=True, note=pack(sum(digests(tensors))))
        if self._round(step, REPAIR, b"", lambda: Offer(report, vector)):
            self._rounds.read_result(vector)
            for tensor, data in zip(tensors, vector.split([tensor.nbytes for tensor in tensors]), strict=True):
                tensor.copy_(data.clone().view(tensor.dtype).view(tensor.shape))

    def _round(self, step: int, phase: int, terms: bytes, make_offer: Callable[[], Offer]) -> Decision | None:
        outcome = self._rounds.take_part((step, phase), make_offer)
        if isinstance(outcome, Decision) and outcome.plan.report.terms != terms:
            self._rounds.give_up_state()
            return None
        return outcome if isinstance(outcome, Decision) else None
