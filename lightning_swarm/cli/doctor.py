"""Checks whether a peer can train on this machine and reach a swarm, and says what to do if not."""

import importlib
import platform
import shutil
import textwrap
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

from packaging.requirements import Requirement

from lightning_swarm.cli.findings import Finding
from lightning_swarm.errors import printable

_SHOWN = ["lightning-swarm", "torch", "lightning", "hivemind"]
_IMPORTED = ["torch", "lightning.pytorch", "lightning_swarm.transport.engine", "lightning_swarm.strategy.strategy"]


def doctor(**network: Any) -> int:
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

        yield from check_devices()
        yield from check_network(**network)


def _check_installation() -> Finding:
    needs = [need for need in map(Requirement, requires("lightning-swarm") or ()) if not need.marker]
    if unmet := [need for need in needs if not _is_met(need)]:
        names, wanted = ", ".join(need.name for need in unmet), " ".join(f"'{need}'" for need in unmet)
        return Finding("installation", "FAIL", f"Missing or of a wrong version: {names}. Run pip install {wanted}")
    for module in _IMPORTED:
        try:
            importlib.import_module(module)
        except Exception as error:  # A broken package may raise anything.
            cause = printable(f"{type(error).__name__}: {error}")
            text = f"Importing {module} fails ({cause}). Run pip check, or install into a new environment."
            return Finding("installation", "FAIL", text)
    versions = ", ".join(f"{name} {version(name)}" for name in _SHOWN)
    return Finding("installation", "ok", f"Python {platform.python_version()}, {versions}")


def _is_met(need: Requirement) -> bool:
    try:
        return need.specifier.contains(version(need.name), prereleases=True)
    except PackageNotFoundError:
        return False


def _print(finding: Finding) -> None:
    """An address is never broken, so that it can be copied and searched for."""
    start = f"{finding.verdict:<6}{finding.check:<14}"
    width = min(120, max(60, shutil.get_terminal_size((120, 0)).columns))
    lines = textwrap.wrap(finding.text, width - len(start), break_long_words=False, break_on_hyphens=False)
    print(start + ("\n" + " " * len(start)).join(lines), flush=True)
