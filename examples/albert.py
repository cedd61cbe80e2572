"""Pretrains an ALBERT to fill in the masked tokens of a text file. Nothing is downloaded.

    lightning-swarm launch -n 2 examples/albert.py fit --config configs/albert.yaml --data.path book.txt

Each peer learns the tokenizer from the text, so all need the same text. Needs transformers.
"""

import hashlib
import unicodedata
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AlbertConfig, AlbertForMaskedLM, get_linear_schedule_with_warmup

SPECIAL_TOKENS = ["<pad>", "[MASK]"]
MASK = SPECIAL_TOKENS.index("[MASK]")


class Albert(LightningModule):
    """
    Args:
        layers: How often the one shared layer is applied.
        warmup: The share of all steps in which the rate rises to `lr`.
    """

    def __init__(
        self,
        tokenizer: str,
        length: int,
        embedding_size: int = 64,
        hidden_size: int = 64,
        heads: int = 2,
        layers: int = 2,
        lr: float = 5e-3,
        warmup: float = 0.1,
    ) -> None:
        super().__init__()
        self.lr, self.warmup, self.tokenizer = lr, warmup, Tokenizer.from_str(tokenizer)
        config = AlbertConfig(
            vocab_size=self.tokenizer.get_vocab_size(),
            max_position_embeddings=length,
            embedding_size=embedding_size,
            hidden_size=hidden_size,
            intermediate_size=4 * hidden_size,
            num_attention_heads=heads,
            num_hidden_layers=layers,
            hidden_act="gelu",
            initializer_range=(3 * hidden_size) ** -0.5,  # The usual 0.02 suits a width of 768.
        )
        self.albert = AlbertForMaskedLM(config)
        # A joiner takes over the swarm's buffers, so this one tells it which tokenizer the weights were trained with.
        self.own_digest = list(hashlib.sha256(tokenizer.encode()).digest())
        self.register_buffer("tokenizer_digest", torch.tensor(self.own_digest))

    def on_train_start(self) -> None:
        if self.tokenizer_digest.tolist() != self.own_digest:
            raise SystemExit("This run has another tokenizer. Use the text and --data.vocabulary that it began with.")

    def loss(self, tokens: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Asks for 15% of each sample's tokens. Of those, 80% are masked, 10% are random and 10% stay."""
        order, drop_reason = torch.rand(2, *tokens.shape, generator=generator).to(self.device)
        asked = order.argsort() < max(1, round(0.15 * tokens.shape[1]))
        random = torch.randint(self.albert.config.vocab_size, tokens.shape, generator=generator).to(self.device)
        inputs = torch.where(asked & (drop_reason < 0.9), torch.where(drop_reason < 0.8, MASK, random), tokens)
        # The output layer is the largest, so it sees only the tokens that are asked for.
        hidden = self.albert.albert(inputs).last_hidden_state[asked]
        return nn.functional.cross_entropy(self.albert.predictions(hidden), tokens[asked])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.loss(batch[0])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch[0], torch.Generator().manual_seed(batch_idx)), prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, betas=(0.9, 0.98))
        steps = self.trainer.estimated_stepping_batches
        scheduler = get_linear_schedule_with_warmup(optimizer, round(self.warmup * steps), steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def read_lines(path: str) -> list[str]:
    """Line endings and spacing are evened out, so that peers agree however each has saved the text."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path!r} as UTF-8 text: {error}") from None
    return [" ".join(words) for line in unicodedata.normalize("NFC", text).splitlines() if (words := line.split())]


class Corpus(LightningDataModule):
    """
    Args:
        path: A UTF-8 text file. Its last 5% are kept for validation.
        vocabulary: The most tokens that the tokenizer may have.
        length: The tokens in one sample.
        batch_size: The samples in one local batch. Peers may differ in it.
    """

    def __init__(self, path: str, vocabulary: int = 1024, length: int = 32, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size, lines = batch_size, read_lines(path)
        # BPE learns the same tokens in every process. WordPiece and Unigram do not.
        tokenizer = ByteLevelBPETokenizer(add_prefix_space=True)
        tokenizer.train_from_iterator(lines, vocabulary, show_progress=False, special_tokens=SPECIAL_TOKENS)
        self.tokenizer = tokenizer.to_str()
        tokens = torch.tensor([token for line in lines for token in tokenizer.encode(line).ids])
        if len(tokens) < 2 * length:
            raise SystemExit(f"{path!r} has {len(tokens)} tokens, fewer than two samples. Lower --data.length.")
        samples = tokens.unfold(0, length, length)
        self.train, self.held_out = map(TensorDataset, samples.tensor_split([int(0.95 * len(samples))]))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, 128)


class CommandLine(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.length", "model.length")
        parser.link_arguments("data.tokenizer", "model.tokenizer", apply_on="instantiate")


def main() -> LightningCLI:
    return CommandLine(Albert, Corpus)


if __name__ == "__main__":
    main()
