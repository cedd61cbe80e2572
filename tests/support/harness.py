"""A small model that records what happens to it, and ways to train it here or as a real peer in another process."""

import logging
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_swarm import DiLoCo
from lightning_swarm.errors import log
from lightning_swarm.training.gradients.batch_counter import BatchCounter
from tests.support.flavour import Callback, LightningModule, SwarmStrategy, Trainer

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
ALGORITHMS = {"exact": {}, "delayed": {"delay_grad_averaging": True}, "diloco": {"algorithm": DiLoCo(3)}}
_random = torch.Generator().manual_seed(0)
X = torch.randn(2048, 6, generator=_random)
Y = torch.tanh(X @ torch.randn(6, 2, generator=_random))


def under(*names):
    """Run a test with these algorithms, or with all. It gets their options as `algorithm`."""
    return pytest.mark.parametrize(
        "algorithm", [pytest.param(ALGORITHMS[name], id=name) for name in names or ALGORITHMS]
    )


def mostly_exhaustive(values, *always):
    """Parameters of which `make test` runs only those in `always`, and `make test-all` every one."""
    return [pytest.param(value, marks=[] if value in always else [pytest.mark.exhaustive]) for value in values]


def dataset(size=256):
    return TensorDataset(torch.arange(size), X[:size], Y[:size])


def loader(batch=8, size=256, **options):
    return DataLoader(dataset(size), batch, **options)


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.9)


def scheduled(optimizer, *schedulers, interval="step", **config):
    return [optimizer], [{"scheduler": scheduler, "interval": interval, **config} for scheduler in schedulers]


class Net(LightningModule):
    def __init__(self, configure=sgd, seed=0, width=8, norm=False, pause=0.0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            middle = nn.BatchNorm1d(width) if norm else nn.Identity()
            self.backbone = nn.Sequential(nn.Linear(6, width), middle, nn.Tanh())
            self.head = nn.Linear(width, 2)
        self.configure, self.pause = configure, pause
        self.samples = defaultdict(list)

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, x, y):
        return (self(x).to(y.dtype) - y).square().mean()

    def training_step(self, batch, batch_idx):
        indices, x, y = batch
        time.sleep(self.pause)
        self.samples[self.global_step] += indices.tolist()
        loss = self.loss(x, y)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(x))
        return loss

    def configure_optimizers(self):
        return self.configure(self)


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch[1:]), batch_size=len(batch[0]))


def frozen(model):
    model.backbone.requires_grad_(False)
    return model


def weights_of(module):
    return torch.cat([parameter.detach().flatten().double().cpu() for parameter in module.parameters()])


def on(hook, action, step=None, epoch=None):
    """A callback that calls `action(trainer, module)` in a hook, at one step or epoch if given."""

    def call(self, trainer, module, *args, **kwargs):
        if step in (None, trainer.global_step) and epoch in (None, trainer.current_epoch):
            action(trainer, module)

    return type("Hook", (Callback,), {hook: call})()


@dataclass
class Record:
    """Dictionaries are by step: what step `n` used is under `n`, and what it led to under `n + 1`."""

    weights: dict = field(default_factory=dict)
    shared: dict = field(default_factory=dict)
    """Under DiLoCo, the shared weights by the step of their merge."""
    buffers: dict = field(default_factory=dict)
    rates: dict = field(default_factory=dict)
    epochs: dict = field(default_factory=dict)
    times: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)
    validations: dict = field(default_factory=dict)
    samples: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)
    start: int = -1
    final_epoch: int = -1
    stats: object = None
    extra: object = None

    @property
    def end(self):
        return max(self.weights)

    def said(self, text):
        return any(text in message for message in self.messages)


