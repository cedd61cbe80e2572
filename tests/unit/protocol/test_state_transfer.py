"""Reading a state or replayed rounds from another peer."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given

from lightning_swarm.exchange.compressors import result_bytes
from lightning_swarm.protocol import messages as m
from lightning_swarm.protocol.round_log import Entry
from lightning_swarm.protocol.state_transfer import Download, Snapshot, pack_entries, unpack_entries
from lightning_swarm.transport.frames import BadFrameError
from tests.support.fuzzing import HEAD, PLAN, blob, damaged, thorough

REPLAY = pack_entries([Entry(PLAN, np.zeros(66, np.uint8))], HEAD)


@thorough
@given(damaged(REPLAY.blobs[0]))
def test_replayed_rounds(outline):
    with contextlib.suppress(BadFrameError):
        assert len(unpack_entries(Snapshot(HEAD, [blob(outline), *REPLAY.blobs[1:]]), result_bytes)) <= 1


@pytest.mark.parametrize("sizes", [[2**60], [1] * 2000])
def test_announced_state_is_checked_before_it_is_allocated(sizes):
    download = Download(lambda *_: None, itertools.count(), 1000, m.StateCancel)
    download.tick(["donor"], 1, 0)
    with pytest.raises(BadFrameError, match="far more than this model can have"):
        download.receive("donor", m.StateOffer(0, HEAD, sizes), memoryview(b""), 0)
