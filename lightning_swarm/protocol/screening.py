"""Finds the contributions to a round that cannot come from healthy training. All others pass unchanged."""

import math
import zlib
from collections.abc import Mapping
from statistics import median_low

from lightning_swarm.protocol.messages import Head, Refusal, Report

# Norms are compared with the all-time maximum of the median, and not with a recent median: near convergence, one hard
# sample can have a gradient thousands of times that of its neighbours.
OUTSIZED_FACTOR = 50.0
ABSURD_FACTOR = 64


def usual_norm(reports: Mapping[str, Report], head: Head) -> tuple[int, float]:
    """Return the value of `Head.usual_norm` after a round with these reports."""
    workers = [report for report in reports.values() if report.samples and math.isfinite(report.norm)]
    if not workers:
        return head.usual_norm
    layout_signature = zlib.crc32(workers[0].layout_signature)
    return layout_signature, max(
        _remembered(workers[0], head), median_low(each.norm / each.samples for each in workers)
    )


def screen_reports(reports: Mapping[str, Report], head: Head, target: int, span: int = 1) -> dict[str, Refusal]:
    """Return the members whose updates must be left out, each with the reason.

    The round covers `span` steps of `target` samples. The reports have one merge key.
    """
    refused: dict[str, Refusal] = {
        name: "not finite" for name, each in reports.items() if not 0 <= each.norm < math.inf
    }
    sound = {name: report for name, report in reports.items() if name not in refused}
    workers = {name: report for name, report in sound.items() if report.samples}
    if len(sound) < 2 or not workers:
        return refused
    typical_samples = median_low(report.samples for report in workers.values())
    most = ABSURD_FACTOR * max(span * target, typical_samples * (len(workers) > 1))
    refused |= {name: "absurd sample count" for name, report in workers.items() if report.samples > most}
    workers = {name: report for name, report in workers.items() if name not in refused}
    if span > 1 and len(workers) == 1:
        return refused  # How far a peer moves in a round follows the schedule, so the past is no measure.
    usual = usual_norm(workers, head)[1] if len(workers) > 1 else _remembered(next(iter(sound.values())), head)
    for name, report in workers.items():
        noise = math.sqrt(max(1.0, typical_samples / report.samples))  # The mean of fewer samples is longer.
        further = min(span, max(1.0, report.samples / typical_samples))  # It may have taken more steps.
        if usual and report.norm / report.samples > OUTSIZED_FACTOR * noise * further * usual:
            refused[name] = "outsized"
    return refused


def _remembered(report: Report, head: Head) -> float:
    return head.usual_norm[1] if head.usual_norm[0] == zlib.crc32(report.layout_signature) else 0.0
