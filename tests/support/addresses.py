"""Addresses, secrets and DHT nodes for tests that connect."""

import contextlib

import pytest

from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.auth.access import Access
from lightning_swarm.transport.seed import running
from tests.support.harness import on, wait_until

SECRET, OTHER_SECRET = "correct horse battery", "another secret entirely"


def private_file(path, content):
    path.write_bytes(content)
    path.chmod(0o600)
    return str(path)


def tell_address(path):
    return on("on_train_start", lambda trainer, _: path.write_text(",".join(trainer.strategy.addresses) + "\n"))


def read_address(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return path.read_text()


DEAD = "/ip4/127.0.0.1/tcp/9/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


@pytest.fixture
def node(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(secret=SECRET, initial_peers=()):
            file = secret and private_file(tmp_path / secret, secret.encode())
            access = Access(host_maddrs=[LOOPBACK], initial_peers=list(initial_peers), secret_file=file)
            endpoint, thread = stack.enter_context(running(access))
            endpoint.run = lambda coroutine: thread.submit(coroutine).result(20)
            return endpoint

        yield start
