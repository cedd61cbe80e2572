"""The doctor's checks of the CPU and the GPUs."""

import shutil
from collections.abc import Iterator

import psutil
import torch

from lightning_swarm.cli.findings import Finding
from lightning_swarm.errors import printable


def check_devices() -> Iterator[Finding]:
    """Multiply two matrices on the CPU and on each GPU. Warn if NVIDIA's driver is there but torch sees no GPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    yield from map(_try, [torch.device("cpu"), *gpus])
    if not gpus and shutil.which("nvidia-smi"):
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES." if torch.version.cuda else "Install a CUDA build of torch."
        yield Finding("devices", "warn", f"NVIDIA's driver is installed, but torch sees no GPU. {fix}")


def _try(device: torch.device) -> Finding:
    try:
        ones = torch.ones(64, 64, device=device)
        if not (ones @ ones == 64).all():
            return Finding("devices", "FAIL", f"{device} multiplies matrices wrongly. Do not train on it.")
        return Finding("devices", "ok", f"{device}: {_describe(device)}")
    except RuntimeError as error:
        fix = "Install a build of torch that fits this device and its driver, or free its memory."
        return Finding("devices", "FAIL", f"{device} cannot multiply matrices ({printable(error)}). {fix}")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        name, (free, total) = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)
    else:
        memory = psutil.virtual_memory()
        name, free, total = f"{psutil.cpu_count()} cores", memory.available, memory.total
    return f"{name}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB of memory free"
