"""Each scenario makes one run, and gives its figures by case and measure."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks import network
from benchmarks.faults import bare_members
from benchmarks.faults.crew import Crew, crew_for, forkserver
from benchmarks.faults.job import BATCH_SIZE, PEERS, Job

Figures = Iterator[tuple[str, str, float]]

_JOINERS_MBIT = 100
_BASELINE_SECONDS = 10
_SLOW_SECONDS = 120
_OUTAGE_SECONDS = 10
# Leaves the cores mostly idle, even with several swarms side by side.
_LIGHT = Job(widths=(784, 64, 10), sleep=0.25)


def _gaps(steps: list[Any]) -> list[float]:
    return [later.time - earlier.time for earlier, later in itertools.pairwise(steps)]


def _rate(crew: Crew, seconds: float) -> float:
    """Samples merged a second, from the oldest peer's last step until its first one after that many seconds."""
    witness = crew.peers[0]
    first = witness.steps()[-1]
    last = crew.wait(lambda: witness.steps(first.time + seconds), "a step")[0]
    return (last.total_samples - first.total_samples) / (last.time - first.time)


def _stall(crew: Crew, fault: str, victim_index: int) -> tuple[float, float]:
    """The survivors' longest time between two steps beyond the usual, and the usual one."""
    if len(crew.peers) < PEERS:
        crew.join()
        crew.settle()
    time.sleep(random.uniform(0.3, 0.8))
    victim = crew.peers[victim_index]
    last = {peer: peer.steps()[-1].time for peer in crew.peers if peer is not victim}
    {"killed": crew.kill, "freezes": crew.freeze_for_good, "says goodbye": crew.dismiss}[fault](victim)

    def without_it(peer: Any) -> list[Any]:
        return [step for step in peer.steps(last[peer]) if step.peers < PEERS]

    crew.wait(lambda: all(len(without_it(peer)) > 3 for peer in last), "the survivors to go on")
    crew.kill_leavers()
    usual = median(gap for peer in last for gap in _gaps(without_it(peer)))
    return max(gap for peer, since in last.items() for gap in _gaps(peer.steps(since))) - usual, usual


def stalls(contender: str, run: int) -> Figures:
    """Measure how long the others stall when a member is killed, says goodbye or freezes."""
    victims = {"follower": -1, "coordinator": 0} if contender == "swarm" else {"member": -1}
    with crew_for(Job(contender=contender, sleep=0.05, seed=run)) as crew:
        crew.start(PEERS)
        for (role, index), fault in itertools.product(victims.items(), ["killed", "says goodbye", "freezes"]):
            stall, usual = _stall(crew, fault, index)
            yield f"{role} {fault}", "stall, s", stall
            yield "three peers", "a step, s", usual


def joining(run: int) -> Figures:
    """Measure a joiner's download, and the rounds until it contributes."""
    cases = {
        "2.5M parameters, all trained": Job(widths=(784, 1200, 1300, 10), sleep=0.3),
        "10M parameters, last layer trained": Job(
            widths=(784, 2800, 2800, 10), sleep=0.05, trains_last_layer_only=True
        ),
    }
    for case, job in cases.items():
        with crew_for(replace(job, seed=run)) as crew:
            crew.start(2)
            crew.free_host.shape(_JOINERS_MBIT)
            joiner = crew.join()
            first = crew.wait(lambda peer=joiner: [step for step in peer.steps() if step.samples], "its samples")[0]
            download, steps = joiner.notes("download")[-1], crew.peers[0].steps()
            started = joiner.notes("download")[0].started
            at_start, at_end = (max(s.step for s in steps if s.time <= moment) for moment in (started, download.time))
            yield case, "rounds during the download", at_end - at_start
            yield case, "rounds from its end to the first contribution", first.step - at_end
            least_seconds = download.size * 8e-6 / _JOINERS_MBIT
            yield case, "download over size/bandwidth", (download.time - started) / least_seconds


