import os
import threading

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

from lightning_swarm.transport.seed import seed_node
from tests.support.addresses import node  # noqa: F401
from tests.support.harness import Peers
from tests.support.machines import machine  # noqa: F401
from tests.support.simulated_gpu import gpu  # noqa: F401

# They need a virtual environment of their own, and run only when they are named: see `make test-libraries`.
collect_ignore = ["libraries"]
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
torch.set_num_threads(1)
# The default, which listens on every interface, is tried only inside network namespaces.
os.environ["SWARM_HOST_MADDRS"] = "/ip4/127.0.0.1/tcp/0"


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (marker.args or [1])[0]:
            pytest.skip("needs more CUDA devices")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder and variables, and fails if it leaves a network thread or a daemon behind."""
    monkeypatch.chdir(tmp_path)
    swarm = ["PL_INITIAL_PEERS", "INITIAL_PEERS", "SWARM_INVITE", "SWARM_SECRET", "SWARM_SECRET_FILE"]
    for name in [*swarm, "PL_GLOBAL_SEED", "PL_SEED_WORKERS"]:
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lightning-swarm")]
    assert not [child for child in psutil.Process().children() if child.name() == "p2pd"]


@pytest.fixture
def peers(tmp_path):
    with seed_node() as addresses:
        group = Peers(addresses, tmp_path)
        yield group
        for process in group.processes:
            process.stop()
