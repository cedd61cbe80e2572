"""Each way of saving memory leaves the result as it was."""

import pytest
import torch

from lightning_swarm import SwarmError
from tests.support import scenarios
from tests.support.harness import (
    Net,
    assert_matches_replay,
    assert_one_model,
    assert_same_run,
    frozen,
    hold_for_peers,
    loader,
    on,
    train,
)
from tests.support.machines import one_device
from tests.support.models import GAN, Branching, adam, assert_resumes, fp16
from tests.support.scenarios import CHANGES, STEPS, Changing, reference

SWARM = {"target_batch_size": scenarios.TARGET}
WIDE = 1024  # bitsandbytes keeps tensors of under 4,096 values in 32 bits.
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers", "ignore:Checkpoint directory", "ignore:Be aware")


def state_of(trainer, model):
    optimizer = trainer.optimizers[0]
    state = optimizer.state[model.backbone[0].weight]
    return type(optimizer).__name__, {key: torch.as_tensor(value).cpu() for key, value in state.items()}


def own_8bit(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=1e-3)


@one_device
@pytest.mark.parametrize(
    ("configure", "setting", "name"),
    [
        pytest.param(own_8bit, None, "AdamW8bit", marks=pytest.mark.exhaustive),
        pytest.param(adam, "8bit", "AdamW8bit", marks=pytest.mark.exhaustive),
        (adam, "paged_8bit", "PagedAdamW8bit"),
    ],
    ids=["the module's own", "8bit", "paged_8bit"],
)
def test_late_joiner_with_8_bit_state_stays_bit_identical(peers, tmp_path, accelerator, configure, setting, name):
    swarm = {"target_batch_size": 32, "grad_compression": "fp16", "state_averaging_compression": "fp16"}
    swarm |= {"memory": {"optimizer_state": setting}}
    common = {"max_steps": 20, "extra": state_of, "accelerator": accelerator}
    hold = [hold_for_peers(2, 5, tmp_path / "go", until_merged=True)]
    first = peers.start(swarm, model=Net(configure, width=WIDE, pause=0.02), callbacks=hold, **common)
    late = peers.start(swarm, model=Net(configure, width=WIDE, seed=1), after=tmp_path / "go", **common)
    first, late = first.result(), late.result()
    assert_one_model(first, late)
    assert (late.extra[0], late.extra[1]["state1"].dtype, late.stats.samples > 0) == (name, torch.uint8, True)
    torch.testing.assert_close(late.extra[1], first.extra[1], atol=0, rtol=0)


@one_device
def test_8_bit_state_resumes_bit_for_bit_across_changes(accelerator):
    callbacks = [
        on("on_train_batch_start", scenarios.other_class, step=3),
        on("on_train_batch_start", scenarios.add_group, step=4),
    ]
    options = {"swarm": SWARM | {"memory": {"optimizer_state": "8bit"}}, "accelerator": accelerator, "max_steps": 9}
    assert_resumes(lambda: frozen(Net(adam, width=WIDE)), [2, 3, 6], lambda: callbacks, **options)
    record = train(frozen(Net(adam, width=WIDE)), callbacks=callbacks, extra=state_of, **options)
    assert record.extra[0] == "Adam8bit"
    assert record.rates[8] == pytest.approx([rate * 0.97**8 for rate in (0.007, 0.011, 0.013)])


def test_paged_state_in_32_bits_equals_torch():
    record = train(Net(adam), swarm=SWARM | {"memory": {"optimizer_state": "paged"}}, max_steps=5, extra=state_of)
    assert record.extra[0] == "PagedAdamW"
    assert_same_run(record, train(Net(adam), swarm=SWARM, max_steps=5), 1e-4)


def test_optimizer_without_a_counterpart_is_refused():
    with pytest.raises(SwarmError, match="not with SGD"):
        train(swarm=SWARM | {"memory": {"optimizer_state": "8bit"}}, max_steps=1)


@one_device
@pytest.mark.parametrize(
    "wanted", [torch.nn.Sequential, "Sequential", ["back*"], ["backbone", torch.nn.Linear]], ids=str
)
def test_activation_checkpointing_recomputes_and_changes_nothing(accelerator, wanted):
    records = []
    for memory in {}, {"activation_checkpointing": wanted}:
        model, passes = Net(norm=True), []
        model.backbone.insert(1, torch.nn.Dropout(0.3))
        model.backbone[1].register_forward_pre_hook(lambda *_, passes=passes: passes.append(1))
        torch.manual_seed(0)
        swarm = SWARM | {"memory": memory}
        records.append(
            train(model, swarm=swarm, accelerator=accelerator, max_steps=3, extra=lambda _, m: m.state_dict())
        )
        assert len(passes) == (12 if memory else 6)
        assert "forward" not in vars(model.backbone)
    torch.testing.assert_close(records[1].extra, records[0].extra, atol=0, rtol=0)


def test_activation_checkpointing_of_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'Block', which matches no module.*Sequential, Linear"):
        train(swarm=SWARM | {"memory": {"activation_checkpointing": ["Block"]}}, max_steps=1)


