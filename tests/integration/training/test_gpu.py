"""What differs on a GPU: queued work, memory formats, random state and device memory."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from lightning_swarm import DiLoCo
from lightning_swarm.runtime.client import SwarmClient
from lightning_swarm.training.memory import activations
from lightning_swarm.training.optim import blueprint
from tests.support.harness import (
    ALGORITHMS,
    Net,
    assert_matches_replay,
    assert_one_model,
    hold_for_peers,
    loader,
    make_trainer,
    on,
    train,
    under,
)
from tests.support.machines import one_device
from tests.support.models import adam, fp16
from tests.support.simulated_gpu import any_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


@any_gpu
@pytest.mark.parametrize("setting", [*ALGORITHMS, "16-mixed", "reused buffers", "reused buffers in 16-mixed"])
def test_device_is_still_busy_when_the_next_batch_begins(gpu, setting):
    busy = []
    callbacks = [
        on("on_before_backward", lambda *_: gpu.work(0.1)),
        on("on_train_batch_start", lambda *_: busy.append(gpu.busy), step=1),
    ]
    swarm = {"target_batch_size": 32, "reuse_grad_buffers": "reused" in setting, **ALGORITHMS.get(setting, {})}
    options = fp16(gpu.name, init_scale=8.0) if "16" in setting else {"accelerator": gpu.name}
    data = loader(pin_memory=gpu.name == "cuda")
    make_trainer(swarm, callbacks=callbacks, max_steps=2, **options).fit(Quiet(), data)
    assert busy[1:] == [True] * 3


class Quiet(Net):
    """Reads nothing from the device."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch[1:])
        self.log("loss", loss)
        return loss


class Spoilt(Net):
    """Every third batch is not finite."""

    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(*batch[1:]) * torch.nan if self.calls % 3 == 0 else super().training_step(batch, batch_idx)


@any_gpu
@under("exact", "diloco")
def test_late_news_of_an_overflow_leaves_every_step_whole(gpu, algorithm):
    record = train(Spoilt(), swarm={"target_batch_size": 32, **algorithm}, accelerator=gpu.name, max_steps=6)
    assert [len(samples) for samples in record.samples.values()] == [32] * 6
    assert record.stats.dropped_batches == {"not finite": 11}
    assert_matches_replay([record], Net())


@one_device
@pytest.mark.parametrize(
    "swarm",
    [
        {},
        {"grad_compression": "4bit"},
        {"delay_grad_averaging": True, "grad_compression": "8bit"},
        ALGORITHMS["diloco"],
    ],
    ids=["exact", "4bit", "delayed 8bit", "diloco"],
)
def test_network_thread_gets_only_host_memory(peers, accelerator, swarm):
    kinds = set()

    def spy():
        run_round = SwarmClient.run_round

        def note(client, key, samples, pace, contribution, **options):
            kinds.add(type(contribution and contribution.vector))
            return run_round(client, key, samples, pace, contribution, **options)

        SwarmClient.run_round = note

    common = {"model": Net(pause=0.01), "prepare": spy, "extra": lambda *_: kinds, "accelerator": accelerator}
    records = peers.train({"target_batch_size": 64, **swarm}, {}, {}, max_steps=7, **common)
    assert_one_model(*records)
    assert records[0].extra == {type(None), np.ndarray}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "swarm",
    [
        {},
        {"grad_compression": "4bit"},
        {"delay_grad_averaging": True},
        {"algorithm": DiLoCo(3)},
        {"algorithm": DiLoCo(3, compression="sparse")},
    ],
    ids=["exact", "4bit", "delayed", "diloco", "sparse"],
)
def test_gpu_and_cpu_end_as_one_model(peers, swarm):
    model = Net(adam, width=1024, pause=0.01)
    each = {"accelerator": "cuda"}, {"accelerator": "cpu"}
    on_gpu, on_cpu = peers.train({"target_batch_size": 64, **swarm}, *each, model=model, max_steps=60)
    assert torch.equal(on_gpu.weights[60], on_cpu.weights[60])
    assert on_gpu.stats.samples > 0 < on_cpu.stats.samples
    if "algorithm" in swarm:  # The outer step gives the same bits on any hardware.
        assert_one_model(on_gpu, on_cpu)


