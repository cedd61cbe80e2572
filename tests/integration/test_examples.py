"""Every config trains its example on two peers, in a small form and on data that is made here."""

import contextlib
import csv
import gzip
import importlib
import io
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.harness import wait_until
from tests.support.paths import ROOT

SMALL_ALBERT = {"data.path": "text.txt", "data.vocabulary": 300, "data.batch_size": 8, "data.length": 8}
SMALL_RESNET = {"trainer.strategy.target_batch_size": 64, "data.batch_size": 16, "model.widths": "[8,16]"}


def example_of(config):
    """A config begins with the command that runs it."""
    text = (ROOT / "configs" / f"{config}.yaml").read_text()
    return re.search(rf"^# lightning-swarm .* examples/(\w+)\.py fit --config configs/{config}\.yaml", text, re.M)[1]


def start(peers, config, options, together=2):
    def job():
        arguments = {"config": ROOT / "configs" / f"{config}.yaml", "trainer.enable_progress_bar": False, **options}
        sys.argv = ["example", "fit", *(f"--{name}={value}" for name, value in arguments.items())]
        trainer = importlib.import_module(example_of(config)).main().trainer
        return Path(trainer.log_dir), trainer.strategy.stats

    variables = {"INITIAL_PEERS": ",".join(peers.addresses), "SWARM_STARTING_PEERS": str(together)}
    return peers.run(job, CUDA_VISIBLE_DEVICES="", **variables)


class Run:
    """What two peers left on disk."""

    def __init__(self, peers, config, options):
        folders, self.stats = zip(
            *(peer.result() for peer in [start(peers, config, options) for _ in "12"]), strict=True
        )
        self.checkpoint, other = (torch.load(next(folder.glob("checkpoints/*.ckpt"))) for folder in folders)
        torch.testing.assert_close(self.checkpoint["state_dict"], other["state_dict"], atol=0, rtol=0)
        self.steps, self.optimization = other["global_step"], other["lightning_swarm"]["optimization"]
        self._rows = list(csv.DictReader((folders[0] / "metrics.csv").read_text().splitlines()))

    def logged(self, name):
        return [float(row[name]) for row in self._rows if row[name]]


