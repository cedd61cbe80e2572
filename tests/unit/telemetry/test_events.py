"""Typed events, as the log and monitors get them."""

import logging

from lightning_swarm.errors import log
from lightning_swarm.protocol import messages as m
from lightning_swarm.telemetry.events import EventLog, PeerLeft
from tests.support.fuzzing import HEAD, REPORT


def test_every_refusal_is_counted_and_the_first_is_logged(monkeypatch):
    lines, events = [], EventLog("self")
    monkeypatch.setattr(log, "log", lambda level, text: lines.append((level, text)))
    events.emit(PeerLeft("b", 1, said_goodbye=False))
    for _ in range(2):
        events.count_refusals(m.Plan("", HEAD, REPORT, {}, {}, [], {m.tag("b"): "outsized"}), ["self"])
    assert events.refused == {"b": {"outsized": 2}}
    assert lines == [
        (logging.INFO, "Swarm: peer b is out of reach (1 left)."),
        (logging.WARNING, "Swarm: an update of peer b was left out (outsized). strategy.stats counts further ones."),
    ]
    assert [f"Swarm: {event.text}" for _, event in events.recent] == [text for _, text in lines]
