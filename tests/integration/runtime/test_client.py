"""`SwarmClient` without a Trainer."""

import pytest

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.member import Contribution
from lightning_swarm.protocol.messages import WORK, Pace, Report
from lightning_swarm.protocol.spec import Spec
from lightning_swarm.runtime.client import RoundStatus, SwarmClient
from lightning_swarm.telemetry.status import ClientStatus
from lightning_swarm.transport.addresses import LOOPBACK
from lightning_swarm.transport.auth.access import Access
from lightning_swarm.transport.auth.identity import Identity
from lightning_swarm.transport.endpoint import Endpoint


@pytest.fixture
def client():
    endpoint = Endpoint(Access(host_maddrs=[LOOPBACK]), Identity())
    client = SwarmClient(endpoint, ProtocolConfig(target_batch_size=32), lambda: None)
    yield client
    client.close()


def test_status_shows_the_members_and_the_quota_of_the_open_step(client):
    assert client.status == ClientStatus()
    client.connect("run", Spec({}), 0, 0)
    contribution = Contribution(Report(), solo=True)
    assert client.run_round((0, WORK), 0, Pace(8, 0.1), contribution) is RoundStatus.MORE
    status = client.status
    assert (status.members, status.resting, status.uploading) == ((client.name,), False, False)
    assert (status.quota_for(0), status.quota_for(1)) == (32, 0)


def test_download_without_a_donor_ends_and_leaves_no_transfer(client):
    client.connect("run", Spec({}), 0, 0)
    assert client.download([], lambda *_: pytest.fail("nothing arrives")) is None
    assert (client.outdated, client.peer.download) == (True, None)
    client.start_over(3, 96)
    assert (client.outdated, client.applied.steps) == (False, 3)
