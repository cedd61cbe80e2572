"""Batches as users have them, and data orders that differ between peers."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from transformers import BatchEncoding

from lightning_swarm import SwarmError
from lightning_swarm.training.data.batches import count_samples
from tests.support.flavour import seed_everything
from tests.support.harness import Net, assert_matches_replay, dataset, loader, train
from tests.support.models import Skipping, Stream

SWARM = {"target_batch_size": 32}


@dataclass
class Pair:
    x: torch.Tensor
    name: str


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(5, 3),
        (torch.zeros(5, 3), torch.zeros(5)),
        {"x": torch.zeros(5, 3), "captions": ["a cat"] * 5, "task": "vqa", "scale": torch.tensor(2.0), "none": None},
        BatchEncoding({"input_ids": torch.zeros(5, 9), "attention_mask": torch.ones(5, 9)}),
        ["text"] * 5,
        Pair(torch.zeros(5), "pair"),
        {"a": [np.zeros((5, 2)), {"b": torch.zeros(5)}]},
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_size_is_read_from_the_batch(batch):
    assert count_samples(batch, at_most=8) == 5


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (
            {"x": torch.zeros(5, 3), "edges": torch.zeros(2, 40)},
            r"batch\['x'\] has length 5, but batch\['edges'\] has 2",
        ),
        (torch.zeros(35, 8), "has length 35, but the loader makes batches of 8"),
        (object(), "no tensor"),
    ],
)
def test_ambiguous_size_names_the_option(batch, cause):
    with pytest.raises(SwarmError, match=f"{cause}.*batch_size="):
        count_samples(batch, at_most=8)


def test_batch_size_settles_it():
    class WithExtras(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch["encoding"][key] for key in "ixy"], batch_idx)

    data = [{"encoding": BatchEncoding(dict(zip("ixy", b, strict=True))), "grid": torch.zeros(3)} for b in loader(8)]
    data = DataLoader(data, batch_size=None, collate_fn=lambda batch: batch)
    with pytest.raises(SwarmError, match="batch_size"):
        train(WithExtras(), data, SWARM, max_epochs=1)
    record = train(WithExtras(), data, SWARM | {"batch_size": 8}, max_epochs=1)
    assert record.end == 8
    assert_matches_replay([record], Net())


def test_short_last_batch_weighs_less():
    record = train(data=loader(8, 27), swarm=SWARM, max_steps=6)
    assert len(record.samples[0]) == 35
    assert_matches_replay([record], Net())


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_training_step_may_return_none(peers):
    records = peers.train(SWARM, {"model": Skipping(2)}, {"model": Skipping(3)}, max_steps=8)
    assert_matches_replay(records, Net())
    assert all(sum(len(record.samples.get(step, [])) for record in records) >= 32 for step in range(8))
    with pytest.raises(SwarmError, match="training_step returns None"):
        train(Skipping(1), swarm=SWARM, max_steps=1)


@pytest.mark.filterwarnings("ignore:Total length")
def test_data_that_cannot_cycle_is_an_error_and_not_a_hang():
    with pytest.raises(SwarmError, match="has run out"):
        train(data=(batch for batch in loader(8, 40)), swarm=SWARM, max_steps=5)
    with pytest.raises(SwarmError, match="no batches"):
        train(data=loader(8, 4, drop_last=True), swarm=SWARM, max_steps=5)


LOADERS = {
    "shuffled": lambda: loader(8, 2048, shuffle=True),
    "in order": lambda: loader(8, 2048),
    "own generator": lambda: loader(8, 2048, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: loader(8, 2048, sampler=WeightedRandomSampler(torch.ones(2048), 2048)),
    "distributed": lambda: loader(8, 2048, sampler=DistributedSampler(dataset(2048), 1, 0)),
    "workers": lambda: loader(8, 2048, shuffle=True, num_workers=1, persistent_workers=True),
    "iterable": lambda: DataLoader(Stream(2048), 8),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_peers_with_one_seed_draw_different_samples(peers, kind):
    own = {"data": LOADERS[kind](), "prepare": lambda: seed_everything(7, workers=True)}
    records = peers.train(SWARM, own, own, max_steps=3, extra=lambda *_: torch.rand(1).item())
    assert records[0].samples[0][:8] != records[1].samples[0][:8]
    assert records[0].extra != records[1].extra
    assert_matches_replay(records, Net())


def test_use_distributed_sampler_false_keeps_the_order(peers):
    records = peers.train(SWARM, {}, {}, max_steps=1, use_distributed_sampler=False)
    assert [record.samples[0][:8] for record in records] == [list(range(8))] * 2
