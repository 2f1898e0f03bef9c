"""Atomic writes, and the places where halfconv keeps its own files."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from halfconv import __version__


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that takes the place of `path` if the block succeeds."""
    path = path.resolve()  # Write through a symbolic link, not over it.
    temporary = path.with_name(f".halfconv-{uuid.uuid4().hex}")
    try:
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def cache_path(kind: str, *key: str) -> Path:
    """Where the cached `kind` of thing with this key belongs. Its folder may not exist or be writable."""
    root = os.environ.get("HALFCONV_CACHE") or platformdirs.user_cache_dir("halfconv")
    digest = hashlib.sha256(repr((__version__, key)).encode()).hexdigest()
    return Path(root, kind, digest[:32])


def cuda_root() -> Path:
    """The folder that NVIDIA's wheels install into, holding `include` and `lib`."""
    spec = find_spec("nvidia")
    folders = (spec.submodule_search_locations or []) if spec else []
    for folder in folders:
        if Path(folder, "cu13/include/cuda_fp16.h").exists():
            return Path(folder, "cu13")
    raise ModuleNotFoundError("NVIDIA's CUDA 13 header wheels are not installed; reinstall halfconv")
