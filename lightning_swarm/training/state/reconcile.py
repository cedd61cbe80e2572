"""Removing what equal updates cannot keep equal: buffers, and parameters rounded differently on unlike hardware."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Module

from lightning_swarm.errors import log
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import Key, Report
from lightning_swarm.protocol.spec import pack
from lightning_swarm.training.gradients.accumulator import find_overflow
from lightning_swarm.training.gradients.encoder import VectorEncoder
from lightning_swarm.training.rounds import RECONCILE, RECONCILE_COPIES, Decision, Rounds
from lightning_swarm.training.state.serialization import as_bytes

# Pieces that stay in a CPU's cache, and that keep a GPU busy.
_DIGEST_WORDS = {True: 1 << 18, False: 1 << 23}
# Smaller buffers travel whole. They cost little, and a variance that is rounded to zero would ruin a model.
_MIN_COMPRESSED_VALUES = 1 << 14


def digests(tensors: Iterable[Tensor]) -> list[int]:
    """Return a checksum of each tensor, computed on its device. Integer sums are the same on any hardware."""
    checksums: list[Tensor] = []
    for tensor in tensors:
        data = as_bytes(tensor)
        aligned = data.numel() % 4 == 0 and data.storage_offset() % 4 == 0 and data.numel() > 0
        words = data.view(torch.int32) if aligned else data
        total = torch.zeros((), dtype=torch.int32, device=tensor.device)
        for piece in words.split(_DIGEST_WORDS[tensor.is_cpu]):
            piece = piece.int()
            # Not linear, or one value rounded up would hide another rounded down.
            total += (piece * (2 * piece + 1)).sum(dtype=torch.int32)
        checksums.append(total.to(checksums[0].device) if checksums else total)
    return torch.stack(checksums).tolist() if checksums else []


class Reconciler:
    """Compares the peers' tensors by checksum, averages buffers that differ, and copies parameters that do."""

    def __init__(self, module: Module, rounds: Rounds, codec: str) -> None:
        self.repairs = 0
        """How often parameters were found to differ."""
        self._module = module
        self._rounds = rounds
        self._codec = codec
        self._samples_before = 0
        self.remember_buffers()

    def remember_buffers(self) -> None:
        """Keep a copy of the buffers for `rescue_buffers`."""
        self._good = [
            (buffer, buffer.clone()) for buffer in _buffers(self._module).values() if buffer.is_floating_point()
        ]

    def rescue_buffers(self) -> None:
        """Undo what a batch that was not finite did to running statistics, before it can spread to other peers."""
        for buffer, good in self._good:
            buffer.copy_(torch.where(find_overflow([buffer], buffer.device), good, buffer))

    @torch.no_grad()
    def reconcile(self, step: int, samples: int, copies: Module) -> None:
        """Make all peers' tensors equal.

        `samples` counts all that this peer has merged so far. Its buffers weigh as much as those since the last call.
        `copies` holds models derived from the module, such as a moving average, which inherit its differences.
        """
        weight, self._samples_before = max(1, samples - self._samples_before), samples
        buffers, derived = _buffers(self._module), _buffers(copies) | dict(copies.named_parameters())
        self._rounds.replica.broadcast([*buffers.values(), *derived.values()])
        if self._rounds.peers > 1:
            if not self._compare((step, RECONCILE), buffers, dict(self._module.named_parameters()), weight):
                self._rounds.give_up_state()
            if derived:
                self._compare((step, RECONCILE_COPIES), derived, {}, weight)
        self.remember_buffers()

    def _compare(self, key: Key, buffers: dict[str, Tensor], parameters: dict[str, Tensor], weight: int) -> bool:
        """Return False if the swarm has other tensors than these."""
        (step, phase), tensors = key, buffers | parameters
        layout_signature = pack([sum(tensor.numel() for tensor in tensors.values()), len(tensors)])
        decision = self._round(
            key, lambda: Contribution(Report(layout_signature, digests=digests([*tensors.values()])))
        )
        if decision is None or decision.plan.report.layout_signature != layout_signature:
            return decision is None
        differing = [name for name, differs in zip(tensors, decision.plan.report.digests, strict=True) if differs]
        averaged = {name for name in differing if name in buffers and buffers[name].is_floating_point()}
        for large in (False, True):
            group = [tensors[name] for name in differing if name in averaged]
            if group := [tensor for tensor in group if (tensor.numel() >= _MIN_COMPRESSED_VALUES) == large]:
                self._average((step, phase + 1 + large), group, weight, self._codec if large else "none")
        if copied := [tensors[name] for name in differing if name not in averaged]:
            self._copy((step, phase + 3), copied)
        if drifted := [name for name in differing if name in parameters]:
            self.repairs += 1
            if self.repairs == 1:
                log.info(
                    f"Swarm: at step {step}, {len(drifted)} parameters ({drifted[0]} first) differed between peers, "
                    "and were made equal. Unlike hardware causes that, as does code that edits weights in each batch."
                )
        return True

    def _average(self, key: Key, tensors: list[Tensor], weight: int, codec: str) -> None:
        double = any(tensor.dtype == torch.float64 for tensor in tensors)
        vector = torch.cat([tensor.flatten().to(torch.float64 if double else torch.float32) for tensor in tensors])
        vector *= weight
        report = Report(b"", vector.numel(), "float64" if double else "float32", weights=[weight])
        encoder = VectorEncoder(self._rounds, codec)
        encoder.cover(tensors)
        if decision := self._round(key, lambda: encoder.encode(report, vector)):
            self._rounds.read_result(vector)
            vector /= decision.plan.report.weights[0]
            for tensor, values in zip(tensors, vector.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(values.view(tensor.shape))

    def _copy(self, key: Key, tensors: list[Tensor]) -> None:
        """Take the values that most peers hold, bit for bit."""
        vector = torch.cat([as_bytes(tensor).cpu() for tensor in tensors])
        report = Report(b"", vector.numel(), "uint8", "copy", checksum=sum(digests(tensors)))
        if self._round(key, lambda: Contribution(report, vector)):
            self._rounds.read_result(vector)
            for tensor, data in zip(tensors, vector.split([tensor.nbytes for tensor in tensors]), strict=True):
                tensor.copy_(data.clone().view(tensor.dtype).view(tensor.shape))

    def _round(self, key: Key, make_contribution: Callable[[], Contribution]) -> Decision | None:
        outcome = self._rounds.run_round(key, make_contribution)
        return outcome if isinstance(outcome, Decision) else None


def _buffers(model: Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
