"""Finding stragglers: members that cost the others more time in waiting than they save them in work."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from lightning_swarm.protocol.config import ProtocolConfig
from lightning_swarm.protocol.messages import Pace, RestCause, Waiting

# The fraction of the swarm's time that a member may cost beyond its worth, and the same while it downloads.
ALLOWANCE = 0.03
JOINER_ALLOWANCE = 0.05
MAX_NAMED_PEERS = 3
_REMEMBERED_ABSENTEES = 64


class WaitBudget:
    """Keeps, for each member, the seconds for which the swarm is still willing to wait for it."""

    def __init__(self, config: ProtocolConfig) -> None:
        self.joiners: set[str] = set()
        self._config = config
        self._seconds: dict[str, float] = {}
        self._cause: dict[str, RestCause] = {}
        self._culprits: Collection[str] = ()
        self._since = math.inf

    def keep(self, members: Collection[str]) -> None:
        """Take on a new view. A newcomer can afford to be late once. Reconnecting does not reset a debt."""
        names = [*members, *[name for name in self._seconds if name not in members][:_REMEMBERED_ABSENTEES]]
        self._seconds = {name: self._seconds.get(name, self._config.matchmaking_time + 1) for name in names}
        self._cause = {name: self._cause.get(name, "late") for name in names}
        self.joiners &= {*members}
        self._culprits = ()

    def blame(self, culprits: Collection[str], cause: RestCause, now: float) -> None:
        """Charge the previous culprits for the time since the last call, and these from now on."""
        elapsed = min(max(now - self._since, 0.0), self._config.beat_interval)  # More is this process's own pause.
        for name in self._culprits:
            self._seconds[name] -= elapsed / len(self._culprits)
        self._cause.update(dict.fromkeys(culprits, cause))
        self._culprits, self._since = culprits, now

    def allow(self, seconds: float, resting: Collection[str]) -> None:
        """Credit every member with its allowance for `seconds` that have passed."""
        for name in self._seconds:
            allowance = JOINER_ALLOWANCE if name in self.joiners else ALLOWANCE
            self._earn(name, seconds * (ALLOWANCE / len(resting) if name in resting else allowance))

    def pay(self, samples: Mapping[str, int], paces: Mapping[str, Pace | None], *, overlapped: bool) -> None:
        """Credit each member with the time that the others would have needed for its samples."""
        rates = {name: pace.samples / pace.seconds if pace else 0.0 for name, pace in paces.items()}
        total = sum(rates.values())
        hidden = sum(samples.values()) / total if overlapped and total else 0.0  # Nobody idles for that long.
        for name, rate in rates.items():
            self._earn(name, hidden + samples.get(name, 0) / max(total - rate, 1e-3 * total, 1e-9))

    def has_slow_link(self, name: str) -> bool:
        """Return whether the swarm last waited for this member's link, and not for its batches."""
        return self._cause[name] == "slow link"

    def overdrawn(self, among: Collection[str]) -> tuple[str, RestCause] | None:
        """Return the first of these members that is in debt, with the cause."""
        return next(((name, self._cause[name]) for name in among if self._seconds[name] < 0), None)

    def rest(self, name: str) -> float:
        """Return how long a member must sit out: enough to pay its debt, and to earn another try."""
        return self._config.rest + max(0.0, -self._seconds.get(name, 0.0)) / ALLOWANCE

    def _earn(self, name: str, seconds: float) -> None:
        savings = max(3 * self._config.matchmaking_time, 2 * seconds, self._seconds[name])
        self._seconds[name] = min(self._seconds[name] + seconds, savings)


def find_slow_links(
    unfinished: Collection[str], waits: Mapping[str, Waiting], members: int, earlier: set[str]
) -> set[str]:
    """Return the minority of members, if any, that is at one end of every link that an exchange waits for.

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
