"""What is trained where the loss matters: three models, their data and their schedule. Needs only torch and numpy."""

import gzip
import itertools
import math
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CONTEXT = 32
Batch = tuple[Tensor, Tensor]
Optimization = tuple[torch.optim.Optimizer, LambdaLR]


@cache
def fashion_mnist(part: str) -> Batch:
    def read(name: str, offset: int) -> Tensor:
        data = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, -1, offset))

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()


@cache
def bible(part: str) -> Batch:
    """Characters of the King James Bible. Every 64th run of them is held out."""
    verses = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True).stdout.splitlines()
    text = np.frombuffer(b"\n".join(verse.partition(b" ")[2] for verse in verses), np.uint8)
    runs = torch.tensor(text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)] % 128).long().view(-1, CONTEXT + 1)
    runs = runs[(torch.arange(len(runs)) % 64 == 0) != (part == "train")]
    return runs[:, :-1], runs[:, 1:]


def mlp(widths: Iterable[int] = (784, 256, 256, 10)) -> nn.Module:
    layers = [[nn.Linear(*pair), nn.ReLU()] for pair in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), mlp((width, 4 * width, width)))

    def forward(self, states: Tensor) -> Tensor:
        heads = self.attend(states).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        states = states + self.project(attended.transpose(1, 2).flatten(2))
        return states + self.mix(states)


class Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.characters = nn.Embedding(128, width)
        nn.init.normal_(self.characters.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        self.layers = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, characters: Tensor) -> Tensor:
        return self.layers(self.characters(characters) + self.positions)


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def plain_sgd(model: nn.Module, lr: float = 0.01) -> Optimization:
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    return optimizer, LambdaLR(optimizer, lambda _: 1.0)


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    data: Callable[[str], Batch]
    target: int
    lr: float
    """The best for 600 exact steps, among rates a factor of 2 apart."""

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.build()

    def batches(self, size: int, seed: int) -> Iterator[Batch]:
        (inputs, targets), order = self.data("train"), torch.Generator().manual_seed(seed)
        while True:
            chosen = torch.randint(len(inputs), (size,), generator=order)
            yield inputs[chosen], targets[chosen]

    def optimizer(self, model: nn.Module, steps: int, lr_factor: float = 1.0) -> Optimization:
        optimizer = torch.optim.AdamW(model.parameters(), self.lr * lr_factor, betas=(0.9, 0.99), fused=True)

        def warm_up_and_cosine(step: int) -> float:
            return min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * min(1, step / steps))) / 2)

        return optimizer, LambdaLR(optimizer, warm_up_and_cosine)

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        inputs, targets = self.data("t10k")
        pieces = zip(inputs.split(250), targets.split(250), strict=True)
        return sum(loss_of(model, piece).item() * len(piece[0]) for piece in pieces) / len(inputs)


class SpeedTask(Task):
    """What the scenarios of speed train. Its rate is not tuned."""

    def optimizer(self, model: nn.Module, steps: int, lr_factor: float = 1.0) -> Optimization:
        return plain_sgd(model, self.lr * lr_factor)


TASKS = {
    "cnn": Task(cnn, fashion_mnist, target=128, lr=1.6e-2),
    "lm": Task(Transformer, bible, target=32, lr=8e-3),
    "mlp": Task(mlp, fashion_mnist, target=128, lr=8e-3),
    "slow-link": SpeedTask(mlp, fashion_mnist, target=512, lr=0.01),
}
