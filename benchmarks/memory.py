"""The peak memory of fine-tuning distilgpt2 on one peer, under each setting: `python -m benchmarks.memory`.

On a GPU this is torch's peak allocation. On a CPU it is the process's peak resident size, less that before the model.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from examples.finetune_gpt2 import LanguageModel
from lightning_swarm import SwarmStrategy

BATCH, TOKENS, BATCHES = 2, 256, 2
EIGHT_BIT, RECOMPUTE = {"optimizer_state": "8bit"}, {"activation_checkpointing": ["GPT2Block"]}
# The frozen layers, and the strategy's arguments, or None for plain Lightning.
SETTINGS: dict[str, tuple[int, dict[str, Any] | None]] = {
    "plain Lightning": (0, None),
    "swarm": (0, {}),
    "reuse_grad_buffers": (0, {"reuse_grad_buffers": True}),
    "optimizer_state: 8bit": (0, {"memory": EIGHT_BIT}),
    "activation_checkpointing": (0, {"memory": RECOMPUTE}),
    "offload_optimizer": (0, {"offload_optimizer": True}),
    "plain Lightning, 4 layers frozen": (4, None),
    "swarm, 4 layers frozen": (4, {}),
    "4 layers frozen, 8bit, checkpointing, reuse": (4, {"memory": EIGHT_BIT | RECOMPUTE, "reuse_grad_buffers": True}),
}


class ForgetLoading(Callback):
    def on_train_start(self, *_: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.


def measure(setting: str) -> float:
    import bitsandbytes  # noqa: F401, so that its code counts for no setting
    from transformers import GPT2LMHeadModel  # noqa: F401

    frozen_layers, arguments = SETTINGS[setting]
    before = psutil.Process().memory_info().rss
    options = {"accumulate_grad_batches": BATCHES}
    if arguments is not None:
        options = {"strategy": SwarmStrategy(BATCH * BATCHES, host_maddrs="/ip4/127.0.0.1/tcp/0", **arguments)}
    trainer = Trainer(
        devices=1, max_steps=2, logger=False, enable_checkpointing=False, callbacks=ForgetLoading(), **options
    )
    trainer.fit(LanguageModel(frozen_layers=frozen_layers), DataLoader(list(torch.randint(50000, (16, TOKENS))), BATCH))
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 - before


if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"\n{measure(sys.argv[1])}")
        sys.exit()
    print("| Setting | Peak |\n|---|---|")
    for name in SETTINGS:
        if name != "offload_optimizer" or torch.cuda.is_available():
            # Every tensor gets its own mapping, so that freed memory stops counting.
            environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
            command = [sys.executable, "-m", "benchmarks.memory", name]
            output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
            print(f"| {name} | {float(output.split()[-1]) / 1e6:,.0f} MB |", flush=True)
