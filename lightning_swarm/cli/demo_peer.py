"""One peer of the demo. The digits are the UCI data set by E. Alpaydin and C. Kaynak, which scikit-learn ships."""

import hashlib
import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_swarm import SwarmStrategy
from lightning_swarm.cli.demo import PEERS
from lightning_swarm.cli.launch import PEER_INDEX_VARIABLE
from lightning_swarm.errors import log

BATCH_SIZES = (32, 16, 16)
EPOCHS = 40
LATE_EPOCH = 5
LATE_PEER_PATIENCE = 120


class DigitsCNN(LightningModule):
    """A small convolutional classifier of 8 x 8 digits."""

    def __init__(self, lr: float = 1e-2) -> None:
        super().__init__()
        self.lr = lr
        self.accuracy = MulticlassAccuracy(10, average="micro")
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10)),
        )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        self.accuracy.update(self.layers(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Progress(Callback):
    """Prints this peer's progress, and lets the late peer in."""

    def __init__(self, strategy: SwarmStrategy, late_signal: Path | None) -> None:
        self.first_step = 0
        self._strategy = strategy
        self._late_signal = late_signal

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.first_step = trainer.global_step
        if self._late_signal is None:
            print(f"ready to train from step {self.first_step}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, metrics = trainer.current_epoch + 1, trainer.callback_metrics
        if self._late_signal and epoch >= LATE_EPOCH:
            self._late_signal.touch()
        if self._late_signal and epoch % 2 == 0 and "loss" in metrics:
            print(
                f"epoch {epoch:>2}/{EPOCHS}  step {trainer.global_step:>3}  peers {self._strategy.stats.peers}  "
                f"loss {metrics['loss']:.4f}  accuracy {metrics['accuracy']:.1%}"
            )


def digits() -> list[Subset[tuple[Tensor, ...]]]:
    """Load the digits."""
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels))
    return random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))


def main(folder: Path, index: int) -> None:
    """Train as one of the demo's peers."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    log.setLevel(logging.WARNING)
    train, held_out = digits()
    late_signal, deadline = folder / "join", time.monotonic() + LATE_PEER_PATIENCE
    while index == PEERS - 1 and not late_signal.exists():
        if time.monotonic() > deadline:
            sys.exit("The other peers did not start training.")
        time.sleep(0.02)
    model, strategy = DigitsCNN(), SwarmStrategy(target_batch_size=128, run_id="demo")
    progress = Progress(strategy, None if index else late_signal)
    trainer = Trainer(
        strategy=strategy,
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[progress],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = DataLoader(held_out, len(held_out))
    trainer.fit(model, DataLoader(train, BATCH_SIZES[index], shuffle=True), validation)
    weights = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
    result = {
        "batch": BATCH_SIZES[index],
        "first_step": progress.first_step,
        "steps": trainer.global_step,
        "samples": strategy.stats.samples,
        "accuracy": trainer.validate(model, validation, verbose=False)[0]["accuracy"],
        "weights": weights.hexdigest(),
    }
    (folder / f"{index}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ[PEER_INDEX_VARIABLE]))