def churn(run: int) -> Figures:
    """Three minutes, with one fault in each. A victim is away for 10 s, and counts as live from its return."""
    with crew_for(replace(_LIGHT, seed=run)) as crew:
        crew.start(PEERS)
        fault_free = _rate(crew, _BASELINE_SECONDS)
        first, away = crew.peers[0].steps()[-1], 0.0
        for minute, fault in enumerate(["kill", "freeze", "partition"], 1):
            victim, began = crew.peers[0 if minute % 3 == run % 3 else -1], time.monotonic()
            if fault == "kill":
                crew.kill(victim)
                time.sleep(_OUTAGE_SECONDS)
                crew.join()
            else:
                with victim.outage(fault):
                    time.sleep(_OUTAGE_SECONDS)
            away += time.monotonic() - began
            crew.wait(lambda began=began: crew.peers[0].steps(began + 60), "a step")
        last = crew.peers[0].steps()[-1]
        possible = fault_free * (last.time - first.time - away / PEERS)
        yield (
            "one fault a minute",
            "samples merged, % of fault-free",
            100 * (last.total_samples - first.total_samples) / possible,
        )


def _slowdown(job: Job, slower_by: float, mbit: float | None) -> float:
    """Three peers before and after a fourth arrives. The time counts from its start, so its download is included."""
    with crew_for(job) as crew:
        crew.start(PEERS - 1)
        before = _rate(crew, _BASELINE_SECONDS)
        if mbit:
            crew.free_host.shape(mbit)
        slow = crew.join(sleep=job.sleep * slower_by)
        after = _rate(crew, _SLOW_SECONDS)
        crew.wait(lambda: slow.notes("download"), "the slow peer to have joined", 0)
    return 1 - after / before


def slow_peer(run: int) -> Figures:
    """Measure what a peer with very slow batches, or a very slow link, costs the others."""
    cases = {"100x slower batches": (100, None), "0.5 Mbit/s link": (1, 0.5)}
    with ThreadPoolExecutor() as pool:
        slowdowns = pool.map(lambda case: _slowdown(replace(_LIGHT, seed=run), *case), cases.values())
        for case, slowdown in zip(cases, slowdowns, strict=True):
            yield case, f"slowdown in its first {_SLOW_SECONDS} s, %", 100 * slowdown


def growth_in_peers(run: int) -> Figures:
    """Measure a member's traffic in swarms of 4, 16 and 64."""
    for count in (4, 16, 64):
        with network.hosts(1) as (host,), ProcessPoolExecutor(1, forkserver) as pool:
            mean, most = pool.submit(bare_members.bytes_a_step, count, host).result()
        yield f"{count} peers", "bytes a peer sends in a step, in gradients", mean / (4 * bare_members.VALUES)
        yield f"{count} peers", "the busiest peer's frames, in gradients", most / (4 * bare_members.VALUES)


def growth_in_size(run: int) -> Figures:
    """Measure a step's time for models of 10, 30 and 100 million parameters."""
    for millions, width in {10: 1227, 30: 2170, 100: 4016}.items():
        with crew_for(Job(widths=(784, *[width] * 7, 10), target=2 * BATCH_SIZE, sleep=0, seed=run)) as crew:
            crew.start(2)
            steps = crew.wait(lambda: (steps := crew.peers[0].steps()[1:])[3:] and steps, "three more steps")
            yield f"{millions}M parameters", "a step, ms for each million", 1000 * median(_gaps(steps)) / millions


def bad_updates(run: int) -> Figures:
    """Compare the held-out loss with and without a peer that sends NaN or outsized updates."""
    job, losses = Job(task="mlp", target=6 * BATCH_SIZE, sleep=0.005, steps=300, seed=run), []
    for case, factor in {
        "three honest peers": None,
        "a fourth sends NaN": math.nan,
        "a fourth sends 1,000x": 1e3,
    }.items():
        with crew_for(job) as crew:
            for spoils_by in [None] * 3 + [factor] * (factor is not None):
                crew.join(together=3 + (factor is not None), spoils_by=spoils_by)
            (end,) = crew.wait(lambda: crew.peers[0].notes("end"), "the last step", job.lifetime)
        losses.append(end.loss)
        yield case, "held-out loss", end.loss
        if factor is not None:
            yield case, "over the honest peers' loss, %", 100 * (end.loss / losses[0] - 1)
            yield case, "updates refused", end.refused
