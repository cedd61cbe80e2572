"""The progress bars, the loggers and `strategy.stats`."""

import csv
import io
import itertools
import re
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_swarm.runtime.client import SwarmClient
from lightning_swarm.training.diagnostics.terminal import write_above_bars
from tests.support.flavour import CSVLogger, RichProgressBar, TensorBoardLogger, TQDMProgressBar
from tests.support.harness import Net, hold_for_peers, loader, on, train

SWARM = {"target_batch_size": 32}
FIGURES = "loss samples_per_second share peers peers_merged waiting_share bytes_sent bytes_received dropped_batches"


def make_bar(kind, output):
    if kind == "tqdm":
        return TQDMProgressBar()
    return RichProgressBar(console_kwargs={"file": output, "force_terminal": True, "width": 200, "no_color": True})


@pytest.mark.parametrize("kind", ["tqdm", "rich"])
def test_bar_shows_steps_samples_and_peers(monkeypatch, kind):
    monkeypatch.setattr("sys.stdout", output := io.StringIO())
    monkeypatch.setattr("lightning_swarm.strategy._internals.bars._REDRAW_SECONDS", 0)
    bar = make_bar(kind, output)
    redraw = on("on_train_batch_start", lambda *_: kind == "rich" and bar.refresh(hard=True))
    train(swarm=SWARM, max_epochs=1, callbacks=[bar, redraw], enable_progress_bar=True)
    text = output.getvalue().replace(": ", "=")
    assert re.search(r"\b3/8\b[^\r\n]*step=3,? samples=16/32,? peers=1", text)
    assert re.search(r"\b8/8\b[^\r\n]*step=8", text)
    assert "9/" not in text


def test_long_line_stays_whole_above_a_rich_bar():
    output, line = io.StringIO(), "SWARM_INVITE=[bold]" + "x" * 300
    say = on("on_train_start", lambda *_: write_above_bars(f"{line}\n", sys.stdout))
    train(swarm=SWARM, max_steps=1, callbacks=[make_bar("rich", output), say], enable_progress_bar=True)
    assert line in output.getvalue()


def test_joiner_shows_its_download(peers, tmp_path):
    def slow_down_state():
        serve = SwarmClient.serve_state

        def slowly(frames):
            yield next(frames)
            for pause, frame in zip(itertools.chain([0.3] * 3, itertools.repeat(0)), frames, strict=False):
                time.sleep(pause)
                yield frame

        def serve_slowly(swarm):
            uploads = swarm.peer.uploads
            uploads.frames = lambda *args: slowly(type(uploads).frames(uploads, *args))
            serve(swarm)

        SwarmClient.serve_state = serve_slowly

    def joiner(kind):
        def shown(trainer, model):
            return sys.stdout.getvalue()

        def capture():
            sys.stdout = io.StringIO()
            callbacks.append(make_bar(kind, sys.stdout))

        callbacks = []
        options = {"enable_progress_bar": True, "extra": shown, "prepare": capture, "callbacks": callbacks}
        return peers.start(swarm, model=Net(stateless), after=tmp_path / "go", max_steps=6, **options)

    def stateless(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    swarm, hold = SWARM | {"min_peers": 3}, hold_for_peers(3, 0, tmp_path / "go")
    peers.start(swarm, model=Net(stateless), prepare=slow_down_state, callbacks=[hold], max_steps=6)
    for process in [joiner("tqdm"), joiner("rich")]:
        text = process.result().extra.replace(": ", "=")
        assert "Downloading the swarm's state" in text
        assert re.search(r"peers=3,? downloads=1", text)


def test_loggers_get_the_figures_of_the_swarm(peers):
    def options(name):
        return {"logger": [CSVLogger(name), TensorBoardLogger(f"{name} board")]}

    records = peers.train(SWARM, options("a"), options("b"), max_steps=24, log_every_n_steps=4)
    tables = []
    for name, record in zip("ab", records, strict=True):
        with open(f"{name}/lightning_logs/version_0/metrics.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["swarm/loss"]]
        table = {figure: [float(row[f"swarm/{figure}"]) for row in rows] for figure in FIGURES.split()}
        tables.append(table)
        board = EventAccumulator(f"{name} board/lightning_logs/version_0").Reload()
        for figure, values in table.items():
            events = board.Scalars(f"swarm/{figure}")
            assert [event.step for event in events] == [int(row["step"]) for row in rows] == [3, 7, 11, 15, 19, 23]
            assert [event.value for event in events] == pytest.approx(values)
        assert table["loss"] == pytest.approx([float(row["loss_step"]) for row in rows])
        assert table["peers"][:-1] == [2] * 5
        assert max(table["peers_merged"]) == 2
        assert 0 < table["bytes_sent"][0] < table["bytes_sent"][-1] <= record.stats.bytes_sent
        assert all(0 < value < 1 for value in table["waiting_share"])
        seconds = record.times[24] - record.times[4]
        assert table["samples_per_second"][-1] == pytest.approx(20 * 32 / seconds, rel=0.5)
        assert (record.stats.step, record.stats.loss) == (24, table["loss"][-1])
        assert not [name for metrics in record.metrics.values() for name in metrics if "swarm" in name]
    assert tables[0]["loss"] == tables[1]["loss"]
    assert tables[0]["share"][-1] + tables[1]["share"][-1] == pytest.approx(1)


def test_figures_need_no_logged_value_and_count_dropped_batches():
    class Silent(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch[1:]) * (torch.nan if 0 in batch[0] else 1)

    train(Silent(), loader(), SWARM, max_steps=2, logger=CSVLogger("."), log_every_n_steps=1)
    with open("lightning_logs/version_0/metrics.csv") as file:
        rows = [(row["step"], row["swarm/dropped_batches"], row["swarm/share"]) for row in csv.DictReader(file)]
    assert rows == [("0", "1.0", "1.0"), ("1", "1.0", "1.0")]
