"""Checks whether a peer can train on this machine and reach a swarm, and says what to do if not."""

import importlib
import logging
import platform
import shutil
import textwrap
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

from packaging.requirements import Requirement

from lightning_swarm.cli.findings import Finding
from lightning_swarm.errors import printable

_SHOWN = ["lightning-swarm", "torch", "lightning", "hivemind"]
_IMPORTED = ["torch", "lightning.pytorch", "lightning_swarm.transport.engine", "lightning_swarm.strategy.strategy"]
# As in pyproject.toml. The installed metadata of a clone may be older, and still allow a version that fails.
_CLI_PARSER = Requirement("jsonargparse[signatures]>=4.39,<5")
_REINSTALL = "Run pip check, or install into a new environment."


def doctor(**network: Any) -> int:
    """Run every check and print its finding. Return the exit status: 1 if any check failed, or else 0."""
    failed = []
    for finding in _examine(network):
        _print(finding)
        if finding.verdict == "FAIL":
            failed.append(finding.check)
    print(f"\nFailed: {', '.join(dict.fromkeys(failed))}." if failed else "\nNothing failed.")
    return int(bool(failed))


def _examine(network: dict[str, Any]) -> Iterator[Finding]:
    yield (installation := _check_installation())
    if installation.verdict != "FAIL":
        # Only now is it known that these can be imported.
        from lightning_swarm.cli.device_checks import check_devices
        from lightning_swarm.cli.network_checks import check_network

        yield _check_lightning_cli(_CLI_PARSER)
        yield from check_devices()
        yield from check_network(**network)


def _check_installation() -> Finding:
    declared = map(Requirement, requires("lightning-swarm") or ())
    # Only LightningCLI uses its parser, so a wrong version of that does not stop the other checks.
    needs = [need for need in declared if not need.marker and need.name != _CLI_PARSER.name]
    if unmet := [need for need in needs if not _is_met(need)]:
        names, wanted = ", ".join(need.name for need in unmet), " ".join(f"'{need}'" for need in unmet)
        return Finding("installation", "FAIL", f"Missing or of a wrong version: {names}. Run pip install {wanted}")
    for module in _IMPORTED:
        try:
            importlib.import_module(module)
        except Exception as error:  # A broken package may raise anything.
            return Finding("installation", "FAIL", f"Importing {module} fails ({_describe(error)}). {_REINSTALL}")
    versions = ", ".join(f"{name} {version(name)}" for name in _SHOWN)
    return Finding("installation", "ok", f"Python {platform.python_version()}, {versions}")


def _check_lightning_cli(parser: Requirement) -> Finding:
    found = _installed_version(parser.name)
    state = f"{parser.name} {found} is not a supported version" if found else f"{parser.name} is not installed"
    fix = f"Run pip install '{parser}'"
    try:
        _construct_lightning_cli()
    except Exception as error:  # A broken package may raise anything.
        if not _is_met(parser):
            advice = f"{state}. {fix}"
        else:  # The packages of the requirement's extras may still be missing.
            advice = f"{fix} to add what it lacks." if isinstance(error, ImportError) else _REINSTALL
        text = f"Scripts that use LightningCLI, such as the examples, cannot start ({_describe(error)}). {advice}"
        return Finding("LightningCLI", "FAIL", text)
    if not _is_met(parser):
        return Finding("LightningCLI", "warn", f"It starts, but {state}. {fix}")
    return Finding("LightningCLI", "ok", f"It builds a model and a Trainer, with {parser.name} {found}")


def _construct_lightning_cli() -> None:
    """Construct a LightningCLI without printing, seeding or writing anything. Importing it proves too little."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from lightning.pytorch import LightningModule
            from lightning.pytorch.cli import LightningCLI

            class Model(LightningModule):
                def __init__(self, width: int = 1) -> None:
                    super().__init__()

            LightningCLI(
                Model,
                args=["--model.width=2", "--trainer.accelerator=cpu", "--trainer.logger=false"],
                run=False,
                seed_everything_default=False,
                parser_kwargs={"exit_on_error": False},
            )
    finally:
        logging.disable(logging.NOTSET)


def _describe(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}")


def _installed_version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _is_met(need: Requirement) -> bool:
    found = _installed_version(need.name)
    return found is not None and need.specifier.contains(found, prereleases=True)


def _print(finding: Finding) -> None:
    """Print a finding in columns. Lines break only at spaces, so that an address can be copied."""
    start = f"{finding.verdict:<6}{finding.check:<14}"
    width = min(120, max(60, shutil.get_terminal_size((120, 0)).columns))
    lines = textwrap.wrap(finding.text, width - len(start), break_long_words=False, break_on_hyphens=False)
    print(start + ("\n" + " " * len(start)).join(lines), flush=True)
