"""Training the harness's model from a plain loop or from Fabric, with the record that the harness makes."""

import contextlib
import time

import torch
from lightning.fabric import Fabric
from torch.optim.lr_scheduler import ExponentialLR

from lightning_swarm import CollaborativeOptimizer
from tests.support.harness import Net, Record, loader, scheduled, weights_of

CLIP = 0.5


def decaying_adam(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
    return scheduled(optimizer, ExponentialLR(optimizer, 0.95))


def train_plain(
    swarm, *, model=None, data=None, fabric=None, scaler=None, checkpoint=None, each=None, device="cpu", **limits
):
    """`fabric` holds Fabric's arguments. `each(swarm)` runs before every batch. `extra` is the last checkpoint."""
    model = module = (model or Net(decaying_adam)).to(device)
    (optimizer,), (config,) = model.configure_optimizers()
    data, record, backward = (
        data or loader(),
        Record(),
        lambda loss: (scaler.scale(loss) if scaler else loss).backward(),
    )
    if fabric is not None:
        fabric = Fabric(**{"accelerator": device, "devices": 1, **fabric})
        fabric.launch()
        (model, optimizer), data = fabric.setup(model, optimizer), fabric.setup_dataloaders(data)
        backward = fabric.backward
    options = {"scheduler": config["scheduler"], "scaler": scaler, "max_grad_norm": CLIP}
    collaborative = CollaborativeOptimizer(model, optimizer, **options | swarm)
    if checkpoint:
        collaborative.load_state_dict(checkpoint)
    with collaborative as swarm:
        record.start = swarm.global_step
        record.weights[record.start] = weights_of(module)
        for indices, x, y in swarm.batches(data, **limits):
            if each:
                each(swarm)
            time.sleep(module.pause)
            record.samples.setdefault(swarm.global_step, []).extend(indices.tolist())
            with torch.autocast(device, torch.float16) if scaler else contextlib.nullcontext():
                loss = (model(x.to(device)).float() - y.to(device)).square().mean()
            backward(loss)
            if swarm.step(loss):
                record.weights[swarm.global_step] = weights_of(module)
        record.weights[swarm.global_step], record.extra = weights_of(module), swarm.state_dict()
    record.stats, record.final_epoch = swarm.stats, swarm.current_epoch
    return record
