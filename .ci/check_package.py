"""Installs the package into a new environment as a user would, and runs the documented commands away from the checkout.

pip resolves every dependency but torch, which is held at the version in requirements-dev.txt. The wheel is built from
the working tree, and the git URL gives the last commit. No traffic of the peers leaves this machine.
"""

import argparse
import ast
import contextlib
import gzip
import json
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS = 1200

# For each config: its script, what else that needs, and options that make the run tiny. Those with fewer needs come
# first, so that one example's packages hide as little as possible of what another lacks.
EXAMPLES = {
    "digits": ("digits", [], "--trainer.max_epochs=1"),
    "digits_changes": ("digits", [], "--trainer.max_epochs=2"),
    "resnet": ("resnet", [], "--data.path=. --trainer.max_steps=2 --trainer.strategy.target_batch_size=512"),
    "albert": ("albert", ["transformers"], "--data.path=book.txt --trainer.max_steps=2"),
    # Training would download a model.
    "finetune_gpt2": ("finetune_gpt2", ["transformers", "bitsandbytes"], "--data.path=book.txt --print_config"),
    "diffusion_lora": ("diffusion_lora", ["diffusers", "peft", "transformers"], "--trainer.max_steps=4"),
}
LOOP_EXAMPLES = [
    "examples/plain_loop.py --checkpoint digits.pt --epochs 1",
    "examples/fabric_loop.py --devices 2 --precision bf16-mixed --steps 5",
]

# The README's script goes in the middle. Its batches are slow until the file `hurry` exists, so that others can join.
SCRIPT = """
import os, time
import torch
from lightning.pytorch import LightningModule

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        print("ran a batch", flush=True)
        time.sleep(0 if os.path.exists("hurry") else 1)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

model, train_loader = Model(), torch.utils.data.DataLoader(torch.randn(64, 512, 4).flatten(0, 1), 512)
{readme}
print("\\nweights:", model.layer.weight.tolist())
"""

# Prints the modules that the package's own requirements provide, without the requirements of those.
DECLARED_MODULES = """
import json
from importlib.metadata import files, requires
from packaging.requirements import Requirement
needs = [*map(Requirement, requires("lightning-swarm"))]
found = {path.parts[0].partition(".")[0] for need in needs if not need.marker for path in files(need.name)}
print(json.dumps([*found, *(need.name for need in needs if need.marker)]))
"""


class Command:
    """A running command, whose output is shown only if it fails."""

    def __init__(self, words: list[str], folder: Path, variables: dict[str, str]) -> None:
        self._title, self._started = " ".join(words).partition("\n")[0], time.monotonic()
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                words, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
            )

    def wait_for(self, pattern: str) -> str:
        """Wait until the output matches a pattern, and return the match."""
        while True:
            ended = self._process.poll() is not None
            if match := re.search(pattern, self._output()):
                return match[0]
            if ended or time.monotonic() - self._started > DEADLINE_SECONDS:
                sys.exit(f"{self._output()}\nFAILED: {self._title} did not print {pattern!r}")
            time.sleep(0.1)

    def finish(self) -> str:
        """Wait for the command to succeed, and return its output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(DEADLINE_SECONDS)
        if (status := self._process.returncode) != 0:
            sys.exit(f"{self._output()}\nFAILED: {self._title} " + (f"ended with {status}" if status else "hangs"))
        print(f"ok {time.monotonic() - self._started:4.0f} s  {self._title}", flush=True)
        return self._output()

    @property
    def pid(self) -> int:
        """The command's process id."""
        return self._process.pid

    def stop(self) -> None:
        """Kill the command and its children, if it still runs."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _output(self) -> str:
        return self._log.read_text(errors="replace")


class Environment(contextlib.ExitStack):
    """A new virtual environment in a folder. Leaving it stops every command that it started."""

    def __init__(self, folder: Path, torch: str) -> None:
        super().__init__()
        self.folder = folder
        hidden = ("PYTHONPATH", "SWARM_", "PL_", "INITIAL_PEERS")
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith(hidden)} | {
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "SWARM_HOST_MADDRS": "/ip4/127.0.0.1/tcp/0",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        # Without bytecode from pip or from the first import, every command would compile torch again.
        self._variables.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        (folder / "torch.txt").write_text(torch)

    def start(self, *words: str, **variables: str) -> Command:
        """Start a command in the folder, with the environment activated."""
        command = Command(list(words), self.folder, self._variables | variables)
        self.callback(command.stop)
        return command

    def run(self, *words: str, **variables: str) -> str:
        """Run a command to its end, and return its output."""
        return self.start(*words, **variables).finish()

    def install(self, *words: str) -> None:
        """Install packages, with a constraint on torch alone."""
        self.run("pip", "install", "--no-compile", "--constraint=torch.txt", *words)


def build_wheel(environment: Environment) -> str:
    """Build the wheel by way of the source archive, with tools that stay out of the environment."""
    environment.install("--target=tools", "build")
    environment.run("python", "-m", "build", "--outdir=dist", str(ROOT), PYTHONPATH=str(environment.folder / "tools"))
    return f"dist/{next(environment.folder.glob('dist/*.whl')).name}"


def imported_modules(folder: Path) -> Iterator[str]:
    """Yield the top-level module of every import in a folder's source, also of those inside functions."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def check_imports(environment: Environment) -> None:
    """Fail if the package imports something that it does not declare, even if a dependency brings it along."""
    declared = json.loads(environment.run("python", "-c", "# the declared modules" + DECLARED_MODULES).splitlines()[-1])
    known = {*declared, *sys.stdlib_module_names, "lightning_swarm"}
    if undeclared := set(imported_modules(ROOT / "lightning_swarm")) - known:
        sys.exit(f"FAILED: the package imports {sorted(undeclared)}. Declare them in pyproject.toml.")


