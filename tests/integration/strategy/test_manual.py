"""Manual optimization with several optimizers."""

import pytest

from lightning_swarm import SwarmError
from tests.support.harness import assert_one_model, hold_for_peers, train, under
from tests.support.models import GAN, assert_matches_pytorch, fp16

SWARM = {"target_batch_size": 32}


@under()
def test_gan_trains_as_a_swarm_with_a_late_joiner(peers, tmp_path, algorithm):
    hold = [hold_for_peers(2, 5, tmp_path / "go", until_merged=True)]
    first = peers.start(SWARM | algorithm, model=GAN(pause=0.02), callbacks=hold, max_epochs=4)
    late = peers.start(SWARM | algorithm, model=GAN(seed=1), after=tmp_path / "go", max_epochs=4)
    records = [first.result(), late.result()]
    assert records[0].end == 32
    assert records[1].stats.samples > 0
    assert_one_model(*records)
    if not algorithm:
        assert_matches_pytorch(records)


@under("exact", "diloco")
def test_gan_in_fp16(algorithm):
    assert_matches_pytorch(
        [train(GAN(), swarm=SWARM | algorithm, max_steps=6, **fp16(init_scale=128.0))], tolerance=1e-3
    )


def test_stepping_the_raw_optimizer_is_refused():
    class Bypassing(GAN):
        def training_step(self, batch, batch_idx):
            self.optimizers(use_pl_optimizer=False)[0].step()

    with pytest.raises(SwarmError, match="would move this peer's weights alone"):
        train(Bypassing(), swarm=SWARM, max_steps=1)
