"""Merging the members' reports into the one that a round decides."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_

from msgspec.structs import replace

from lightning_swarm.protocol.messages import Report


def merge_key(report: Report) -> tuple[object, ...]:
    """Return what two reports must agree on to be merged."""
    vector = report.size, report.dtype, report.exclusive, report.codec
    return report.layout_signature, vector, len(report.flags), len(report.digests)


def majority_report(reports: Mapping[str, Report], previous_signature: bytes | None) -> Report:
    """Return a report with the most common merge key. Ties go to an unchanged layout, then to the oldest member."""
    voters = _voters(reports)
    votes = Counter(map(merge_key, voters.values()))
    return max(
        voters.values(), key=lambda report: (votes[merge_key(report)], report.layout_signature == previous_signature)
    )


def merge(reports: Mapping[str, Report]) -> tuple[Report, list[str]]:
    """Return the merged report, and the members whose vectors make up the result."""
    voters = _voters(reports)
    votes = Counter(report.note for report in voters.values())
    chosen = max(voters, key=lambda name: votes[voters[name].note])
    everyone = list(reports.values())
    flags = reduce(or_, (int.from_bytes(report.flags, "big") for report in everyone))
    merged = replace(
        reports[chosen],
        norm=sum(voter.norm for voter in voters.values()),
        samples=sum(report.samples for report in everyone),
        flags=flags.to_bytes(len(everyone[0].flags), "big"),
        sums=add_sums(report.sums for report in everyone),
        digests=[int(len(set(column)) > 1) for column in zip(*(report.digests for report in everyone), strict=True)],
    )
    return merged, [chosen] if merged.exclusive else list(voters)


def add_sums(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Add dictionaries of numbers, key by key."""
    sums: dict[str, float] = {}
    for part in parts:
        for name, value in part.items():
            sums[name] = sums.get(name, 0.0) + value
    return sums


def _voters(reports: Mapping[str, Report]) -> dict[str, Report]:
    """The members that ran a batch, or all if the round is not about batches, oldest first."""
    ordered = dict(sorted(reports.items()))
    return {name: report for name, report in ordered.items() if report.samples} or ordered