def isolate(environment: Environment) -> list[str]:
    """Return a prefix that runs commands on their default addresses, in a new network namespace without a way out.

    It is empty where no namespace can be made. Commands then listen on loopback, where a swarm has no invite.
    """
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        print("Without root and iproute2, the README's peers meet by an address in place of an invite.")
        return []
    holder = environment.start("unshare", "--net", "sh", "-ec", "ip link set lo up; echo ready; exec sleep infinity")
    holder.wait_for("ready")
    return ["nsenter", f"--target={holder.pid}", "--net", "env", "--unset=SWARM_HOST_MADDRS"]


def check_readme(environment: Environment) -> None:
    """Train the README's script on two peers, with the monitor and the doctor as observers."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    readme = next(block for block in blocks if "trainer.fit(model, train_loader)" in block)
    (environment.folder / "train.py").write_text(SCRIPT.format(readme=readme))
    isolated = isolate(environment)
    first = environment.start(*isolated, "python", "train.py")
    name, _, value = first.wait_for(r"(SWARM_INVITE|INITIAL_PEERS)=\S+(?=\s)").partition("=")
    second = environment.start(*isolated, "python", "train.py", **{name: value})
    doctor = environment.start(*isolated, "lightning-swarm", "doctor", **{name: value})
    second.wait_for("ran a batch")
    environment.run(*isolated, "lightning-swarm", "monitor", **{name: value})
    print(doctor.finish().partition("\nok    devices")[0], flush=True)
    (environment.folder / "hurry").touch()
    weights = [re.findall(r"weights: \[.*", peer.finish()) for peer in (first, second)]
    if not weights[0] or weights[0] != weights[1]:
        sys.exit(f"FAILED: the two peers of the README's script ended with {weights}")


def write_data(folder: Path) -> None:
    """Write a text, and random images in Fashion-MNIST's format."""
    rng = random.Random(0)
    (folder / "book.txt").write_text(" ".join(rng.choices(["the", "cat", "sees", "a", "heron.\n"], k=20_000)))
    for part, count in ("train", 1200), ("t10k", 30):
        images = struct.pack(">4I", 0x803, count, 12, 12) + rng.randbytes(count * 12 * 12)
        labels = struct.pack(">2I", 0x801, count) + bytes(index % 3 for index in range(count))
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def check_example(environment: Environment, config: str) -> None:
    """Launch an example on two peers, after installing only what its docstring says that it needs."""
    script, needs, options = EXAMPLES[config]
    docstring = ast.get_docstring(ast.parse((ROOT / f"examples/{script}.py").read_text("utf-8"))) or ""
    if unnamed := [need for need in needs if need not in docstring]:
        sys.exit(f"FAILED: the docstring of examples/{script}.py does not say that it needs {unnamed}")
    if needs:
        environment.install(*needs)
    environment.run(
        *f"lightning-swarm launch -n 2 examples/{script}.py fit --config configs/{config}.yaml {options}".split()
    )


def check(environment: Environment, *, quick: bool) -> None:
    """Check the wheel, and then the git URL in its place."""
    if unlisted := {path.stem for path in ROOT.glob("configs/*.yaml")} - EXAMPLES.keys():
        sys.exit(f"FAILED: add {sorted(unlisted)} to EXAMPLES in {__file__}")
    for name in "examples", "configs":
        shutil.copytree(ROOT / name, environment.folder / name)
    write_data(environment.folder)

    environment.install(build_wheel(environment))
    environment.run("pip", "check")
    check_imports(environment)
    check_readme(environment)
    if not quick:
        check_example(environment, "digits")
        environment.run("lightning-swarm", "launch", "-n", "2", "train.py")
        environment.run("lightning-swarm", "demo")
        for command in LOOP_EXAMPLES:
            environment.run("lightning-swarm", "launch", "-n", "2", *command.split())

    environment.run("pip", "uninstall", "--yes", "lightning-swarm")
    environment.install(f"git+{ROOT.as_uri()}")
    for config in ["digits"] if quick else EXAMPLES:
        check_example(environment, config)


def main() -> None:
    """Run the checks with the Python that runs this script."""
    pinned = next(line for line in (ROOT / "requirements-dev.txt").read_text().split() if line.startswith("torch=="))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the demo, and every example but digits")
    parser.add_argument("--torch", default=pinned, help="the constraint, or 'torch' for none (default: %(default)s)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and do not remove it")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory() as temporary:
        if options.keep:
            options.keep.mkdir(parents=True)
        with Environment((options.keep or Path(temporary)).resolve(), options.torch) as environment:
            check(environment, quick=options.quick)
    print(f"The package installs and runs on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    main()
