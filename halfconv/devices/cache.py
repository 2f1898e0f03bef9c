"""A disk cache that can be missing, read-only or corrupt without harm."""

import hashlib
from contextlib import suppress
from pathlib import Path

from halfconv.files import write_atomically

DIGEST_BYTES = 32


def read(path: Path) -> bytes | None:
    """What `write` left at `path`, or None if that is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(path: Path, content: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(content).digest() + content)
