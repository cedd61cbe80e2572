"""The model, the data and the stopwatch that all contenders share. Needs only torch and numpy."""

import copy
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scenarios import Scenario
from benchmarks.tasks import TASKS, Batch, Optimization, fashion_mnist, loss_of, mlp, plain_sgd

CURVE_POINTS = 12


def _bytes_sent() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


@dataclass
class Job:
    """One peer's part in one run."""

    scenario: Scenario
    contender: str
    rank: int
    hosts: list[str]
    folder: Path
    times: dict[int, float] = field(default_factory=dict)
    """When each step ended."""
    _models: list[tuple[int, nn.Module]] = field(default_factory=list)
    _bytes_before: int = field(default_factory=_bytes_sent)

    @classmethod
    def from_arguments(cls) -> "Job":
        scenario, contender, rank, hosts, folder = sys.argv[1:]
        job = cls(Scenario(**json.loads(scenario)), contender, int(rank), hosts.split(","), Path(folder))
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        if job.scenario.pinned:
            os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[job.rank]})
        return job

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._given.items() if name != "steps"}

    @property
    def total_steps(self) -> int:
        return self.scenario.warm_up + self._given.get("steps", self.scenario.steps)

    @property
    def _given(self) -> dict[str, Any]:
        return self.scenario.options.get(self.contender, {})

    @property
    def host_maddr(self) -> str:
        return f"/ip4/{self.hosts[self.rank]}/tcp/0"

    def model(self) -> nn.Module:
        torch.manual_seed(self.scenario.seed)
        return TASKS[self.scenario.task].build() if self.scenario.task else mlp(self.scenario.widths)

    def optimizer(self, model: nn.Module) -> Optimization:
        if self.scenario.task:
            return TASKS[self.scenario.task].optimizer(model, self.total_steps, self.scenario.lr_factor)
        return plain_sgd(model)

    def loader(self) -> Iterable[Batch]:
        scenario, seed = self.scenario, 100 * self.scenario.seed + self.rank
        if scenario.task:
            TASKS[scenario.task].data("train")  # Read before any clock starts.
            return TASKS[scenario.task].batches(scenario.batch_size, seed)
        data, order = TensorDataset(*fashion_mnist("train")), torch.Generator().manual_seed(seed)
        return DataLoader(data, scenario.batch_size, shuffle=True, generator=order)

    def batches(self) -> "itertools.chain[Batch]":
        return itertools.chain.from_iterable(itertools.repeat(self.loader()))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if seconds := self.scenario.sleeps[self.rank]:
            time.sleep(seconds)
        return loss_of(model, batch)

    def reach(self, step: int, model: nn.Module) -> bool:
        """Note that `step` steps are done, and return whether that is news."""
        if step in self.times:
            return False
        self.times[step] = time.perf_counter()
        due = (len(self._models) + 1) * self.total_steps / CURVE_POINTS
        if self.scenario.task and self.rank == 0 and step >= due:
            self._models.append((step, copy.deepcopy(model)))
        return True

    def publish(self, name: str, value: object) -> None:
        (self.folder / f"{name}.new").write_text(json.dumps(value))
        (self.folder / f"{name}.new").rename(self.folder / name)

    def wait_for(self, name: str) -> Any:
        deadline = time.monotonic() + 300
        while not (self.folder / name).exists():
            if time.monotonic() > deadline:
                sys.exit(f"gave up waiting for {name}")
            time.sleep(0.01)
        return json.loads((self.folder / name).read_text())

    def meet(self, name: str) -> None:
        self.publish(f"{name}-{self.rank}", None)
        for rank in range(len(self.hosts)):
            self.wait_for(f"{name}-{rank}")

    def report(self, **more: object) -> None:
        """The curve has a step, its time and its held-out loss for each point."""
        times = self.times
        first, last = min(step for step in times if step >= self.scenario.warm_up), max(times)
        result = {
            "steps_per_second": (last - first) / (times[last] - times[first]),
            "bytes_sent": _bytes_sent() - self._bytes_before,
            **more,
        }
        self.publish(f"ended-{self.rank}", None)
        if self.scenario.warm_up == 0 and self._models:
            loss = TASKS[str(self.scenario.task)].held_out_loss
            result["curve"] = [(step, times[step] - times[first], loss(model)) for step, model in self._models]
        self.publish(f"result-{self.rank}", result)
