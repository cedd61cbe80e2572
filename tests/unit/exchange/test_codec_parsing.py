"""Decoding rows from another peer."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_swarm.exchange.compressors import COMPRESSIONS


@given(st.sampled_from(sorted(COMPRESSIONS)), st.integers(0, 100))
def test_any_bytes_decode_to_whole_blocks(name, seed):
    codec = COMPRESSIONS[name].codec
    rows = torch.randint(256, (3, codec.row_bytes), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    assert codec.decode(rows).shape == (3 * codec.block,)