class Recorder(Callback, logging.Handler):
    def __init__(self):
        logging.Handler.__init__(self)
        self.record = Record()

    def emit(self, entry):
        self.record.messages.append(entry.getMessage())

    def on_train_start(self, trainer, module):
        self.record.start = trainer.global_step
        self.record.weights[trainer.global_step] = weights_of(module)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        groups = [group for each in trainer.optimizers for group in each.param_groups]
        self.record.rates[trainer.global_step] = [float(group["lr"]) for group in groups]
        self.record.epochs[trainer.global_step] = trainer.current_epoch

    def on_train_batch_end(self, trainer, module, *_):
        record, step = self.record, trainer.global_step
        if isinstance(trainer.strategy, SwarmStrategy) and isinstance(trainer.strategy.settings.algorithm, DiLoCo):
            with trainer.strategy.shared_weights():
                record.shared.setdefault(trainer.strategy.stats.merged_step, weights_of(module))
        if step not in record.weights:
            record.weights[step], record.times[step] = weights_of(module), time.monotonic()
            record.buffers[step] = {name: buffer.cpu().clone() for name, buffer in module.named_buffers()}
            record.metrics[step] = {name: value.item() for name, value in trainer.callback_metrics.items()}

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.record.validations[trainer.global_step] = trainer.callback_metrics["val_loss"].item()


def make_trainer(swarm=None, **options):
    strategy = "auto" if swarm is None else SwarmStrategy(**swarm)
    return Trainer(**{**QUIET, "accelerator": "cpu", "devices": 1, "strategy": strategy, **options})


def train(model=None, data=None, swarm=None, val=None, callbacks=(), ckpt_path=None, extra=None, **options):
    """With `swarm=None`, this is plain Lightning."""
    model, recorder = Net() if model is None else model, Recorder()
    trainer = make_trainer(swarm, callbacks=[recorder, *callbacks], **options)
    log.addHandler(recorder)
    log.setLevel(logging.INFO)
    try:
        trainer.fit(model, loader() if data is None else data, val, ckpt_path=ckpt_path)
    finally:
        log.removeHandler(recorder)
    record = recorder.record
    record.samples, record.final_epoch = dict(getattr(model, "samples", {})), trainer.current_epoch
    record.stats = getattr(trainer.strategy, "stats", None)
    record.extra = extra and extra(trainer, model)
    return record


def assert_same_run(actual, expected, tolerance=1e-5):
    """`actual` may have joined or resumed later."""
    assert actual.end == expected.end
    for step, weights in actual.weights.items():
        torch.testing.assert_close(weights, expected.weights[step], atol=tolerance, rtol=0)
    for step, rates in actual.rates.items():
        torch.testing.assert_close(rates, expected.rates[step], atol=0, rtol=1e-9)
        assert actual.epochs[step] == expected.epochs[step]


def assert_one_model(*records):
    """Bit-identical weights, equal rates and equal epochs at every step that two peers both saw."""
    first = records[0]
    for other in records[1:]:
        ours, theirs = first.shared or first.weights, other.shared or other.weights
        common = sorted(ours.keys() & theirs.keys())
        assert len(common) > 1
        differing = [step for step in common if not torch.equal(ours[step], theirs[step])]
        assert not differing, f"at {differing} of {common}"
        assert first.end != other.end or torch.equal(first.weights[first.end], other.weights[other.end])
        for step in first.rates.keys() & other.rates.keys():
            assert (first.rates[step], first.epochs[step]) == (other.rates[step], other.epochs[step])
    assert not torch.equal(first.weights[first.start], first.weights[first.end])
    assert not any(record.said("the same schedule") or record.stats.repairs for record in records)


def replay(model, records, clip=None, change=None):
    """Plain PyTorch on the samples that each step used. Returns the weights after each step."""
    configured = model.configure(model)
    optimizer, configs = (configured[0][0], configured[1]) if isinstance(configured, tuple) else (configured, [])
    weights = {0: weights_of(model)}
    for step in range(max(record.end for record in records)):
        optimizer = (change and change(step, model, optimizer)) or optimizer
        indices = [index for record in records for index in record.samples.get(step, [])]
        model.zero_grad()
        model.loss(X[indices], Y[indices]).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        for config in configs:
            config["scheduler"].step()
        weights[step + 1] = weights_of(model)
    return weights


