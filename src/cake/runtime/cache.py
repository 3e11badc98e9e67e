"""A disk cache that concurrent processes share. An entry is whole or absent: a damaged one reads as a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
import warnings
from pathlib import Path

VERSION = 1
_DIGEST_BYTES = 32


def cache_directory() -> Path:
    chosen = os.environ.get("CAKE_CACHE_DIR")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cake").expanduser()


def entry_path(kind: str, *identity: object) -> Path:
    """Where the entry lives that depends on exactly these values."""
    return cache_directory() / f"v{VERSION}" / kind / hashlib.sha256(repr(identity).encode()).hexdigest()[:40]


def read_entry(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def write_entry(path: Path, payload: bytes) -> None:
    """A cache that cannot be written costs time, not results, so this warns instead of raising."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(payload).digest() + payload)
        partial.replace(path)
    except OSError as problem:
        with contextlib.suppress(OSError):
            partial.unlink()
        warnings.warn(f"cannot write to {cache_directory()} ({problem.strerror}): set CAKE_CACHE_DIR", stacklevel=1)
