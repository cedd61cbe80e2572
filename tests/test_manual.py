"""Manual optimization with several optimizers."""

import pytest
import torch
from harness import Net, X, Y, assert_one_model, hold_for_peers, train, under, weights_of
from test_precision import fp16
from torch.nn.functional import softplus
from torch.optim.lr_scheduler import ExponentialLR

from lightning_swarm import SwarmError

SWARM = {"target_batch_size": 32}


class GAN(Net):
    """The critic learns in every step, and the generator in every second one."""

    def __init__(self, seed=0, pause=0.0):
        super().__init__(seed=seed, pause=pause)
        self.automatic_optimization = False
        torch.manual_seed(seed)
        self.critic = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def critic_loss(self, x, y):
        return (softplus(self.critic(self(x).detach())) + softplus(-self.critic(y))).mean()

    def generator_loss(self, x):
        return softplus(-self.critic(self(x))).mean()

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        _, x, y = batch
        critic, generator = self.optimizers()
        for optimizer, loss in [(critic, lambda: self.critic_loss(x, y)), (generator, lambda: self.generator_loss(x))]:
            if optimizer is critic or batch_idx % 2:
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss())
                self.clip_gradients(optimizer, 0.05, "norm")
                optimizer.step()
                self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        critic = torch.optim.SGD(self.critic.parameters(), lr=0.5, momentum=0.5)
        generator = torch.optim.Adam([*self.backbone.parameters(), *self.head.parameters()], lr=0.01, eps=1e-3)
        return [critic, generator], [ExponentialLR(critic, 0.9)]


def assert_matches_pytorch(records, tolerance=1e-5):
    model = GAN()
    (critic, generator), (scheduler,) = model.configure_optimizers()
    for step in range(records[0].end):
        indices = [index for record in records for index in record.samples.get(step, [])]
        losses = {critic: model.critic_loss(X[indices], Y[indices]), generator: model.generator_loss(X[indices])}
        model.zero_grad()
        for optimizer in [critic, generator][: 1 + step % 2]:
            parameters = optimizer.param_groups[0]["params"]
            losses[optimizer].backward(inputs=parameters)
            torch.nn.utils.clip_grad_norm_(parameters, 0.05)
        critic.step()
        generator.step()
        scheduler.step()
        torch.testing.assert_close(records[0].weights[step + 1], weights_of(model), atol=tolerance, rtol=0)


@under()
def test_gan_trains_as_a_swarm_with_a_late_joiner(peers, tmp_path, algorithm):
    hold = [hold_for_peers(2, 5, tmp_path / "go")]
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
