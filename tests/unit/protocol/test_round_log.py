"""A member's log of decided rounds."""

import numpy as np

from lightning_swarm.protocol.messages import WORK, Head, Plan, Report
from lightning_swarm.protocol.round_log import Entry, RoundLog

ROOT = Head("root", "", 0, (0, 0), 0)


def test_backlog_is_bounded():
    round_log, vector = RoundLog(ROOT), np.broadcast_to(np.zeros(1, "float32"), 1 << 28)
    for index in range(9):
        assert round_log.synced
        head = Head(str(index), round_log.head.id, index + 1, (index, WORK), index)
        round_log.append(Entry(Plan("", head, Report(), {}, {}, []), vector))
    assert (round_log.synced, len(round_log.backlog)) == (False, 0)
