"""Peers on separate hosts, which are network namespaces: the defaults, firewalls, NAT, partitions and slow links."""

import contextlib
import io
import os
import threading

import pytest
import torch

from benchmarks import network
from lightning_swarm.transport.auth.access import choose_access
from lightning_swarm.transport.seed import running
from tests.support.harness import Net, assert_matches_replay, assert_one_model, on, train, wait_until

pytestmark = pytest.mark.skipif(not network.is_available(), reason="needs root, iproute2 and nftables")
SWARM = {"target_batch_size": 48}


class Site:
    """Starts peers on hosts, as a user would: with the default addresses, and the first one's invite."""

    def __init__(self, peers, folder):
        self._peers, self._folder, self._invite = peers, folder, folder / "invite"

    def start(self, host, swarm=SWARM, together=1, callbacks=(), **arguments):
        is_first, invite = not self._peers.processes, self._invite

        def job():
            host.enter()
            del os.environ["SWARM_HOST_MADDRS"]
            if not is_first:
                wait_until(invite.exists)
                os.environ["SWARM_INVITE"] = invite.read_text()
            printed = io.StringIO()
            tell = on("on_train_start", lambda *_: is_first and write(invite, printed.getvalue().split()[-1]))
            with contextlib.redirect_stdout(printed):
                return train(swarm=swarm, callbacks=[tell, *callbacks], **{"model": Net(pause=0.01)} | arguments)

        return self._peers.run(job, SWARM_STARTING_PEERS=str(together))

    def seed(self, host):
        invite = self._invite

        def job():
            host.enter()
            del os.environ["SWARM_HOST_MADDRS"]
            with running(choose_access(None, None, relay=True)) as (endpoint, _):
                write(invite, endpoint.invite(None))
                threading.Event().wait()

        return self._peers.run(job)


