"""The model, the data and the stopwatch that all contenders share. Needs only torch and numpy."""

import gzip
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scenarios import BATCH_SIZE, SCENARIOS, Scenario

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass
class Job:
    """One peer's part in one run."""

    scenario: Scenario
    contender: str
    rank: int
    hosts: list[str]
    folder: Path

    @classmethod
    def from_arguments(cls) -> "Job":
        scenario, contender, rank, hosts, folder = sys.argv[1:]
        job = cls(SCENARIOS[scenario], contender, int(rank), hosts.split(","), Path(folder))
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        if job.scenario.pinned:
            os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[job.rank]})
        return job

    @property
    def total_steps(self) -> int:
        return self.scenario.warm_up + self.scenario.steps

    @property
    def host_maddr(self) -> str:
        return f"/ip4/{self.hosts[self.rank]}/tcp/0"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        layers = [[nn.Linear(*pair), nn.ReLU()] for pair in itertools.pairwise(self.scenario.widths)]
        return nn.Sequential(*list(itertools.chain(*layers))[:-1])

    def optimizer(self, parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)

    def loader(self) -> DataLoader:
        def read(name: str, offset: int) -> Tensor:
            return torch.tensor(
                np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8, -1, offset)
            )

        images, labels = read("train-images-idx3-ubyte.gz", 16), read("train-labels-idx1-ubyte.gz", 8)
        data = TensorDataset(images.view(-1, 784) / 255, labels.long())
        return DataLoader(data, BATCH_SIZE, shuffle=True, generator=torch.Generator().manual_seed(self.rank))

    def batches(self) -> Iterator[list[Tensor]]:
        return itertools.chain.from_iterable(itertools.repeat(self.loader()))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if seconds := self.scenario.sleeps[self.rank]:
            time.sleep(seconds)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def publish(self, name: str, value: object) -> None:
        (self.folder / f"{name}.new").write_text(json.dumps(value))
        (self.folder / f"{name}.new").rename(self.folder / name)

    def wait_for(self, name: str) -> object:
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

    def report(self, times: dict[int, float], **more: object) -> None:
        """`times` says when each step ended."""
        first, last = min(step for step in times if step >= self.scenario.warm_up), max(times)
        self.publish(f"result-{self.rank}", {"steps_per_second": (last - first) / (times[last] - times[first]), **more})
