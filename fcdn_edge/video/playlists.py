"""List the local files that an HLS or ffconcat playlist refers to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

# The last matched group of each pattern is a file name, relative to the playlist's directory.
_REFERENCE_PATTERNS = {
    ".m3u8": re.compile(r'^\s*([^#\s].*?)\s*$|\bURI="([^"]+)"', re.MULTILINE),
    ".ffconcat": re.compile(r"^\s*file\s+(?:'(.+)'|(\S+))", re.MULTILINE),
}
_REFERENCE_PATTERNS[".m3u"] = _REFERENCE_PATTERNS[".m3u8"]


def is_playlist(path: Path) -> bool:
    """Return whether `path` has the suffix of a playlist."""
    return path.suffix.lower() in _REFERENCE_PATTERNS


def list_playlist_files(path: Path) -> set[str]:
    """Return the real paths of the playlist at `path`, its nested playlists and their segments.

    The files need not exist.
    """
    files: set[str] = set()
    pending_paths = [path]
    while pending_paths:
        pending_path = pending_paths.pop()
        real_path = os.path.realpath(pending_path)
        if real_path not in files and is_playlist(pending_path) and os.path.isfile(real_path):
            pending_paths.extend(_read_references(pending_path))
        files.add(real_path)
    return files


def _read_references(path: Path) -> Iterator[Path]:
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape").replace("\0", "")
    for match in _REFERENCE_PATTERNS[path.suffix.lower()].finditer(text):
        yield path.parent / match[match.lastindex or 0]