def assert_matches_replay(records, model, tolerance=1e-5, **options):
    expected = replay(model, records, **options)
    for record in records:
        for step, weights in record.weights.items():
            torch.testing.assert_close(weights, expected[step], atol=tolerance, rtol=0)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def report_batches_as_taking(seconds):
    """Fix the speed by which this process gets its share of each step. It stays so, so call this in a child peer."""
    count = BatchCounter.count
    BatchCounter.count = lambda self, outcomes, size, _, **options: count(self, outcomes, size, seconds, **options)


def ease_off_until_merged_with(count):
    """Return a function of a peer's stats, for each batch. It sleeps ever longer until `count` peers are in a merge.

    So a joiner that is slow to load its state still gets to contribute before a short run ends.
    """
    seconds = 0.005

    def ease_off(stats):
        nonlocal seconds
        seconds = 0 if stats.peers_merged >= count else min(0.3, 1.3 * seconds)
        time.sleep(seconds)

    return ease_off


def hold_for_peers(count, step, go, *, until_merged=False):
    """At a step, tell a late peer to start, and wait until it is a member, and one of two has asked for the state."""
    ease_off = ease_off_until_merged_with(count)

    def hold(trainer, module):
        if until_merged and go.exists():
            ease_off(trainer.strategy.stats)
        if trainer.global_step == step and not go.exists():
            go.touch()
            wait_until(lambda: trainer.strategy.stats.peers >= count)
            client = trainer.strategy._run.engine.rounds.client
            if count == 2:  # With more members, another may be the one that is asked.
                wait_until(lambda: client.peer.uploads.requests or client.outdated or len(client.members) < 2)

    return on("on_train_batch_start", hold)


_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [SwarmStrategy.__module__, "lightning.fabric", "lightning_fabric", "torch._dynamo", "pytest"]
)


def _serve(payload, connection, environment, warning_filters):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore it.
    torch.set_num_threads(1)
    warnings.resetwarnings()
    warnings.filters.extend(warning_filters)
    try:
        outcome = cloudpickle.loads(payload)()
    except BaseException as error:
        error.__notes__ = [*getattr(error, "__notes__", ()), traceback.format_exc()]
        outcome = error
    connection.send_bytes(cloudpickle.dumps(outcome))


class Process:
    """Calls a function in a child process, under the warning filters of the test that starts it."""

    def __init__(self, function, environment=()):
        self._connection, theirs = _context.Pipe(duplex=False)
        arguments = cloudpickle.dumps(function), theirs, dict(environment), list(warnings.filters)
        self.process = _context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()

    def result(self, seconds=120):
        assert self._connection.poll(seconds), "the peer did not finish"
        outcome = cloudpickle.loads(self._connection.recv_bytes())
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def stop(self):
        self.process.kill()
        self.process.join()
        self._connection.close()


class Peers:
    """Real processes that meet through a real DHT node. The first to be started is the first peer."""

    def __init__(self, addresses, folder):
        self.addresses, self.folder, self.processes = addresses, folder, []
        self.new_run()

    def new_run(self):
        self._first_is_up = None

    def run(self, function, **environment):
        self.processes.append(Process(function, environment))
        return self.processes[-1]

    def start(self, swarm, *, together=1, after=None, prepare=None, **arguments):
        """`together` peers share the first step. `after` is a file to wait for."""
        swarm = {"initial_peers": self.addresses, **swarm}
        is_first = self._first_is_up is None
        first_is_up = self._first_is_up = self._first_is_up or self.folder / f"{len(self.processes)} is up"

        def job():
            if after or not is_first:
                wait_until((after or first_is_up).exists)
            if prepare:
                prepare()
            callbacks = [on("on_train_start", lambda *_: first_is_up.touch()), *arguments.pop("callbacks", ())]
            return train(swarm=swarm, callbacks=callbacks, **arguments)

        return self.run(job, SWARM_STARTING_PEERS=str(together))

    def train(self, swarm, *each, **common):
        """Run one peer for each dictionary of arguments, from the first step to the end."""
        started = [
            self.start(swarm | own.pop("swarm", {}), together=len(each), **common | own) for own in map(dict, each)
        ]
        return [process.result() for process in started]
