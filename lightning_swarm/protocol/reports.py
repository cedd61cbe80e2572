"""Merging the members' reports into the one that a round decides."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import zip_longest
from operator import or_

from msgspec.structs import replace

from lightning_swarm.protocol.messages import Report, Total

MAX_GATHERED_BYTES = 16 << 20
"""An all-gather of more than this gives every member nothing."""


def merge_key(report: Report) -> tuple[object, ...]:
    """Return what two reports must agree on to be merged."""
    vector = report.size * (report.collective != "gather"), report.dtype, report.collective, report.codec
    return report.layout_signature, vector, len(report.included), len(report.digests)


def majority_report(reports: Mapping[str, Report], previous_signature: bytes | None) -> Report:
    """Return a report with the most common merge key. Ties go to an unchanged layout, then to the oldest member."""
    voters = _voters(reports)
    votes = Counter(map(merge_key, voters.values()))
    return max(
        voters.values(), key=lambda report: (votes[merge_key(report)], report.layout_signature == previous_signature)
    )


def merge(reports: Mapping[str, Report]) -> tuple[Report, list[str]]:
    """Return the merged report, and the members whose vectors make up the result, in order."""
    voters, everyone = _voters(reports), list(reports.values())
    ballots = {name: (report.update_settings, report.checksum) for name, report in voters.items()}
    votes = Counter(ballots.values())
    chosen = max(voters, key=lambda name: votes[ballots[name]])
    included = reduce(or_, (int.from_bytes(report.included, "big") for report in everyone))
    merged = replace(
        reports[chosen],
        norm=sum(voter.norm for voter in voters.values()),
        samples=sum(report.samples for report in everyone),
        weights=[*map(sum, zip_longest(*(report.weights for report in everyone), fillvalue=0))],
        included=included.to_bytes(len(everyone[0].included), "big"),
        reconcile=any(report.reconcile for report in everyone),
        metrics=add_totals(report.metrics for report in everyone),
        fingerprints=[each for report in everyone for each in report.fingerprints],
        digests=[int(len(set(column)) > 1) for column in zip(*(report.digests for report in everyone), strict=True)],
    )
    if merged.collective == "gather":
        parts = {name: report.size for name, report in voters.items() if report.size}
        if len(parts) < 2 or sum(parts.values()) > MAX_GATHERED_BYTES:
            parts = {}
        return replace(merged, size=sum(parts.values()), parts=[*parts.values()]), [*parts]
    return merged, [chosen] if merged.collective == "copy" else list(voters)


def add_totals(parts: Iterable[Mapping[str, Total]]) -> dict[str, Total]:
    """Add dictionaries of totals, key by key."""
    totals: dict[str, Total] = {}
    for part in parts:
        for name, total in part.items():
            totals[name] = totals[name] + total if name in totals else total
    return totals


def _voters(reports: Mapping[str, Report]) -> dict[str, Report]:
    """The members that ran a batch, or all if the round is not about batches, oldest first."""
    ordered = dict(sorted(reports.items()))
    return {name: report for name, report in ordered.items() if report.samples} or ordered
