"""LoRA fine-tuning of a text-to-image diffusion model in fp16, which stops training its text encoder halfway.

    lightning-swarm launch -n 2 examples/diffusion_lora.py --steps 40
    python examples/diffusion_lora.py --pretrained stable-diffusion-v1-5/stable-diffusion-v1-5 --size 512

Without --pretrained, the pipeline is tiny and random. The pictures are scikit-learn's handwritten digits (UCI,
E. Alpaydin and C. Kaynak), with captions such as "a handwritten seven". Needs diffusers, peft and transformers.
"""

import argparse
import string
from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig, inject_adapter_in_model
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, get_cosine_schedule_with_warmup

from lightning_swarm import SwarmStrategy

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PARTS = {
    "tokenizer": CLIPTokenizer,
    "text_encoder": CLIPTextModel,
    "vae": AutoencoderKL,
    "unet": UNet2DConditionModel,
    "scheduler": DDPMScheduler,
}


def pretrained_pipeline(name: str) -> dict[str, Any]:
    return {part: kind.from_pretrained(name, subfolder=part) for part, kind in PARTS.items()}


def tiny_pipeline() -> dict[str, Any]:
    tokens = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
    text = CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    return {
        "tokenizer": CLIPTokenizer({token: n for n, token in enumerate(tokens)}, [], model_max_length=20),
        "text_encoder": CLIPTextModel(text),
        "vae": AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        "unet": UNet2DConditionModel(
            block_out_channels=(16,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            layers_per_block=1,
            cross_attention_dim=32,
            attention_head_dim=2,
            norm_num_groups=4,
        ),
        "scheduler": DDPMScheduler(),
    }


def adapters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in module.named_parameters() if "lora_" in name]


class DiffusionLoRA(LightningModule):
    def __init__(self, pipeline: dict[str, Any], size: int, lr: float) -> None:
        super().__init__()
        self.size, self.lr = size, lr
        self.tokenizer, self.noise = pipeline["tokenizer"], pipeline["scheduler"]
        self.vae = pipeline["vae"].requires_grad_(False)
        self.unet = inject_adapter_in_model(LoraConfig(target_modules=["to_q", "to_v", "to_out.0"]), pipeline["unet"])
        self.text = inject_adapter_in_model(LoraConfig(target_modules=["q_proj", "v_proj"]), pipeline["text_encoder"])

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        images = nn.functional.interpolate(batch["image"], self.size, mode="bilinear").expand(-1, 3, -1, -1)
        latents = self.vae.encode(images).latent_dist.sample() * self.vae.config.scaling_factor
        tokens = self.tokenizer(batch["caption"], padding="max_length", truncation=True, return_tensors="pt")
        noise = torch.randn_like(latents)
        times = torch.randint(self.noise.config.num_train_timesteps, (len(latents),), device=self.device)
        context = self.text(tokens.input_ids.to(self.device)).last_hidden_state
        predicted = self.unet(self.noise.add_noise(latents, noise, times), times, context).sample
        velocity = self.noise.config.prediction_type == "v_prediction"
        target = self.noise.get_velocity(latents, noise, times) if velocity else noise
        loss = nn.functional.mse_loss(predicted.float(), target.float())
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_start(self, *_: Any) -> None:
        if self.global_step == self.trainer.max_steps // 2:
            # The scheduler and the grad scaler carry on with the new optimizer.
            self.text.requires_grad_(False)
            self.trainer.optimizers = [torch.optim.AdamW(adapters(self.unet), self.lr)]

    def configure_optimizers(self) -> Any:
        groups = [{"params": adapters(self.unet)}, {"params": adapters(self.text), "lr": self.lr / 2}]
        optimizer, steps = torch.optim.AdamW(groups, self.lr), self.trainer.max_steps
        scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def captioned_digits() -> list[dict[str, Any]]:
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
    return [{"image": image, "caption": f"a handwritten {WORDS[n]}"} for image, n in zip(images, labels, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pretrained", help="the name or folder of a Stable Diffusion 1 or 2 pipeline")
    parser.add_argument("--size", type=int, default=8, help="the pictures' width and height")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--target-batch-size", type=int, default=16)
    given = parser.parse_args()
    seed_everything(0)
    pipeline = pretrained_pipeline(given.pretrained) if given.pretrained else tiny_pipeline()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = Trainer(
        strategy=SwarmStrategy(given.target_batch_size, run_id="diffusion"),
        accelerator=device,
        # On a GPU this is precision="16-mixed". On a CPU, Lightning would turn that into bf16 without a scaler.
        plugins=[MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))],
        max_steps=given.steps,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
    )
    data = DataLoader(captioned_digits(), given.batch_size, shuffle=True)
    trainer.fit(DiffusionLoRA(pipeline, given.size, given.lr), data)


if __name__ == "__main__":
    main()
