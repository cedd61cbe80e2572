"""LoRA fine-tuning of a text-to-image diffusion model in fp16, which stops training its text encoder halfway.

    lightning-swarm launch -n 2 examples/diffusion_lora.py fit --config configs/diffusion_lora.yaml

Without --model.pretrained, the pipeline is tiny and random. The pictures are scikit-learn's handwritten digits (UCI,
E. Alpaydin and C. Kaynak), with captions such as "a handwritten seven". Needs diffusers, peft and transformers.
"""

import string
from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from peft import LoraConfig, inject_adapter_in_model
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, get_cosine_schedule_with_warmup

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
    """
    Args:
        pretrained: The name or folder of a Stable Diffusion 1 or 2 pipeline.
        size: The pictures' width and height.
    """

    def __init__(self, pretrained: str | None = None, size: int = 8, lr: float = 5e-3) -> None:
        super().__init__()
        pipeline = pretrained_pipeline(pretrained) if pretrained else tiny_pipeline()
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
        if self.global_step == self.trainer.estimated_stepping_batches // 2:
            # The scheduler and the grad scaler carry on with the new optimizer.
            self.text.requires_grad_(False)
            self.trainer.optimizers = [torch.optim.AdamW(adapters(self.unet), self.lr)]

    def configure_optimizers(self) -> Any:
        groups = [{"params": adapters(self.unet)}, {"params": adapters(self.text), "lr": self.lr / 2}]
        optimizer, steps = torch.optim.AdamW(groups, self.lr), self.trainer.estimated_stepping_batches
        scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class CaptionedDigits(LightningDataModule):
    def __init__(self, batch_size: int = 4) -> None:
        super().__init__()
        self.batch_size = batch_size
        pixels, labels = load_digits(return_X_y=True)
        images = torch.tensor(pixels / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
        captions = [f"a handwritten {WORDS[label]}" for label in labels]
        self.samples = [{"image": image, "caption": text} for image, text in zip(images, captions, strict=True)]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.samples, self.batch_size, shuffle=True)


def main() -> LightningCLI:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # On a GPU this is precision="16-mixed". On a CPU, Lightning would turn that into bf16 without a scaler.
    fp16 = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": device}}
    return LightningCLI(DiffusionLoRA, CaptionedDigits, trainer_defaults={"accelerator": device, "plugins": [fp16]})


if __name__ == "__main__":
    main()
