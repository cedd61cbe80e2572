"""What each member costs the others in waiting, against what it saves them in work."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from lightning_swarm.config.protocol import ProtocolConfig
from lightning_swarm.protocol.messages import Pace, RestCause, Waiting

# The share of the swarm's time that a member may cost beyond its worth, and the same while it downloads.
ALLOWANCE = 0.03
JOINER_ALLOWANCE = 0.05
MAX_NAMED_PEERS = 3
_REMEMBERED_ABSENTEES = 64


class WaitBudget:
    def __init__(self, config: ProtocolConfig) -> None:
        self.joiners: set[str] = set()
        self._config = config
        self._seconds: dict[str, float] = {}
        self._cause: dict[str, RestCause] = {}
        self._culprits: Collection[str] = ()
        self._since = math.inf

    def keep(self, members: Collection[str]) -> None:
        """A newcomer can afford to be late once. One that a saturated link has silenced is none when it is back."""
        names = [*members, *[name for name in self._seconds if name not in members][:_REMEMBERED_ABSENTEES]]
        self._seconds = {name: self._seconds.get(name, self._config.matchmaking_time + 1) for name in names}
        self._cause = {name: self._cause.get(name, "late") for name in names}
        self.joiners &= {*members}
        self._culprits = ()

    def blame(self, culprits: Collection[str], cause: RestCause, now: float) -> None:
        """From now on, these members are what the swarm waits for."""
        elapsed = min(max(now - self._since, 0.0), self._config.beat_interval)  # More is this process's own pause.
        for name in self._culprits:
            self._seconds[name] -= elapsed / len(self._culprits)
        self._cause.update(dict.fromkeys(culprits, cause))
        self._culprits, self._since = culprits, now

    def allow(self, seconds: float, resting: Collection[str]) -> None:
        for name in self._seconds:
            allowance = JOINER_ALLOWANCE if name in self.joiners else ALLOWANCE
            self._earn(name, seconds * (ALLOWANCE / len(resting) if name in resting else allowance))

    def pay(self, samples: Mapping[str, int], paces: Mapping[str, Pace | None], *, overlapped: bool) -> None:
        """A member has saved the time that the others would have needed for its samples."""
        rates = {name: pace.samples / pace.seconds if pace else 0.0 for name, pace in paces.items()}
        total = sum(rates.values())
        hidden = sum(samples.values()) / total if overlapped and total else 0.0  # Nobody idles for that long.
        for name, rate in rates.items():
            self._earn(name, hidden + samples.get(name, 0) / max(total - rate, 1e-3 * total, 1e-9))

    def has_slow_link(self, name: str) -> bool:
        return self._cause[name] == "slow link"

    def overdrawn(self, among: Collection[str]) -> tuple[str, RestCause] | None:
        return next(((name, self._cause[name]) for name in among if self._seconds[name] < 0), None)

    def rest(self, name: str) -> float:
        """Return how long it must sit out to pay its debt. The rest of that time earns it another try."""
        return self._config.rest + max(0.0, -self._seconds.get(name, 0.0)) / ALLOWANCE

    def _earn(self, name: str, seconds: float) -> None:
        savings = max(3 * self._config.matchmaking_time, 2 * seconds, self._seconds[name])
        self._seconds[name] = min(self._seconds[name] + seconds, savings)


def find_slow_links(
    unfinished: Collection[str], waits: Mapping[str, Waiting], members: int, earlier: set[str]
) -> set[str]:
    """The minority of members, if there is one, that is at one end of every link that an exchange still waits for.

    Either end of a single link may be the slow one, unless it has been a culprit `earlier` in this exchange.
    """
    # A reducer that waits for parts is not to blame for its late result.
    waiting = [name for name in unfinished if name not in waits or waits[name].for_parts] or unfinished
    culprits = {name for name in waiting if name not in waits or not waits[name].peers}
    links = [{name, peer} for name in waiting if name not in culprits for peer in waits[name].peers]
    while 2 * len(culprits) < members:
        if not (links := [link for link in links if not link & culprits]):
            return culprits
        ends = Counter(end for link in links for end in sorted(link))
        name, count = (ends + Counter(sorted(earlier & ends.keys()))).most_common(1)[0]
        if count < 2:
            break
        culprits.add(name)
    return set()
