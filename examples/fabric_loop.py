"""A Fabric loop. Each peer may have another number of devices, and another precision.

    lightning-swarm launch -n 2 examples/fabric_loop.py --devices 2 --precision bf16-mixed

The digits are the UCI data set by E. Alpaydin and C. Kaynak, which scikit-learn ships.
"""

import argparse

import torch
from lightning.fabric import Fabric
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_swarm import CollaborativeOptimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    given = parser.parse_args()
    fabric = Fabric(devices=given.devices, precision=given.precision)
    fabric.launch()

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(images.float() / 16, labels), 16, shuffle=True))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-2))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, given.steps)

    with CollaborativeOptimizer(
        model, optimizer, scheduler=scheduler, max_grad_norm=1.0, target_batch_size=128
    ) as swarm:
        for x, y in swarm.batches(loader, max_steps=given.steps):
            loss = nn.functional.cross_entropy(model(x), y)
            fabric.backward(loss)
            swarm.step(loss)
    fabric.print(f"step {swarm.global_step}: loss {swarm.stats.loss:.3f}")


if __name__ == "__main__":
    main()
