"""A plain PyTorch loop with mixed precision, clipping, a schedule, validation and resuming.

    lightning-swarm launch -n 2 examples/plain_loop.py --checkpoint digits.pt

The digits are the UCI data set by E. Alpaydin and C. Kaynak, which scikit-learn ships.
"""

import argparse
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_swarm import CollaborativeOptimizer

HELD_OUT = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed from if it exists")
    given = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    loader = DataLoader(TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), 16, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler(device, enabled=device == "cuda")

    swarm = CollaborativeOptimizer(
        model, optimizer, scheduler=scheduler, scaler=scaler, max_grad_norm=1.0, target_batch_size=128
    )
    if given.checkpoint and given.checkpoint.exists():
        swarm.load_state_dict(torch.load(given.checkpoint, map_location="cpu", weights_only=True))
    with swarm:
        while swarm.current_epoch < given.epochs:
            for x, y in swarm.batches(loader, max_epochs=swarm.current_epoch + 1):
                with torch.autocast(device, enabled=scaler.is_enabled()):
                    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
                scaler.scale(loss).backward()
                swarm.step(loss)
            with torch.no_grad():
                accuracy = (model(images[:HELD_OUT].to(device)).argmax(1).cpu() == labels[:HELD_OUT]).float().mean()
            print(f"epoch {swarm.current_epoch}, step {swarm.global_step}: accuracy {accuracy:.3f}", flush=True)
            if given.checkpoint:  # Under a name of its own first, as peers may share the folder.
                torch.save(swarm.state_dict(), partial := given.checkpoint.with_suffix(f".{os.getpid()}"))
                partial.replace(given.checkpoint)


if __name__ == "__main__":
    main()