def stripes(count):
    """Noisy pictures whose class is the place of a bright band."""
    labels = np.arange(count, dtype=np.uint8) % 3
    noise = np.random.default_rng(count).integers(100, size=(count, 12, 12))
    return (noise + 150 * (np.arange(12) // 4 == labels[:, None, None])).astype(np.uint8), labels


def write_idx_files():
    for part, count in ("train", 270), ("t10k", 60):
        for kind, values in zip(("images", "labels"), stripes(count), strict=True):
            header = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes()
            Path(f"{part}-{kind}-idx{values.ndim}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))


def write_image_folder():
    from PIL import Image

    for part, count in ("train", 135), ("test", 30):
        forms = itertools.cycle([("L", "png"), ("RGB", "JPG"), ("RGBA", "png"), ("P", "gif")])
        for index, (pixels, label) in enumerate(zip(*stripes(count), strict=True)):
            (folder := Path(part, f"class {label}")).mkdir(parents=True, exist_ok=True)
            mode, suffix = next(forms)
            Image.fromarray(pixels).resize((20 + index % 3, 20)).convert(mode).save(folder / f"{index}.{suffix}")
    Path("train/.ipynb_checkpoints").mkdir()
    for stray in "train/class 0/._0.png", "train/class 0/Thumbs.db", "train/notes.txt":
        Path(stray).write_text("no image")


def write_text(path="text.txt", animals=("cat", "dog", "héron")):
    lines = [f"the {one} sees the {other} run." for one, other in itertools.product(animals, repeat=2)]
    Path(path).write_text("\n".join(lines * 40), encoding="utf-8")


def digits(run):
    result = run({})
    assert result.steps == 5 * 23
    assert result.logged("accuracy")[-1] > 0.9
    return result


def digits_changes(run):
    assert digits(run).optimization["optimizers"][0]["class"].endswith("SGD")


def resnet(run):
    write_idx_files()
    result = run(SMALL_RESNET | {"data.path": ".", "trainer.max_epochs": 8})
    assert result.steps == 8 * 4
    assert result.checkpoint["lr_schedulers"][0]["base_lrs"] == [pytest.approx(4e-3 * (64 / 256) ** 0.5)]
    assert result.logged("test_accuracy")[0] > 0.9


def albert(run):
    write_text()
    sizes = {"trainer.max_steps": 30, "trainer.val_check_interval": 10, "trainer.strategy.target_batch_size": 32}
    first, _, last = run(SMALL_ALBERT | sizes).logged("val_loss")
    assert last < first < np.log(300)


def finetune_gpt2(run):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    write_text()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(["text.txt"], 300, show_progress=False)
    tokenizer.save("tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file="tokenizer.json").save_pretrained("gpt")
    config = GPT2Config(vocab_size=300, n_embd=32, n_layer=5, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("gpt")
    result = run(
        {"model.name": "gpt", "model.lr": 1e-2, "data.path": "text.txt", "data.length": 16, "trainer.max_steps": 6}
    )
    assert result.logged("loss")[-1] < result.logged("loss")[0]
    assert result.optimization["optimizers"][0]["class"] == "bitsandbytes.AdamW8bit"
    assert "gpt.transformer.h.3.mlp.c_fc.weight" in result.optimization["frozen"]


def diffusion_lora(run):
    from diffusion_lora import tiny_pipeline

    for name, part in tiny_pipeline().items():
        part.save_pretrained(f"pipeline/{name}")
    result = run({"model.pretrained": "pipeline", "trainer.max_steps": 8})
    (group,) = result.optimization["optimizers"][0]["groups"]
    assert all(name.startswith("unet.") and "lora_" in name for name in group)
    assert result.steps == result.checkpoint["lr_schedulers"][0]["last_epoch"] == 8
    assert result.checkpoint["MixedPrecision"]["scale"] > 1
    weights = result.checkpoint["state_dict"]
    assert {name.partition(".")[0] for name in weights if "lora_B" in name and weights[name].any()} == {"unet", "text"}


SMALL_FORMS = {form.__name__: form for form in (digits, digits_changes, resnet, albert, finetune_gpt2, diffusion_lora)}


@pytest.mark.filterwarnings("ignore:Precision 16-mixed is not supported by the model summary")
@pytest.mark.parametrize("config", SMALL_FORMS)
def test_example_trains_on_two_peers(peers, config):
    SMALL_FORMS[config](lambda options: Run(peers, config, options))


LOOPS = {
    "plain_loop": (["--epochs=2", "--checkpoint=digits.pt"], r"epoch 2, step 24: accuracy 0\.[789]"),
    "fabric_loop": (["--steps=30", "--precision=bf16-mixed"], r"step 30: loss 0\.\d"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_example_trains_on_two_peers(peers, name):
    def job():
        sys.argv = [name, *LOOPS[name][0]]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            importlib.import_module(name).main()
        return output.getvalue().splitlines()[-1]

    variables = {"INITIAL_PEERS": ",".join(peers.addresses), "SWARM_STARTING_PEERS": "2", "CUDA_VISIBLE_DEVICES": ""}
    first, second = (peer.result() for peer in [peers.run(job, **variables) for _ in "12"])
    assert first == second
    assert re.match(LOOPS[name][1], first)


def test_no_config_or_example_is_left_out():
    configs = sorted((ROOT / "configs").iterdir())
    assert {path.stem for path in configs} == SMALL_FORMS.keys()
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*map(example_of, SMALL_FORMS), *LOOPS}
    manual = (ROOT / "docs/examples.md").read_text()
    assert [path.name for path in configs if f"--config configs/{path.name}" not in manual] == []


def test_resnet_example_learns_from_an_untidy_image_folder(peers):
    write_image_folder()
    result = Run(peers, "resnet", SMALL_RESNET | {"data.path": ".", "data.size": 10, "trainer.max_epochs": 15})
    assert len(result.checkpoint["state_dict"]["layers.4.bias"]) == 3
    assert result.logged("test_accuracy")[0] > 0.9


def test_resnet_example_names_the_file_that_it_cannot_use():
    from resnet import Images

    with pytest.raises(SystemExit, match="neither Fashion-MNIST's"):
        Images(".")
    write_idx_files()
    cut = Path("t10k-images-idx3-ubyte.gz")
    cut.write_bytes(cut.read_bytes()[:100])
    with pytest.raises(SystemExit, match=cut.name):
        Images(".")
    write_image_folder()
    Path("test/class 0/0.png").write_text("no image")
    with pytest.raises(OSError, match=r"0\.png.*remove it"):
        Images(".").test[0]
    Path("test/class 2").rename("test/other")
    with pytest.raises(SystemExit, match=r"train/ lacks: \['other'\]"):
        Images(".")


def test_albert_example_reads_a_text_alike_however_it_was_saved():
    from albert import Corpus

    write_text()
    text = Path("text.txt").read_text(encoding="utf-8")
    Path("windows.txt").write_text(text.replace("é", "e\u0301").replace("\n", " \r\n\r\n"), encoding="utf-8-sig")
    plain, windows = Corpus("text.txt"), Corpus("windows.txt")
    assert plain.tokenizer == windows.tokenizer
    assert torch.equal(plain.train.tensors[0], windows.train.tensors[0])
    for content, cause in (text.encode("utf-16"), "as UTF-8"), (b"", "0 tokens"):
        Path("bad.txt").write_bytes(content)
        with pytest.raises(SystemExit, match=cause):
            Corpus("bad.txt")


def test_albert_example_refuses_to_join_with_another_tokenizer(peers):
    write_text()
    write_text("other.txt", ("cow", "pig", "weasel"))
    options = SMALL_ALBERT | {"data.vocabulary": 262, "trainer.max_steps": 10**6, "trainer.log_every_n_steps": 1}
    start(peers, "albert", options | {"trainer.logger.flush_logs_every_n_steps": 1}, together=1)
    wait_until(Path("lightning_logs/version_0/metrics.csv").exists)
    with pytest.raises(SystemExit, match="another tokenizer"):
        start(peers, "albert", options | {"data.path": "other.txt"}, together=1).result()
