"""The trials behind the defaults: peers simulated in one process, with the package's codecs and outer step."""

import argparse
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from benchmarks.tasks import TASKS, Task, loss_of
from lightning_swarm.exchange.compressors import COMPRESSIONS
from lightning_swarm.training.algorithms.outer_step import choose_rates
from lightning_swarm.training.algorithms.shared_weights import SharedWeights

# The part of a round that passes before its merge arrives.
_TRAVEL = 0.5


@dataclass(frozen=True, kw_only=True)
class Trial:
    steps: int = 600
    shares: tuple[float, ...] = (0.25, 0.25, 0.25, 0.25)
    """Each peer's part of a step. `[1]` is exact training, and `[0.25]` one of four peers alone."""
    sync_every: int | None = None
    """Unset, peers exchange gradients."""
    delayed: bool = False
    warmup_steps: int = 0
    compression: str | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    lr_factor: float = 1.0


EXACT = Trial(shares=(1.0,))


class Peer:
    def __init__(self, task: Task, trial: Trial, model: nn.Module, share: float, seed: int) -> None:
        self.model, self.share = copy.deepcopy(model), share
        self.parameters = list(self.model.parameters())
        self.shared = SharedWeights(self.model, vectors_on_host=False)
        self.optimizer, self.scheduler = task.optimizer(self.model, trial.steps, trial.lr_factor)
        self.batches = task.batches(round(share * task.target), seed)
        if trial.compression:
            shapes = [each.shape for each in self.parameters]
            self.compressor = COMPRESSIONS[trial.compression].new_compressor(shapes, self.parameters[0].detach())

    def gradient(self) -> Tensor:
        return parameters_to_vector(torch.autograd.grad(loss_of(self.model, next(self.batches)), self.parameters))

    def step(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            for each, part in zip(self.parameters, gradient.split([p.numel() for p in self.parameters]), strict=True):
                each.grad = part.view_as(each)
        self.optimizer.step()
        self.scheduler.step()


def exchange(peers: list[Peer], vectors: list[Tensor], compression: str | None) -> Tensor:
    weighted = [
        vector * (peer.share / sum(p.share for p in peers)) for peer, vector in zip(peers, vectors, strict=True)
    ]
    if compression is None:
        return sum(weighted)
    codec, total = COMPRESSIONS[compression].codec, 0
    for peer, vector in zip(peers, weighted, strict=True):
        peer.compressor.commit(vector, rows := peer.compressor.encode(vector)[0])
        total += codec.decode(rows)
    result = codec.for_sums.decode(codec.for_sums.encode(total))
    peers[0].compressor.add_reducer_error(0, total - result)
    return result[: len(vectors[0])]


def run(task: Task, trial: Trial, seed: int, after_step: Callable[[int, nn.Module], None] = lambda *_: None) -> float:
    model = task.model(seed)
    peers = [Peer(task, trial, model, share, 100 * seed + index) for index, share in enumerate(trial.shares)]
    travelling: Tensor | None = None
    rates = choose_rates(trial.sync_every or 1, trial.shares, sparse=trial.compression == "sparse")
    given = {"lr": trial.outer_lr, "momentum": trial.outer_momentum}
    rates = replace(rates, **{name: value for name, value in given.items() if value is not None})
    for step in range(1, trial.steps + 1):
        gradients = [peer.gradient() for peer in peers]
        if not trial.sync_every or step <= trial.warmup_steps:
            gradient = exchange(peers, gradients, None if trial.sync_every else trial.compression)
            if trial.delayed:
                gradient, travelling = travelling, gradient
            gradients = [gradient] * len(peers)
        for peer, gradient in zip(peers, gradients, strict=True):
            peer.shared.track(peer.parameters if trial.sync_every and step > trial.warmup_steps else ())
            peer.step(gradient)
        if trial.sync_every and step > trial.warmup_steps:
            position = (step - trial.warmup_steps) % trial.sync_every
            ends = position == 0 or step == trial.steps
            if travelling is not None and (ends or position >= _TRAVEL * trial.sync_every):
                for peer in peers:
                    peer.shared.merge(peer.parameters, travelling.clone(), rates)
                    peer.shared.track(peer.parameters)
                travelling = None
            if ends:
                differences = [peer.shared.take_difference(peer.parameters, torch.float32) for peer in peers]
                travelling = exchange(peers, differences, trial.compression)
            if step == trial.steps:
                peers[0].shared.merge(peers[0].parameters, travelling, rates)
        after_step(step, peers[0].model)
    return task.held_out_loss(peers[0].model)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trials", description=__doc__)
    parser.add_argument("tasks", type=lambda text: text.split(","), help=f"of {', '.join(TASKS)}, with commas between")
    parser.add_argument("trials", nargs="+", type=json.loads, help="fields of Trial, as in '{\"sync_every\": 10}'")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for fields in given.trials:
        for name in given.tasks:
            losses = [run(TASKS[name], Trial(**fields), seed) for seed in range(given.seeds)]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"| {name} | {json.dumps(fields)} | {mean(losses):.4f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
