"""Libraries that build their own Trainer train on two peers, with only the strategy added.

Each job imports its library itself, in the peer's process. Its callback only observes.
"""

import importlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.support.harness import weights_of

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]


@dataclass
class Outcome:
    first_weights: torch.Tensor = None
    weights: torch.Tensor = None
    stats: object = None
    prediction: np.ndarray = None


def observer(package, outcome):
    class Observer(importlib.import_module(package).Callback):
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):  # Libraries put their callbacks into checkpoints.
            return type(self).__base__, ()

        def on_train_start(self, trainer, module):
            outcome.first_weights = weights_of(module)

        def on_train_end(self, trainer, module):
            outcome.weights, outcome.stats = weights_of(module), trainer.strategy.stats

    return Observer()


def waves(count, length):
    noise = np.random.default_rng(0).normal(0, 0.1, (count, length))
    return (np.sin(np.arange(length) / 4 + np.arange(count)[:, None]) + noise + 3).astype(np.float32)


def neuralforecast(swarm, outcome):
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    from lightning_swarm.pl import SwarmStrategy

    days = pd.date_range("2020-01-01", periods=80)
    frame = pd.concat(pd.DataFrame({"unique_id": i, "ds": days, "y": y}) for i, y in enumerate(waves(64, 80)))
    options = {"strategy": SwarmStrategy(32, **swarm), "callbacks": [observer("pytorch_lightning", outcome)]}
    model = MLP(h=4, input_size=12, hidden_size=16, batch_size=8, max_steps=12, val_check_steps=6, **options)
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(frame, val_size=4)
    return forecaster.predict()["MLP"].to_numpy()


def darts(swarm, outcome):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    from lightning_swarm.pl import SwarmStrategy

    series = TimeSeries.from_values(waves(1, 200)[0])
    options = {"strategy": SwarmStrategy(32, **swarm), "callbacks": [observer("pytorch_lightning", outcome)]}
    model = NBEATSModel(12, 4, num_stacks=2, layer_widths=16, batch_size=8, n_epochs=2, pl_trainer_kwargs=options)
    model.fit(series, val_series=series)
    return model.predict(4).values()


def scvi_tools(swarm, outcome):
    from anndata import AnnData
    from scvi.model import SCVI

    from lightning_swarm import SwarmStrategy

    cells = AnnData(np.random.default_rng(0).poisson(3, (320, 30)).astype(np.float32))
    SCVI.setup_anndata(cells)
    model = SCVI(cells, n_hidden=16, n_latent=4)
    options = {"strategy": SwarmStrategy(64, **swarm), "callbacks": [observer("lightning.pytorch", outcome)]}
    model.train(max_epochs=3, batch_size=16, **options)
    assert outcome.stats.step == 3 * 5  # Nine tenths of the cells are trained on.
    return model.get_latent_representation()


def gluonts(swarm, outcome):
    from gluonts.dataset.common import ListDataset
    from gluonts.torch import DeepAREstimator

    from lightning_swarm import SwarmStrategy

    data = ListDataset([{"start": "2020-01-01", "target": y} for y in waves(16, 120)], freq="D")
    options = {"strategy": SwarmStrategy(32, **swarm), "callbacks": [observer("lightning.pytorch", outcome)]}
    estimator = DeepAREstimator(
        "D", 4, hidden_size=8, batch_size=8, num_batches_per_epoch=24, trainer_kwargs={"max_epochs": 2, **options}
    )
    predictor = estimator.train(data)
    assert outcome.stats.step == 2 * 6  # An epoch is 24 batches of 8.
    torch.manual_seed(0)  # Its forecasts are samples.
    return np.stack([forecast.mean for forecast in predictor.predict(data)])


@pytest.mark.parametrize("library", [neuralforecast, darts, scvi_tools, gluonts], ids=lambda job: job.__name__)
def test_two_peers_train_one_model_and_predict(peers, library):
    swarm = {"initial_peers": peers.addresses, "min_peers": 2}

    def job():
        outcome = Outcome()
        outcome.prediction = library(swarm, outcome)
        return outcome

    started = [peers.run(job, SWARM_STARTING_PEERS="2") for _ in range(2)]
    first, second = (process.result(500) for process in started)
    assert first.stats.samples > 0
    assert second.stats.samples > 0
    assert first.stats.samples + second.stats.samples == first.stats.total_samples
    assert torch.equal(first.weights, second.weights)
    assert not torch.equal(first.weights, first.first_weights)
    assert first.stats.repairs == 0
    assert np.isfinite(first.prediction).all()
    np.testing.assert_array_equal(first.prediction, second.prediction)
