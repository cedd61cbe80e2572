"""Writing checkpoints where other peers may be writing the same ones."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path


def write_atomically(path: str | Path, write: Callable[[str | Path], None]) -> None:
    """Readers see the old file or a whole new one. Object stores do that themselves."""
    if "://" in str(path):
        write(path)
        return
    path = Path(path).absolute()
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        write(temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
