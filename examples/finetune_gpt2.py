"""Fine-tunes the top layers of a GPT-2 on a text file. The strategy and its memory settings come from the config.

    lightning-swarm launch -n 2 examples/finetune_gpt2.py fit --config configs/finetune_gpt2.yaml --data.path book.txt

Needs transformers and bitsandbytes.
"""

from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


class LanguageModel(LightningModule):
    def __init__(self, name: str = MODEL, frozen_layers: int = 4, lr: float = 1e-4) -> None:
        super().__init__()
        self.lr = lr
        self.gpt = AutoModelForCausalLM.from_pretrained(name).train()
        layers = self.gpt.transformer
        for part in [layers.wte, layers.wpe, *layers.h[:frozen_layers]] if frozen_layers else []:
            part.requires_grad_(False)

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.gpt(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], self.lr)


class TextFile(LightningDataModule):
    def __init__(self, path: str, name: str = MODEL, length: int = 128, batch_size: int = 4) -> None:
        super().__init__()
        self.batch_size = batch_size
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SystemExit(f"Cannot read {path!r} as UTF-8 text: {error}") from None
        tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
        if len(tokens) < length:
            raise SystemExit(f"{path!r} has {len(tokens)} tokens, fewer than one sample. Lower --data.length.")
        self.samples = list(tokens.unfold(0, length, length))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.samples, self.batch_size, shuffle=True)


class CommandLine(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.name", "data.name")


def main() -> LightningCLI:
    return CommandLine(LanguageModel, TextFile)


if __name__ == "__main__":
    main()
