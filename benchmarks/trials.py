"""The trials behind DiLoCo's defaults: peers simulated in one process, with the package's codecs and outer step."""

import argparse
import copy
import json
from dataclasses import dataclass, replace
from statistics import mean

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from benchmarks.tasks import TASKS, Task, loss_of
from lightning_swarm.optimizer.feedback import ErrorFeedback
from lightning_swarm.optimizer.outer import outer_step
from lightning_swarm.swarm.codecs import CODECS


@dataclass(frozen=True, kw_only=True)
class Trial:
    steps: int = 1000
    shares: tuple[float, ...] = (0.25, 0.25, 0.25, 0.25)
    """Each peer's part of a step. `[1]` is exact training, and `[0.25]` one of four peers alone."""
    sync_every: int = 25
    warmup_steps: int = 0
    outer_lr: float = 0.7
    outer_momentum: float = 0.6
    compression: str = "4bit"
    delay: float = 0.3
    """The part of a round that passes before a merge arrives."""
    lr_factor: float = 1.0


class Peer:
    def __init__(self, task: Task, trial: Trial, model: torch.nn.Module, share: float, seed: int) -> None:
        self.model = copy.deepcopy(model)
        self.weights = parameters_to_vector(self.model.parameters()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.model.parameters())  # They become views of it.
        self.anchor, self.share = self.weights.clone(), share
        self.optimizer, self.scheduler = task.optimizer(self.model, trial.steps)
        self.batches = task.batches(round(share * task.target), seed)
        self.feedback = ErrorFeedback(CODECS[trial.compression])

    def offer(self) -> Tensor:
        difference, self.anchor = (self.anchor - self.weights) * self.share, self.weights.clone()
        self.feedback.commit(difference, rows := self.feedback.encode(difference))
        return rows


def exchange(peers: list[Peer], compression: str) -> Tensor:
    codec = CODECS[compression]
    total = sum(codec.decode(peer.offer()) for peer in peers)
    result = codec.for_sums.decode(codec.for_sums.encode(total))
    peers[0].feedback.add(0, total - result)
    return result[: len(peers[0].weights)]


def run(task: Task, trial: Trial, seed: int) -> float:
    task = replace(task, lr=task.lr * trial.lr_factor)
    model = task.model(seed)
    peers = [Peer(task, trial, model, share, 100 * seed + index) for index, share in enumerate(trial.shares)]
    shared, velocity, travelling = peers[0].weights.clone(), torch.zeros_like(peers[0].weights), None

    def absorb(difference: Tensor) -> None:
        outer_step(shared, velocity, difference, trial.outer_lr, trial.outer_momentum)
        for peer in peers:
            peer.weights += shared - peer.anchor
            peer.anchor = shared.clone()

    for step in range(1, trial.steps + 1):
        for peer in peers:
            peer.optimizer.zero_grad()
            loss_of(peer.model, next(peer.batches)).backward()
        for same in (
            zip(*(peer.model.parameters() for peer in peers), strict=True) if step <= trial.warmup_steps else ()
        ):
            gradient = sum(parameter.grad * peer.share for parameter, peer in zip(same, peers, strict=True))
            for parameter in same:
                parameter.grad = gradient
        for peer in peers:
            peer.optimizer.step()
            peer.scheduler.step()
        if step == trial.warmup_steps:
            for vector in (shared, *(peer.anchor for peer in peers)):
                vector.copy_(peers[0].weights)
        if step <= trial.warmup_steps or len(peers) == 1:
            continue
        position = (step - trial.warmup_steps) % trial.sync_every
        if position == 0 or step == trial.steps:
            if travelling is not None:
                absorb(travelling)
            travelling = exchange(peers, trial.compression)
        if travelling is not None and (position >= trial.delay * trial.sync_every or step == trial.steps):
            absorb(travelling)
            travelling = None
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
