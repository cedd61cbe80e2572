"""What libraries do: copy and pickle a strategy, pass it to several Trainers, and ask for it by name."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from lightning_swarm import SwarmError
from tests.support.flavour import StrategyRegistry, SwarmStrategy
from tests.support.harness import Net, Validated, loader, make_trainer, on, train, weights_of
from tests.support.models import saving

SWARM = {"target_batch_size": 32}
SECRET = "a secret of enough characters"


class Full(Validated):
    def __init__(self, strategy=None):
        super().__init__()
        self.save_hyperparameters()

    def predict_step(self, batch):
        return self(batch[1])


def fitted(strategy, **options):
    make_trainer(strategy=strategy, max_steps=3, **options).fit(model := Net(), loader())
    return weights_of(model)


def test_each_trainer_starts_at_step_0_with_its_own_choices():
    strategy, expected = SwarmStrategy(**SWARM), train(swarm=SWARM, max_steps=3).weights[3]
    make_trainer(strategy=strategy, devices=2, precision="64-true")
    for _ in range(2):
        assert torch.equal(fitted(strategy), expected)
        assert (strategy.stats.step, strategy.stats.total_samples) == (3, 96)
        model, trainer = Full(), make_trainer(strategy=strategy)
        assert trainer.validate(model, loader()) == make_trainer().validate(model, loader())
        trainer.save_checkpoint("validated.ckpt")
        assert torch.load("validated.ckpt")["optimizer_states"] == []
        predictions = make_trainer(strategy=strategy).predict(model, loader())
        torch.testing.assert_close(predictions, make_trainer().predict(model, loader()))


def test_trainers_that_are_made_ahead_start_at_step_0_too():
    strategy = SwarmStrategy(**SWARM)
    for trainer in [make_trainer(strategy=strategy, max_steps=2) for _ in range(2)]:
        trainer.fit(model := Net(), loader())
        assert list(model.samples) == [0, 1]


def test_two_peers_reuse_their_strategies(peers):
    swarm = SWARM | {"initial_peers": peers.addresses, "min_peers": 2}

    def job():
        strategy = SwarmStrategy(**swarm)
        return [(fitted(strategy), strategy.stats.total_samples) for _ in range(2)]

    first, second = (process.result() for process in [peers.run(job), peers.run(job)])
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(samples >= 96 for _, samples in first)


def test_strategy_of_a_running_trainer_is_refused():
    steal = on("on_train_start", lambda trainer, _: make_trainer(strategy=trainer.strategy))
    with pytest.raises(SwarmError, match="in use by a running Trainer"):
        train(swarm=SWARM, callbacks=[steal], max_steps=1)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_copies_from_before_during_and_after_fit_train_and_hold_no_secret(monkeypatch):
    monkeypatch.setenv("SWARM_SECRET", SECRET)
    strategy, copies, stored = SwarmStrategy(**SWARM), [], []

    def keep(*_):
        copies.append(copy.deepcopy(strategy))
        stored.append(pickle.dumps(strategy))

    keep()
    callbacks = [saving(), on("on_before_optimizer_step", keep, step=1)]
    trainer = make_trainer(strategy=strategy, max_steps=3, callbacks=callbacks, enable_checkpointing=True, logger=True)
    keep()
    trainer.fit(model := Full(strategy), loader())
    keep()
    trainer.save_checkpoint("after.ckpt")
    for path in "saved/2.ckpt", "after.ckpt":
        copies.append(torch.load(path, weights_only=False)["hyper_parameters"]["strategy"])
    for content in [*stored, *(path.read_bytes() for path in Path().rglob("*.*"))]:
        assert SECRET.encode() not in content
        assert strategy._identity.key not in content
    assert not any(b"backbone" in content for content in stored)
    for each in [*copies, pickle.loads(stored[2])]:
        assert each.settings == strategy.settings
        assert torch.equal(fitted(each), weights_of(model))


def test_pickled_trainer_trains():
    trainer = pickle.loads(pickle.dumps(make_trainer(SWARM, max_steps=2)))
    trainer.fit(Net(), loader())
    assert trainer.strategy.stats.step == 2


def test_loader_of_gluonts_has_epochs():
    class IterableSlice:
        length = 8

        def __iter__(self):
            return iter(loader(8, 64))

    assert train(data=IterableSlice(), swarm=SWARM, max_epochs=2).end == 4


def test_strategy_is_found_under_a_registered_name(request):
    StrategyRegistry.register("my_swarm", SwarmStrategy, **SWARM)
    request.addfinalizer(lambda: StrategyRegistry.remove("my_swarm"))
    assert torch.equal(fitted("my_swarm"), train(swarm=SWARM, max_steps=3).weights[3])