def write(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


@pytest.fixture
def site(peers, tmp_path):
    return Site(peers, tmp_path)


def wide_net(width):
    return Net(lambda model: torch.optim.SGD(model.parameters(), lr=0.1 / width), width=width, pause=0.01)


def assert_all_trained(records):
    assert_one_model(*records)
    assert all(record.stats.samples > 0 for record in records)


def test_printed_invite_is_all_that_another_machine_needs(site):
    with network.hosts(2) as (one, two):
        first = site.start(one, SWARM | {"run_id": "my run"}, together=2, max_steps=6)
        records = [site.start(two, max_steps=6).result(), first.result()]
    assert_all_trained(records)
    assert_matches_replay(records, Net())
    assert records[1].said("10.77.1.2")
    assert records[1].said("works within this network only")
    assert not any(record.said("swarm1_") or record.said("as a client") for record in records)


def test_first_peer_without_a_network_says_that_its_address_is_of_no_use(site):
    with network.hosts(1) as (host,):
        network._run(host.namespace, "ip link del eth0")
        assert site.start(host, max_steps=1).result().said("address is of no use to other machines")


def test_peers_behind_a_firewall_and_a_router_find_out_and_train_as_clients(site):
    with network.hosts(3) as (public, walled, router), router.as_router() as home:
        walled.refuse_calls()
        started = [site.start(host, together=3, max_steps=8) for host in (public, walled, home)]
        records = [each.result() for each in started]
    assert_all_trained(records)
    assert_matches_replay(records, Net())
    assert [record.said("takes part as a client") for record in records] == [False, True, True]


def test_two_peers_behind_routers_train_through_a_seed_node(site):
    wide = {"model": wide_net(5000), "max_steps": 8}  # Far more bytes than a stock relay passes.
    with network.hosts(3) as (public, one, two), one.as_router() as here, two.as_router() as there:
        site.seed(public)
        started = [site.start(host, SWARM | {"min_peers": 2}, **wide) for host in (here, there)]
        records = [each.result() for each in started]
    assert_all_trained(records)
    assert all(record.said("takes part as a client") and not record.said("out of reach") for record in records)


def test_peer_behind_a_forwarded_port_is_called_at_the_routers_address(site):
    with network.hosts(3) as (public, one, two), one.as_router(4001) as here, two.as_router(4001) as there:
        site.seed(public)
        swarm = SWARM | {"min_peers": 2, "host_maddrs": "/ip4/0.0.0.0/tcp/4001"}
        records = [each.result() for each in [site.start(host, swarm, max_steps=8) for host in (here, there)]]
    assert_all_trained(records)
    assert records[0].said("INITIAL_PEERS=/ip4/10.77.2.2/tcp/4001/")


def until_all_are_back(count, step):
    return on(
        "on_train_batch_start", lambda trainer, _: wait_until(lambda: trainer.strategy.stats.peers == count), step
    )


@pytest.mark.parametrize(("victim", "outward"), [(0, True), (2, False)], ids=["coordinator", "follower, one way"])
def test_member_that_is_cut_off_for_a_moment_replays(site, tmp_path, victim, outward):
    swarm = SWARM | {"network": {"heartbeat_timeout": 2.0}}
    with network.hosts(3) as hosts:
        away = hosts[victim]
        hooks = [
            on("on_after_backward", lambda *_: away.cut(outward=outward), step=5),
            on("on_train_batch_start", lambda *_: away.heal(), step=20),
        ]
        own = [hooks * (host is hosts[1]) + [until_all_are_back(3, 21)] for host in hosts]
        started = [site.start(host, swarm, 3, each, max_steps=50) for host, each in zip(hosts, own, strict=True)]
        records = [each.result() for each in started]
    assert_one_model(*records)
    assert (records[victim].stats.replays, records[victim].stats.downloads) == (1, bool(victim))
    assert records[victim].weights.keys() == set(range(51))


def test_two_sides_of_a_partition_become_one_model_again(site):
    swarm = SWARM | {"network": {"heartbeat_timeout": 1.0}}
    with network.hosts(2) as (one, two):
        hooks = [
            on("on_after_backward", lambda *_: one.cut(), step=3),
            on("on_train_batch_start", lambda *_: one.heal(), step=40),
            until_all_are_back(2, 41),
        ]
        slow = site.start(one, swarm, 2, model=Net(pause=0.05), max_steps=70)
        fast = site.start(two, swarm, 2, hooks, max_steps=70).result()
        slow = slow.result()
    assert slow.said("in place of its own at step")
    assert not slow.weights[6].equal(fast.weights[6])
    assert slow.weights[70].equal(fast.weights[70])
    assert fast.stats.downloads == 1


def test_saturated_links_lose_no_member(site):
    swarm = SWARM | {"network": {"heartbeat_timeout": 1.5}}
    with network.hosts(3, mbit=8, round_trip=0.05) as hosts:
        started = [site.start(host, swarm, 3, model=wide_net(40_000), max_steps=3) for host in hosts]
        records = [each.result() for each in started]
    assert_one_model(*records)
    assert not any(record.said("out of reach") or record.said("sits out") for record in records)
    gradient_bytes, contributions = 4 * len(records[0].weights[0]), sum(len(record.samples) for record in records)
    assert sum(record.stats.bytes_sent for record in records) > gradient_bytes * (3 * 2 + contributions * 2 / 3)


def test_piece_that_takes_longer_than_the_timeouts_loses_no_member(site):
    swarm = SWARM | {"next_chunk_timeout": 2.0, "network": {"heartbeat_timeout": 1.5}}
    with network.hosts(2) as hosts:
        throttle = on("on_train_start", lambda *_: [host.shape(1.5) for host in hosts])
        own = zip(hosts, [[], [throttle]], strict=True)
        started = [site.start(host, swarm, 2, each, model=wide_net(30_000), max_steps=1) for host, each in own]
        records = [each.result(60) for each in started]
    assert_all_trained(records)
    assert not any(record.said("out of reach") or record.said("sits out") for record in records)


def test_peer_with_a_very_slow_link_sits_out_and_still_ends_with_the_model(site):
    swarm = SWARM | {"matchmaking_time": 0.3, "grad_compression": "4bit"}
    swarm |= {"shutdown_timeout": 60, "network": {"heartbeat_timeout": 20}}
    with network.hosts(3) as hosts:
        slow = hosts[2]
        hooks = [
            # So slow that it sits out before its gradient has arrived. Later than that, it may finish the exchange
            # alone, as docs/faults.md describes.
            on("on_train_batch_start", lambda *_: slow.shape(0.15), step=2),
            on("on_train_batch_start", lambda *_: slow.shape(20), step=20),  # Or the others would not stay for it.
        ]
        started = [
            site.start(host, swarm, 3, hooks * (host is hosts[0]), model=wide_net(26_000), max_steps=25)
            for host in hosts
        ]
        records = [each.result() for each in started]
    assert_one_model(*records)
    assert records[2].said("its link is far slower than the others'. It would be useful with")
    assert records[2].weights[25].equal(records[0].weights[25])


def test_joiner_whose_download_outlasts_many_rounds_contributes(site):
    def heavy():
        model = Net(pause=0.02)
        model.register_buffer("ballast", model.head.weight.new_zeros(1_000_000))
        return model

    with network.hosts(2, mbit=10) as (one, two):
        first = site.start(one, model=heavy(), max_steps=80, callbacks=[until_all_are_back(2, 2)])
        late = site.start(two, model=heavy(), max_steps=80).result()
        assert_all_trained([first.result(), late])
    assert min(late.samples) > late.start + 5
    assert late.stats.downloads == 1
