"""The pages that quote the package stay true to it."""

import ast
import dataclasses
import re
from pathlib import Path

import lightning_swarm
from tests.support.paths import ROOT

PACKAGE = Path(lightning_swarm.__file__).parent
DOCS = ROOT / "docs"


def test_every_quoted_message_is_in_the_source():
    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r"(?m)^- `(.+)`\\$", (DOCS / "troubleshooting.md").read_text("utf-8"))
    assert len(quoted) > 50
    assert [part for message in quoted for part in message.split("…") if part.strip() not in texts] == []


def test_every_field_of_the_stats_is_described():
    page, fields = (DOCS / "watching.md").read_text("utf-8"), dataclasses.fields(lightning_swarm.SwarmStats)
    assert [field.name for field in fields if not re.search(f"`(swarm/)?{field.name}`", page)] == []
