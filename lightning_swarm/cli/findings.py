"""The type that the doctor's checks return."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check: its name, its verdict, and a text with what was seen and how to fix it."""

    check: str
    verdict: Literal["ok", "warn", "FAIL"]
    """With a warning, a peer can still train here."""
    text: str
