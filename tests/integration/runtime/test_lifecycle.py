"""Starting and ending: nothing is left behind, and nothing happens outside `fit`."""

import copy
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from lightning_swarm.transport.thread import NetworkThread
from tests.support.addresses import DEAD, read_address, tell_address
from tests.support.flavour import LearningRateFinder, SIGTERMException, Tuner
from tests.support.harness import (
    Net,
    Validated,
    assert_same_run,
    loader,
    make_trainer,
    on,
    train,
    wait_until,
    weights_of,
)
from tests.support.paths import SUPPORT

SWARM = {"target_batch_size": 32}
UNREACHABLE = SWARM | {"initial_peers": DEAD, "network": {"connect_timeout": 0.1}}


def fail(*_):
    raise ZeroDivisionError


ENDINGS = {
    "normal": (lambda trainer, _: setattr(trainer, "should_stop", True), type(None)),
    "exception": (fail, ZeroDivisionError),
    "Ctrl-C": (lambda *_: os.killpg(0, signal.SIGINT), SystemExit),
    "SIGTERM": (lambda *_: os.kill(os.getpid(), signal.SIGTERM), SIGTERMException),
}


def leftovers_after(action):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threads, files, error = set(threading.enumerate()), psutil.Process().num_fds(), None
    try:
        action()
    except BaseException as raised:
        error = raised
    wait_until(lambda: set(threading.enumerate()) <= threads, 5)
    shared = [each.path for each in psutil.Process().memory_maps() if each.path.startswith("/dev/shm")]
    shared = list(filter(os.path.exists, shared))
    return type(error), psutil.Process().children(), shared, psutil.Process().num_fds() - files


@pytest.mark.parametrize("ending", ENDINGS)
def test_peer_says_goodbye_and_leaves_nothing(peers, ending):
    end, expected = ENDINGS[ending]
    swarm = SWARM | {"initial_peers": peers.addresses}
    first = peers.start(SWARM, together=2, model=Net(pause=0.01), max_steps=20)
    callbacks = [on("on_after_backward", end, step=3)]
    leaver = peers.run(
        lambda: leftovers_after(lambda: train(swarm=swarm, callbacks=callbacks, max_steps=20)), SWARM_STARTING_PEERS="2"
    )
    assert leaver.result() == (expected, [], [], 0)
    assert first.result().said("said goodbye")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("swarm", [{"min_peers": 2}, {"initial_peers": DEAD}], ids=["min_peers", "connecting"])
def test_waits_answer_signals(peers, swarm, number):
    waiter = peers.run(lambda: leftovers_after(lambda: train(swarm=SWARM | swarm, max_steps=1)))
    wait_until(lambda: [child.name() for child in psutil.Process(waiter.process.pid).children()] == ["p2pd"])
    os.kill(waiter.process.pid, number)
    error, children, *_ = waiter.result(15)
    assert issubclass(error, SystemExit)
    assert children == []


def test_daemon_does_not_outlive_a_killed_peer(peers, tmp_path):
    peer = peers.start(SWARM | {"min_peers": 2}, callbacks=[tell_address(tmp_path / "up")], max_steps=1)
    read_address(tmp_path / "up")
    (daemon,) = psutil.Process(peer.process.pid).children()
    peer.process.kill()
    wait_until(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE, 10)


def fit_twice(swarm, data, callbacks=()):
    model, trainer = Net(), make_trainer(swarm, max_epochs=1, callbacks=list(callbacks))
    trainer.fit(model, data)
    trainer.fit(model, data)  # The limit is reached, so this does nothing.
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, data)
    return trainer.global_step, trainer.current_epoch, weights_of(model)


def test_second_fit_equals_plain_lightning():
    torch.testing.assert_close(fit_twice(SWARM, loader(8)), fit_twice(None, loader(32)), atol=1e-5, rtol=0)


def test_second_fit_on_two_peers_under_the_same_address(peers, tmp_path):
    swarm = SWARM | {"min_peers": 2}
    first = peers.run(lambda: fit_twice(swarm, loader(8), [tell_address(tmp_path / "1")]))
    address = read_address(tmp_path / "1")
    second = peers.run(lambda: fit_twice(swarm | {"initial_peers": address}, loader(4)))
    torch.testing.assert_close(first.result(), second.result(), atol=0, rtol=0)


def test_validate_test_and_predict_need_no_swarm():
    class Full(Validated):
        test_step = Validated.validation_step

        def predict_step(self, batch):
            return self(batch[1])

    model, swarm, plain = Full(), make_trainer(UNREACHABLE), make_trainer()
    assert swarm.validate(model, loader()) == plain.validate(model, loader())
    assert swarm.test(model, loader()) == plain.test(model, loader())
    torch.testing.assert_close(swarm.predict(model, loader()), plain.predict(model, loader()))


def tunable():
    model = Net(
        lambda model: torch.optim.SGD(model.parameters(), lr=model.lr * bool(model.trainer.estimated_stepping_batches))
    )
    model.lr = 1e-3
    return model


def test_trial_steps_of_lr_find_stay_local():
    model, trainer = tunable(), make_trainer(UNREACHABLE, max_steps=2)
    before = weights_of(model)
    Tuner(trainer).lr_find(model, loader(), num_training=30)
    assert model.lr != 1e-3
    assert (trainer.global_step, torch.equal(weights_of(model), before)) == (0, True)


def test_fit_after_lr_find_starts_from_the_beginning():
    model, trainer = tunable(), make_trainer(SWARM, max_epochs=1)
    Tuner(trainer).lr_find(model, loader(), num_training=30)
    trainer.fit(model, loader())
    assert (trainer.global_step, trainer.strategy.stats.total_samples) == (8, 256)
    record = train(tunable(), swarm=SWARM, callbacks=[LearningRateFinder(num_training_steps=30)], max_epochs=1)
    assert (record.start, record.end, record.stats.total_samples) == (0, 8, 256)


def test_trainer_and_strategy_are_left_as_they_were():
    model, trainer = Net(), make_trainer(SWARM, max_steps=2)
    parts = [trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.precision_plugin, model]
    trainer.fit(model, loader())
    assert not [name for part in parts for name, value in vars(part).items() if "lightning_swarm" in repr(value)]
    trainer.save_checkpoint("after.ckpt")
    assert torch.load("after.ckpt")["lightning_swarm"]["clock"]["step"] == 2
    assert pickle.loads(pickle.dumps(copy.deepcopy(trainer.strategy))).settings == trainer.strategy.settings


def test_compiled_submodule():
    model = Net()
    model.backbone.compile(backend="eager")
    assert_same_run(train(model, swarm=SWARM, max_steps=3), train(data=loader(32), max_steps=3))


def test_import_and_construction_leave_the_process_as_it_was():
    assert json.loads(subprocess.check_output([sys.executable, SUPPORT / "import_probe.py"])) == []


def test_network_thread_computes_on_one_core_and_leaves_the_others_theirs(request):
    async def count():
        return torch.get_num_threads()

    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    thread = NetworkThread()
    request.addfinalizer(thread.stop)
    with ThreadPoolExecutor() as pool:
        later = pool.submit(torch.get_num_threads).result()
    assert (thread.submit(count()).result(), torch.get_num_threads(), later) == (1, 3, 3)
