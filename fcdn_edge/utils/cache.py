"""Locates the cache directory, and reads and writes checksummed entries in it."""

from __future__ import annotations

import hashlib
import logging
import os
from pathlib import Path

import platformdirs

from fcdn_edge.utils.files import write_bytes_atomically

log = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of FCDN_CACHE, or of the user's cache if that is unset.

    The directory is not created.
    """
    root = os.environ.get("FCDN_CACHE") or platformdirs.user_cache_dir("fcdn-edge")
    return Path(root, name)


def get_cache_path(directory_name: str, key: bytes, suffix: str = "") -> Path:
    """Return the path of the entry for `key` in the cache's subdirectory `directory_name`.

    The file name is a hash of `key`, followed by `suffix`.
    """
    return get_cache_directory(directory_name) / f"{hashlib.sha256(key).hexdigest()[:32]}{suffix}"


def hash_source_files(directory: Path) -> str:
    """Return the SHA-256 hex digest of the contents of `directory`'s *.py files, sorted by name.

    A cache key that includes the digest changes with the code that computes the cache entry.
    Subdirectories are not included.
    """
    sources = (path.read_bytes() for path in sorted(directory.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def read_cache(path: Path) -> bytes | None:
    """Return the content that `write_cache` stored at `path`, or None if missing or corrupt."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest = entry[:_DIGEST_BYTES]
    content = entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write_cache(path: Path, content: bytes) -> None:
    """Store `content` at `path` atomically, prefixed with its SHA-256 digest.

    A write error is logged and not raised, because the content can be computed again.
    """
    try:
        write_bytes_atomically(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        log.warning("not cached: %s; set FCDN_CACHE to a writable directory", error)
