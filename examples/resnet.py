"""A small ResNet at a batch size of 8,192, on Fashion-MNIST or on a folder of images.

    lightning-swarm launch -n 2 examples/resnet.py fit --config configs/resnet.yaml --data.path FOLDER

FOLDER holds Fashion-MNIST's four .gz files, or images as train/CLASS/* and test/CLASS/*, for which it needs pillow.
Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research.
"""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

BASE_BATCH_SIZE = 256


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """A residual block that halves the picture's sides."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, 2), nn.ReLU(True), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = convolution(inputs, outputs, 1, 2)

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.shortcut(features)).relu_()


class ResNet(LightningModule):
    """
    Args:
        widths: The channels of the stem, and of each block after it.
        base_lr: The peak rate for a batch of 256. It grows with the square root of target_batch_size.
        warmup: The share of all steps in which the rate rises to its peak.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        classes: int,
        widths: tuple[int, ...] = (16, 32, 64),
        base_lr: float = 4e-3,
        warmup: float = 0.1,
        weight_decay: float = 0.1,
    ) -> None:
        super().__init__()
        self.base_lr, self.warmup, self.weight_decay = base_lr, warmup, weight_decay
        positions = math.prod(math.ceil(side / 2 ** len(widths)) for side in shape[1:])
        self.layers = nn.Sequential(
            convolution(shape[0], widths[0], 3, 2),
            nn.ReLU(True),
            *map(Block, widths, widths[1:]),
            nn.Flatten(),
            nn.Linear(widths[-1] * positions, classes),
        ).to(memory_format=torch.channels_last)
        self.val_accuracy = MulticlassAccuracy(classes, average="micro")
        self.test_accuracy = self.val_accuracy.clone()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers((pixels / 127.5 - 1).to(self.dtype))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.val_accuracy.update(self(batch[0]), batch[1])
        self.log("val_accuracy", self.val_accuracy, prog_bar=True)

    def test_step(self, batch: list[Tensor]) -> None:
        self.test_accuracy.update(self(batch[0]), batch[1])
        self.log("test_accuracy", self.test_accuracy)

    def configure_optimizers(self) -> Any:
        peak = self.base_lr * math.sqrt(self.trainer.strategy.settings.target_batch_size / BASE_BATCH_SIZE)
        # The run has few steps, so Adam's averages must be short, and the warm-up is a share of them.
        optimizer = torch.optim.AdamW(self.parameters(), peak, betas=(0.8, 0.95), weight_decay=self.weight_decay)
        steps = self.trainer.estimated_stepping_batches
        rise, fall = max(1, self.warmup * steps), 0.6 * steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / rise, 1, (steps - n) / fall))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def read_idx(path: Path, dimensions: int) -> Tensor:
    try:
        data = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(data, ">u4", dimensions, offset=4)
        return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SystemExit(f"Cannot read {str(path)!r} as a gzipped IDX file: {error}. Download it again.") from None


def idx_dataset(folder: Path, part: str) -> TensorDataset:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", 3)
    return TensorDataset(images.unsqueeze(1), read_idx(folder / f"{part}-labels-idx1-ubyte.gz", 1).long())


def visible(folder: Path, pattern: str) -> list[Path]:
    """Sorted, so that all peers number the classes alike and hold out the same images."""
    found = folder.glob(pattern)
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


class ImageFolder(Dataset):
    def __init__(self, folder: Path, classes: list[str], size: int) -> None:
        from PIL import Image

        self.size, self.labels = size, {name: label for label, name in enumerate(classes)}
        self.paths = [path for path in visible(folder, "*/*") if path.suffix.lower() in Image.registered_extensions()]
        if not self.paths:
            raise SystemExit(f"{str(folder)!r} has no images. Put them in one folder for each class.")
        if unknown := {path.parent.name for path in self.paths} - self.labels.keys():
            raise SystemExit(f"{str(folder)!r} has classes that train/ lacks: {sorted(unknown)}.")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import Image, ImageOps

        path = self.paths[index]
        try:
            with Image.open(path) as image:
                square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (self.size, self.size))
        except OSError as error:
            raise OSError(f"Cannot read the image {str(path)!r}: {error}. Replace or remove it.") from None
        return torch.tensor(np.array(square)).permute(2, 0, 1), self.labels[path.parent.name]


class Images(LightningDataModule):
    """
    Args:
        path: A folder with Fashion-MNIST's four .gz files, or with images as train/CLASS/* and test/CLASS/*.
        size: The side of the square to which a folder's images are scaled and cropped.
        batch_size: The samples in one local batch. Peers may differ in it.
        held_out: The share of the training images that is kept for validation.
    """

    def __init__(
        self, path: str, size: int = 32, batch_size: int = 256, held_out: float = 0.05, workers: int = 0
    ) -> None:
        super().__init__()
        self.batch_size, self.workers = batch_size, workers
        folder = Path(path).expanduser()
        if (folder / "train").is_dir():
            names = [each.name for each in visible(folder / "train", "*") if each.is_dir()]
            train, self.test = (ImageFolder(folder / part, names, size) for part in ("train", "test"))
            self.classes = len(names)
        elif any(folder.glob("*-ubyte.gz")):
            train, self.test = (idx_dataset(folder, part) for part in ("train", "t10k"))
            self.classes = int(train.tensors[1].max()) + 1
        else:
            raise SystemExit(f"{path!r} has neither Fashion-MNIST's .gz files nor a folder train/. Set --data.path.")
        self.shape = tuple(train[0][0].shape)
        count = math.ceil(held_out * len(train))
        self.train, self.val = random_split(train, [len(train) - count, count], torch.Generator().manual_seed(0))

    def train_dataloader(self) -> DataLoader:
        whole_batches = len(self.train) >= self.batch_size  # BatchNorm cannot train on a last batch of one image.
        return DataLoader(self.train, self.batch_size, shuffle=True, num_workers=self.workers, drop_last=whole_batches)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.batch_size, num_workers=self.workers)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.batch_size, num_workers=self.workers)


class CommandLine(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in "shape", "classes":
            parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")

    def after_fit(self) -> None:
        self.trainer.test(self.model, datamodule=self.datamodule)


def main() -> LightningCLI:
    return CommandLine(ResNet, Images)


if __name__ == "__main__":
    main()
