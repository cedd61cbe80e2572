"""Four real peers, with a kill, freeze, partition or join every 10 to 20 s. Exits with 1 if a guarantee is broken."""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.faults.crew import OUTAGES, Crew, Peer, StuckError, crew_for, prepare_command
from benchmarks.faults.job import PEERS, Job

MAX_PAUSE_SECONDS = 15
MAX_RECOVERY_SECONDS = 60
MAX_GROWTH = {"memory in MiB": 24, "descriptors": 4, "threads": 4}
# About 30 rounds. The default would take so long to fill that it would hide a leak.
REPLAY_BYTES = {"exact": 32 << 20, "diloco": 4 << 20}
# Longer than a minority waits for the rest, so that it trains on alone.
LONG_OUTAGE_SECONDS = 30
Verdict = tuple[bool, str]


@dataclass
class Fault:
    kind: str
    victim: Peer
    began: float
    ended: float = float("inf")
    recovered: float = float("inf")


class Soak:
    def __init__(self, crew: Crew, seed: int) -> None:
        self._crew = crew
        self._random = random.Random(seed)
        self._faults: list[Fault] = []
        self._usage: dict[tuple[str, str], list[float]] = defaultdict(list)

    def run(self, seconds: float) -> None:
        crew = self._crew
        crew.start(PEERS)
        started = due = time.monotonic()
        while (due := max(due + self._random.uniform(10, 20), time.monotonic())) < started + seconds:
            time.sleep(max(0, due - time.monotonic()))
            # A leak shows only in a peer that lives long, so after a third of the time the oldest two are not killed.
            spared = crew.peers[:2] if due > started + seconds / 3 else []
            if spared:
                self._measure(spared)
            fault = self._strike(spared)
            fault.ended = time.monotonic()
            crew.settle(4 * MAX_RECOVERY_SECONDS)
            fault.recovered = time.monotonic()
            print(
                f"{fault.began - started:6.0f} s, step {crew.peers[0].steps()[-1].step}: {fault.kind} of "
                f"{fault.victim} for {fault.ended - fault.began:.1f} s, "
                f"all contribute {fault.recovered - fault.ended:.1f} s later",
                flush=True,
            )
        time.sleep(max(0, started + seconds - time.monotonic()))
        crew.settle(MAX_RECOVERY_SECONDS)

    def _strike(self, spared: list[Peer]) -> Fault:
        crew, choose = self._crew, self._random
        kind = choose.choice([*OUTAGES, *(["kill"] * 2 if len(crew.peers) == PEERS else ["join"] * 6)])
        candidates = [peer for peer in crew.peers if kind != "kill" or peer not in spared]
        fault = Fault(kind, crew.join() if kind == "join" else choose.choice(candidates), time.monotonic())
        self._faults.append(fault)
        if kind == "kill":
            crew.kill(fault.victim)
        elif kind in OUTAGES:
            with fault.victim.outage(kind):
                time.sleep(LONG_OUTAGE_SECONDS if choose.random() < 0.08 else choose.uniform(1, 10))
        return fault

    def _measure(self, peers: list[Peer]) -> None:
        for role, peer in zip(["coordinator", "follower"], peers, strict=True):
            for name, process in zip([role, f"{role}'s daemon"], peer.processes, strict=False):
                figures = process.memory_info().rss / 2**20, process.num_fds(), process.num_threads()
                for resource, figure in zip(MAX_GROWTH, figures, strict=True):
                    self._usage[resource, name].append(figure)

    def verdicts(self) -> Iterator[Verdict]:
        kinds = Counter(fault.kind for fault in self._faults)
        yield bool(kinds), f"{kinds.total()} faults: {', '.join(f'{kind} {count}' for kind, count in kinds.items())}"
        if any(peer.steps() for peer in self._crew.everyone):
            yield from (self._one_model(), self._no_hang(), self._no_lost_progress(), *self._level_usage())

    def _is_apart(self, peer: Peer, step: Any) -> bool:
        """A victim may take steps that the others never see, from the round under way until it is back with them."""
        return any(
            fault.began - 1 <= step.time <= (fault.recovered if step.peers == 1 else fault.ended + 1)
            for fault in self._faults
            if fault.victim is peer and fault.kind != "join"
        )

    def _steps(self, *, apart: bool) -> list[tuple[Peer, Any]]:
        steps = ((peer, step) for peer in self._crew.everyone for step in peer.steps())
        return [(peer, step) for peer, step in steps if self._is_apart(peer, step) == apart]

    def _one_model(self) -> Verdict:
        digests, together = defaultdict(set), self._steps(apart=False)
        for _, step in together:
            digests[step.merged].add(step.digest)
        split = sorted(step for step, found in digests.items() if len(found) > 1)
        own = sum(step.digest not in digests.get(step.merged, ()) for _, step in self._steps(apart=True))
        return not split and len(set().union(*digests.values())) == len(digests) > 1, (
            f"no divergence: {len(together)} digests of {len(digests)} steps differ at {split[:10] or 'none'}; "
            f"victims took {own} steps of their own while apart"
        )

    def _no_hang(self) -> Verdict:
        times = sorted(step.time for _, step in self._steps(apart=False))
        pause = max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)
        recoveries = [fault.recovered - fault.ended for fault in self._faults] or [0]
        return pause <= MAX_PAUSE_SECONDS and max(recoveries) <= MAX_RECOVERY_SECONDS, (
            f"no hang: the longest pause was {pause:.1f} s; all peers contributed again "
            f"{median(recoveries):.1f} s after a fault's end in the median, and {max(recoveries):.1f} s at most"
        )

    def _no_lost_progress(self) -> Verdict:
        setbacks = [
            f"{peer} from step {earlier.merged} to {later.merged}"
            for (peer, earlier), (same, later) in itertools.pairwise(self._steps(apart=False))
            if peer is same and later.merged < earlier.merged
        ]
        last = [peer.steps()[-1] for peer in self._crew.everyone if peer.steps()]
        return not setbacks, (
            f"no lost progress: {max(step.step for step in last)} steps, {sum(step.replays for step in last)} replays, "
            f"{sum(step.downloads for step in last)} downloads; went back: {', '.join(setbacks[:10]) or 'nobody'}"
        )

    def _level_usage(self) -> Iterator[Verdict]:
        for (resource, name), figures in sorted(self._usage.items()):
            third = max(1, len(figures) // 3)
            early, late = max(figures[:third]), median(figures[-third:])
            text = f"level {resource}, {name}: {median(figures[:third]):.0f} early (peak {early:.0f}), {late:.0f} late"
            yield late - early <= MAX_GROWTH[resource], text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--algorithm", choices=REPLAY_BYTES, default="exact")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if not 1 <= given.minutes <= 24 * 60:
        parser.error("--minutes must be from 1 to 1440")
    prepare_command(parser.error)
    seconds, folder = 60 * given.minutes, Path(tempfile.mkdtemp(prefix="swarm-soak-"))
    job = Job(algorithm=given.algorithm, replay_bytes=REPLAY_BYTES[given.algorithm], lifetime=int(seconds) + 600)
    print(f"The peers' logs are in {folder}.", flush=True)
    verdicts: list[Verdict] = []
    with crew_for(job, folder) as crew:
        soak = Soak(crew, given.seed)
        try:
            soak.run(seconds)
        except StuckError as error:
            verdicts.append((False, str(error)))
    verdicts += soak.verdicts()
    for holds, text in verdicts:
        print("ok      " if holds else "VIOLATED", text)
    sys.exit(not all(holds for holds, _ in verdicts))


if __name__ == "__main__":
    main()
