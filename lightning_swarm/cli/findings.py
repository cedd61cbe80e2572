"""What one of the doctor's checks has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "warn", "FAIL"]
    """With a warning, a peer can still train here."""
    text: str