@pytest.fixture
def _visiting_the_host(monkeypatch):
    """On a CPU there is nothing to offload. This makes the parameters take the trip all the same."""
    monkeypatch.setattr("lightning_swarm.training.optim.offload.is_on_host", lambda tensor: False)


@pytest.mark.usefixtures("_visiting_the_host")
@one_device
@pytest.mark.parametrize("option", ["offload_optimizer", "reuse_grad_buffers"])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_option_survives_every_change(accelerator, option, change):
    record = train(
        Changing("one cycle", {4: change}), swarm=SWARM | {option: True}, accelerator=accelerator, max_steps=STEPS
    )
    assert_same_run(record, reference("one cycle", {4: change}))


@pytest.mark.usefixtures("_visiting_the_host")
@one_device
@pytest.mark.parametrize("memory", [{}, {"optimizer_state": "8bit"}], ids=str)
def test_offloaded_update_runs_on_a_host_copy_and_resumes(accelerator, memory):
    seen = []

    def watch(trainer, model):
        weight, optimizer = model.head.weight, trainer.optimizers[0]
        home = weight.data_ptr()
        optimizer.register_step_post_hook(lambda *_: seen.append(weight.is_cpu and weight.data_ptr() != home))

    def on_host(trainer, model):
        assert all(
            torch.as_tensor(value).is_cpu for state in trainer.optimizers[0].state.values() for value in state.values()
        )

    callbacks = [on("on_train_start", watch), on("on_train_batch_end", on_host)]
    swarm = SWARM | {"offload_optimizer": True, "memory": memory}
    assert_resumes(
        lambda: Net(adam, width=WIDE), [2], lambda: callbacks, swarm=swarm, accelerator=accelerator, max_steps=4
    )
    assert seen == [True] * 6


@one_device
def test_reused_buffers_are_exact_on_peers_with_short_batches(peers, accelerator):
    def one_buffer(trainer, model):
        assert model.head.bias.grad.untyped_storage().data_ptr() == model.head.weight.grad.untyped_storage().data_ptr()

    records = peers.train(
        {"target_batch_size": 48},
        {
            "swarm": {"reuse_grad_buffers": True},
            "data": loader(8, 27),
            "callbacks": [on("on_after_backward", one_buffer)],
        },
        {},
        accelerator=accelerator,
        max_steps=10,
    )
    assert_one_model(*records)
    assert_matches_replay(records, Net())


def test_reused_buffers_with_overflows_and_unused_parameters():
    swarm = {"target_batch_size": 32, "reuse_grad_buffers": True}
    scaler = fp16(init_scale=2.0**14, growth_interval=6, growth_factor=16.0)
    record = train(Branching(True), swarm=swarm, max_steps=6, extra=lambda _, model: model.seen, **scaler)
    assert record.extra == [(False, True)] * 6
    assert record.stats.dropped_batches["not finite"] == sum(map(len, record.samples.values())) / 8 - 6 * 4 > 0
    record.samples = {step: samples[-32:] for step, samples in record.samples.items()}
    assert_matches_replay([record], Branching(True), tolerance=2e-2)
    with pytest.raises(SwarmError, match="Switch reuse_grad_buffers off"):
        train(swarm=swarm, max_steps=6, **fp16(growth_interval=2, growth_factor=16.0))
    with pytest.raises(SwarmError, match="manual optimization"):
        train(GAN(), swarm=swarm, max_steps=1)


@pytest.mark.parametrize("same_base", [True, False])
def test_frozen_weights_are_sent_only_if_they_differ(peers, tmp_path, same_base):
    def sent(trainer, model):
        return trainer.strategy.stats.bytes_sent

    model, other = (frozen(Net(width=100_000)) for _ in range(2))
    other.head.weight.data.zero_()
    other.backbone[0].weight.data[-1, -1] += not same_base
    first, late = peers.train(SWARM, {"model": model}, {"model": other}, max_steps=1, extra=sent)
    assert_one_model(first, late)
    head, base_weight = 800_000, 2_400_000
    assert first.extra == pytest.approx(2 * head + (0 if same_base else base_weight), rel=0.02)


@one_device
def test_estimate_at_the_start_and_advice_when_memory_runs_out(accelerator):
    record = train(Net(adam, width=100_000), swarm=SWARM, accelerator=accelerator, max_steps=1)
    assert record.said("weights 3.6 MB, gradients 3.6 MB, accumulator 3.6 MB, optimizer state 7.2 MB")
    too_much = on("on_after_backward", lambda _, model: torch.empty(2**50, device=model.device))
    advice = r'(?s)"8bit"\} would save 5.4 MB.*reuse_grad_buffers=True would save 3.6 MB.*activation_checkpointing'
    with pytest.raises(RuntimeError, match=advice):
        train(Net(adam, width=100_000), swarm=SWARM, callbacks=[too_much], accelerator=accelerator, max_steps=1)
