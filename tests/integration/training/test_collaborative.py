"""`CollaborativeOptimizer`, from plain loops and from Fabric."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, StepLR

from lightning_swarm import Change, CollaborativeOptimizer, SwarmError
from tests.support.harness import (
    Net,
    assert_matches_replay,
    assert_one_model,
    assert_same_run,
    ease_off_until_merged_with,
    frozen,
    loader,
    train,
    under,
    wait_until,
)
from tests.support.loops import CLIP, decaying_adam, train_plain
from tests.support.machines import one_device, own_seed, two_devices
from tests.support.models import Stream
from tests.support.paths import DATA

SWARM = {"target_batch_size": 32}
interfaces = pytest.mark.parametrize("fabric", [None, {}], ids=["plain", "Fabric"])


def paced(seed=0):
    return Net(decaying_adam, seed=seed, pause=0.01)


@one_device
@interfaces
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reuse_grad_buffers": True},
        {"offload_optimizer": True},
        {"memory": {"activation_checkpointing": "backbone"}},
    ],
    ids=str,
)
def test_lone_peer_equals_plain_lightning(accelerator, fabric, options):
    record = train_plain(SWARM | options, fabric=fabric, device=accelerator, max_epochs=2)
    assert_same_run(record, train(Net(decaying_adam), loader(32), max_epochs=2, gradient_clip_val=CLIP))
    assert (record.end, record.final_epoch, record.stats.samples) == (16, 2, 512)
    assert record.stats.loss > 0


@one_device
@interfaces
def test_two_peers_equal_plain_pytorch(peers, accelerator, fabric):
    swarm = {"target_batch_size": 48, "initial_peers": peers.addresses, "min_peers": 2}
    job = partial(train_plain, swarm, model=paced(), fabric=fabric, device=accelerator, max_steps=12)
    records = [each.result() for each in [peers.run(partial(job, data=loader(size))) for size in (8, 5)]]
    assert_one_model(*records)
    assert_matches_replay(records, paced(), clip=CLIP)
    assert all(record.samples for record in records)


@under()
def test_joiner_takes_over_the_state_and_the_planned_changes(peers, tmp_path, algorithm):
    change = Change(step=2, unfreeze=["backbone"], optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9))
    swarm = SWARM | algorithm | {"initial_peers": peers.addresses, "changes": [change]}

    ease_off = ease_off_until_merged_with(2)

    def hold(swarm):
        if swarm.global_step > 4:
            ease_off(swarm.stats)
        if swarm.global_step == 4:
            (tmp_path / "go").touch()
            wait_until(lambda: swarm.stats.peers == 2)

    def join():
        wait_until((tmp_path / "go").exists)
        return train_plain(swarm, model=frozen(paced(seed=1)), max_epochs=4)

    first = peers.run(lambda: train_plain(swarm, model=frozen(paced()), each=hold, max_epochs=4))
    late, first = peers.run(join).result(), first.result()
    assert (late.start >= 4, late.end, late.final_epoch, late.stats.samples > 0) == (True, 32, 4, True)
    assert torch.equal(late.weights[32], first.weights[32])
    assert late.extra["lr_schedulers"] == first.extra["lr_schedulers"]
    assert (late.stats.repairs, late.extra["lightning_swarm"]["optimization"]["changes_made"]) == (0, [0])


def test_plain_loop_trains_beside_the_trainer(peers):
    swarm = SWARM | {"initial_peers": peers.addresses, "min_peers": 2}
    plain = peers.run(lambda: train_plain(swarm, model=paced(), max_steps=10))
    trainer = peers.run(lambda: train(paced(), swarm=swarm, max_steps=10, gradient_clip_val=CLIP))
    assert_matches_replay([plain.result(), trainer.result()], paced(), clip=CLIP)


@two_devices
def test_fabric_on_two_devices_beside_one(peers, machine, accelerator):
    swarm = {"target_batch_size": 64, "initial_peers": peers.addresses, "min_peers": 2}
    job = partial(train_plain, swarm, device=accelerator, max_steps=10)
    ranks = machine(lambda: job(model=paced(own_seed()), data=loader(shuffle=True), fabric={"devices": 2}))
    single = peers.run(lambda: job(model=paced()))
    records = [*ranks.results(), single.result()]
    assert_one_model(*records)
    assert_matches_replay(records, paced(), clip=CLIP)
    assert all(record.samples for record in records)
    assert not set(min(records[0].samples.items())[1]) & set(min(records[1].samples.items())[1])


@one_device
@pytest.mark.parametrize("through", ["scaler", "Fabric"])
def test_fp16_is_unscaled_and_an_overflow_costs_a_batch(accelerator, through):
    from lightning.fabric.plugins import MixedPrecision

    scaler = torch.amp.GradScaler(accelerator, init_scale=2.0**20)
    fabric = {"plugins": [MixedPrecision("16-mixed", accelerator, scaler)]}
    options = {"scaler": scaler} if through == "scaler" else {"fabric": fabric}
    record = train_plain(SWARM | {"max_grad_norm": None}, device=accelerator, max_steps=4, **options)
    overflows = record.stats.dropped_batches["not finite"]
    assert record.extra["scaler"]["scale"] == 2.0 ** (20 - overflows) < 2.0**20
    record.samples[0] = record.samples[0][8 * overflows :]
    assert_matches_replay([record], Net(decaying_adam), tolerance=2e-3)


@under("exact", "diloco")
@interfaces
def test_resumed_run_equals_an_unbroken_one(algorithm, fabric):
    whole = train_plain(SWARM | algorithm, fabric=fabric, max_steps=12)
    torch.save(train_plain(SWARM | algorithm, fabric=fabric, max_steps=3).extra, "saved.pt")
    checkpoint = torch.load("saved.pt", weights_only=True)
    resumed = train_plain(SWARM | algorithm, model=paced(seed=1), fabric=fabric, checkpoint=checkpoint, max_steps=12)
    assert (resumed.start, resumed.final_epoch) == (3, 1)
    assert_same_run(resumed, whole, tolerance=1e-7 if algorithm else 0)  # A merge at a limit rounds otherwise.


def test_stored_checkpoint_of_format_1_resumes():
    checkpoint = torch.load(DATA / "plain-format-1.pt", weights_only=True)
    resumed = train_plain(SWARM, model=paced(seed=1), checkpoint=checkpoint, max_steps=6)
    assert resumed.start == 3
    assert_same_run(resumed, train_plain(SWARM, max_steps=6))


def test_sharded_model_is_refused(peers):
    def job():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import distribute_module

        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = distribute_module(torch.nn.Linear(2, 2), init_device_mesh("cpu", (1,)))
        CollaborativeOptimizer(model, torch.optim.SGD(model.parameters()), **SWARM)

    with pytest.raises(ValueError, match=r"is sharded \(DTensor\)"):
        peers.run(job, GLOO_SOCKET_IFNAME="lo").result()


@pytest.fixture
def parts():
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def test_limits_can_be_raised_epoch_by_epoch(parts):
    model, optimizer = parts
    options = SWARM | {"scheduler": lambda each: StepLR(each, 1, 0.5), "scheduler_interval": "epoch"}
    data, seen, ends = loader(size=64), [], []
    with CollaborativeOptimizer(model, optimizer, **options) as swarm:
        for epoch in range(3):
            for indices, x, y in swarm.batches(data, max_epochs=epoch + 1):
                seen += indices.tolist()
                model.loss(x, y).backward()
                swarm.step()
            ends.append((swarm.global_step, optimizer.param_groups[0]["lr"]))
    assert ends == [(2, 0.05), (4, 0.025), (6, 0.0125)]
    assert seen == [*range(64)] * 3


@pytest.mark.parametrize("reuse", [False, True])
def test_zero_grad_and_skipped_batches_do_no_harm(parts, reuse):
    model, optimizer = parts
    reference, used = copy.deepcopy(model), []
    with CollaborativeOptimizer(model, optimizer, **SWARM, reuse_grad_buffers=reuse) as swarm:
        for number, (_, x, y) in enumerate(swarm.batches(loader(), max_steps=1)):
            optimizer.zero_grad(set_to_none=False)
            model.zero_grad(set_to_none=False)
            if number % 2:
                used.append((x, y))
                model.loss(x, y).backward()
                swarm.step()
    reference.loss(*map(torch.cat, zip(*used, strict=True))).backward()
    torch.testing.assert_close(model.head.weight, reference.head.weight - 0.1 * reference.head.weight.grad)
    assert (len(used), "zero_grad" in vars(model)) == (4, False)


@pytest.mark.parametrize(
    ("after_backward", "message"),
    [
        (lambda swarm: swarm.optimizers[0].step(), r"SGD.step\(\) was called directly.*CollaborativeOptimizer"),
        (lambda swarm: swarm.step() and swarm.schedulers[0].step(), "has stepped a scheduler that the swarm steps"),
        (lambda swarm: None, r"not followed by step\(\)"),
        (lambda swarm: [swarm.step(), swarm.step()], "needs a new batch"),
        (lambda swarm: swarm.load_state_dict({}), "Load it before `with`"),
    ],
    ids=["optimizer.step", "scheduler.step", "no step", "two steps", "late load"],
)
def test_loop_that_would_train_wrongly_is_stopped(parts, after_backward, message):
    model, optimizer = parts

    def run():
        with CollaborativeOptimizer(model, optimizer, scheduler=ExponentialLR(optimizer, 0.9), **SWARM) as swarm:
            for _, x, y in swarm.batches(loader(), max_steps=3):
                model.loss(x, y).backward()
                after_backward(swarm)

    with pytest.raises(SwarmError, match=message):
        run()


def test_bad_arguments_are_refused_with_the_fix(parts):
    model, optimizer = parts
    for options, message in [
        ({"max_grad_norm": 0}, "max_grad_norm must be a number above 0"),
        ({"scheduler_interval": "batch"}, "scheduler_interval must be"),
        ({"inital_peers": []}, "CollaborativeOptimizer has no option 'inital_peers'. Did you mean 'initial_peers'"),
    ]:
        with pytest.raises(ValueError, match=message):
            CollaborativeOptimizer(model, optimizer, **SWARM, **options)
    with pytest.raises(SwarmError, match="not connected"):
        CollaborativeOptimizer(model, optimizer, **SWARM).step()
    with CollaborativeOptimizer(model, optimizer, **SWARM) as swarm, pytest.raises(SwarmError, match="has no length"):
        next(swarm.batches(torch.utils.data.DataLoader(Stream(), 8), max_epochs=1))
    ExponentialLR(optimizer, 0.9)
    with pytest.raises(ValueError, match="has a scheduler that the swarm was not given"):
        CollaborativeOptimizer(model, optimizer, **SWARM)


def test_plain_loop_imports_no_lightning_and_still_speaks():
    code = """if True:
        import sys, torch
        from lightning_swarm import CollaborativeOptimizer
        model = torch.nn.Linear(2, 1)
        with CollaborativeOptimizer(model, torch.optim.SGD(model.parameters()), target_batch_size=4) as swarm:
            for batch in swarm.batches([torch.ones(2, 2)], max_steps=3):
                model(batch).mean().backward()
                swarm.step()
        print(swarm.global_step, [name for name in ("lightning", "pytorch_lightning") if name in sys.modules])
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "3 []", done.stderr
    assert "has started a swarm" in done.stderr