class Convolutional(Net):
    def __init__(self, memory_format, channels, **options):
        super().__init__(lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True), pause=0.02, **options)
        self.conv = nn.Conv2d(3, channels, 2, padding=1).to(memory_format=memory_format)

    def forward(self, x):
        return super().forward(x) + self.conv(x.view(-1, 3, 2, 1)).tanh().mean((1, 2, 3))[:, None]


@one_device
@pytest.mark.parametrize(
    ("state", "joiners_format", "channels"),
    [
        pytest.param(None, torch.channels_last, 4, marks=pytest.mark.exhaustive),
        (None, torch.contiguous_format, 4),
        ("8bit", torch.channels_last, 400),
        pytest.param("paged_8bit", torch.channels_last, 10_000, marks=pytest.mark.exhaustive),
    ],
    ids=["fused", "fused, unlike formats", "8bit", "paged"],
)
def test_joiner_of_a_channels_last_model_stays_bit_identical(
    peers, tmp_path, accelerator, state, joiners_format, channels
):
    swarm = {"target_batch_size": 32, "memory": {"optimizer_state": state}}
    common = {"accelerator": accelerator, "max_steps": 12}
    hold = [hold_for_peers(2, 3, tmp_path / "go")]
    first = peers.start(swarm, model=Convolutional(torch.channels_last, channels), callbacks=hold, **common)
    late = peers.start(swarm, model=Convolutional(joiners_format, channels, seed=1), after=tmp_path / "go", **common)
    assert_one_model(first.result(), late.result())


def stepped(kind, device):
    weight = nn.Parameter(torch.ones(2**20, device=device))
    optimizer, weight.grad = kind([weight]), torch.ones_like(weight)
    optimizer.step()
    return optimizer, optimizer.state[weight]


def test_old_state_is_dropped_before_the_new_one_is_built():
    optimizer, _ = stepped(torch.optim.Adam, "cpu")
    held = []
    optimizer.register_load_state_dict_pre_hook(lambda each, _: held.append(len(each.state)))
    blueprint.load_state_dict(optimizer, copy.deepcopy(optimizer.state_dict()))
    assert (held, len(optimizer.state)) == ([0], 1)


@pytest.mark.gpu
def test_paged_state_is_loaded_into_the_buffers_that_exist():
    import bitsandbytes

    optimizer, before = stepped(bitsandbytes.optim.PagedAdamW, "cuda")
    buffer, saved = before["state1"], copy.deepcopy(optimizer.state_dict())
    expected = buffer.clone()
    optimizer.step()
    blueprint.load_state_dict(optimizer, saved)
    (after,) = optimizer.state.values()
    assert after["state1"] is buffer
    assert torch.equal(buffer, expected)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64) if norm else nn.Identity(), nn.Dropout(0.5))

    def forward(self, hidden_states):
        return self.layers(hidden_states).square()


def after_one_pass(block, device):
    torch.manual_seed(0)
    block(hidden_states=torch.randn(8, 6, device=device)).sum().backward()
    return [parameter.grad for parameter in block.parameters()], list(block.buffers())


@one_device
def test_checkpointed_block_called_by_keyword_repeats_its_dropout(accelerator, monkeypatch):
    checkpoint, positional = activations.checkpoint, []

    def spy(function, *args, **options):
        positional.extend(args)
        return checkpoint(function, *args, **options)

    monkeypatch.setattr(activations, "checkpoint", spy)
    block = copy.deepcopy(plain := Block(norm=True).to(accelerator))
    block.forward = activations.checkpointed_forward(block)
    torch.testing.assert_close(after_one_pass(block, accelerator), after_one_pass(plain, accelerator), atol=0, rtol=0)
    assert [value.shape for value in positional] == [(8, 6)]  # Where `checkpoint` looks for a GPU's random state.


@one_device
@pytest.mark.parametrize("norm", [False, True])
def test_checkpointed_block_compiles(accelerator, norm):
    block = copy.deepcopy(plain := Block(norm).to(accelerator))
    plain.layers[2].p = block.layers[2].p = 0.0
    block.forward = activations.checkpointed_forward(block)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        after_one_pass(compiled, accelerator), after_one_pass(plain, accelerator), atol=1e-4, rtol=1e-4
    )
