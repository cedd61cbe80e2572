"""Models, optimizers and data that several test modules use."""

from functools import partial

import torch
from torch.nn.functional import softplus
from torch.optim import Adam
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, StepLR
from torch.utils.data import IterableDataset

from lightning_swarm import Change
from tests.support import scenarios
from tests.support.flavour import BackboneFinetuning, MixedPrecision, ModelCheckpoint
from tests.support.harness import (
    Net,
    X,
    Y,
    assert_same_run,
    dataset,
    on,
    scheduled,
    sgd,
    train,
    weights_of,
)


def saving(folder="saved", **when):
    when = when or {"every_n_train_steps": 1}
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


def reconfigure(trainer, model):
    model.requires_grad_(True)
    trainer.strategy.setup_optimizers(trainer)


def new_scheduler(trainer, model):
    trainer.lr_scheduler_configs[0].scheduler = StepLR(trainer.optimizers[0], 3)


class Stream(IterableDataset):
    def __init__(self, size=256):
        self.size = size

    def __iter__(self):
        return iter(dataset(self.size))


def decaying(model):
    return scheduled(optimizer := sgd(model), ExponentialLR(optimizer, 0.99))


PHASES = {
    "BackboneFinetuning": ({}, [BackboneFinetuning(1, train_bn=False)]),
    "setup_optimizers": ({}, [on("on_train_epoch_start", reconfigure, epoch=1)]),
    "in the epoch of the join": ({}, [on("on_train_epoch_start", scenarios.add_group, epoch=2)]),
    "another scheduler": ({}, [on("on_train_epoch_start", new_scheduler, epoch=1)]),
    "plan": (
        {
            "changes": [
                Change(step=3, unfreeze=["backbone"], optimizer=partial(Adam, lr=0.01)),
                Change(epoch=1, scheduler=lambda optimizer: LambdaLR(optimizer, lambda step: 0.9**step)),
                Change(epoch=4, freeze=["head"]),
            ]
        },
        [],
    ),
}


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


class Skipping(Net):
    def __init__(self, every):
        super().__init__()
        self.every, self.calls = every, 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return None if self.calls % self.every == 0 else super().training_step(batch, batch_idx)


def fp16(device="cpu", **scaler):
    return {
        "accelerator": device,
        "plugins": [MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, **scaler))],
    }


def adam(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return scheduled(optimizer, ExponentialLR(optimizer, 0.97))


class Branching(Net):
    """`extra` gets a gradient only where `use_extra` is set."""

    def __init__(self, use_extra):
        super().__init__(lambda model: torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5))
        self.use_extra = use_extra
        self.extra, self.unused = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
        self.seen = []

    def forward(self, x):
        return super().forward(x) * (self.extra if self.use_extra else 1)

    def on_before_optimizer_step(self, optimizer):
        self.seen.append((self.extra.grad is None, self.unused.grad is None))


def assert_resumes(make_model, steps, callbacks=list, when=(), **options):
    whole = train(make_model(), callbacks=[*callbacks(), saving(**dict(when))], enable_checkpointing=True, **options)
    for step in steps:
        assert torch.load(f"saved/{step}.ckpt", weights_only=True)["global_step"] == step
        resumed = train(make_model(), callbacks=callbacks(), ckpt_path=f"saved/{step}.ckpt", **options)
        assert (resumed.start, resumed.final_epoch) == (step, whole.final_epoch)
        assert_same_run(resumed, whole, tolerance=0)
