"""The tags that identify fcdn-run's outputs, and the functions that recognize them by content.

A tag is stored, where the format allows it, as the name of the software that wrote the file. An
editor or a transcoder replaces that field, so a user's edited copy is not taken for an output.
"""

from __future__ import annotations

import csv
import math
import re
from pathlib import Path

OVERLAY_SOFTWARE_TAG = "fcdn-edge:overlay"
MASK_SOFTWARE_TAG = "fcdn-edge"
HLS_SEGMENT_PREFIX = "fcdn-overlay-"  # It identifies a playlist, which has no metadata.
STATS_COLUMNS = ["frame", "time"]  # followed by one column per class, and optional ones
GEOMETRY_FORMAT = "fcdn-edge-geometry/1"

# The tag is in the header of every format but WebP and BMP, which have it at the end.
_HEADER_BYTES = 4096
_TRAILER_BYTES = 64
_MASK_TEXT = f"Software\0{MASK_SOFTWARE_TAG}".encode()
_MASK_CHUNK = len(_MASK_TEXT).to_bytes(4, "big") + b"tEXt" + _MASK_TEXT
_STATS_ROW_PATTERN = re.compile(r"\d+,-?\d+\.\d{4}(,[01]\.\d{5})+")
_EXTRA_COLUMN_PATTERN = re.compile(r"(mean_confidence|wall_time|source|source_file)_*")
_MAX_STATS_HEADER_LENGTH = 65_536


def is_generated_output(path: Path) -> bool:
    """Return whether `path` is an overlay or a mask that fcdn-run wrote.

    This reads about 4 KB and decodes nothing. Anything but a readable regular file gives False.
    """
    content = _read_header_and_trailer(path)
    return _has_overlay_tag(content) or _MASK_CHUNK in content


def is_overlay(path: Path) -> bool:
    """Return whether `path` is an overlay video, playlist or image that fcdn-run wrote."""
    return _has_overlay_tag(_read_header_and_trailer(path))


def _has_overlay_tag(content: bytes) -> bool:
    if content.startswith(b"#EXTM3U"):
        return f"\n{HLS_SEGMENT_PREFIX}".encode() in content
    return OVERLAY_SOFTWARE_TAG.encode() in content


def is_mask(path: Path) -> bool:
    """Return whether `path` is a mask that fcdn-run wrote."""
    return _MASK_CHUNK in _read_header_and_trailer(path)


def is_stats_file(path: Path) -> bool:
    """Return whether the file at `path` starts like the CSV statistics that fcdn-run writes.

    CSV has no metadata, so this checks the header, and that the first row has the exact number
    formats and class fractions that sum to 1.
    """
    header, first_row = _read_first_rows(path)
    if header[: len(STATS_COLUMNS)] != STATS_COLUMNS or len(first_row) != len(header):
        return False
    # A class can have the name of an optional column, so each possible end is tried.
    while not _has_class_fractions(first_row):
        if not _EXTRA_COLUMN_PATTERN.fullmatch(header.pop()):
            return False
        first_row.pop()
    return True


def _has_class_fractions(row: list[str]) -> bool:
    return _STATS_ROW_PATTERN.fullmatch(",".join(row)) is not None and math.isclose(
        sum(map(float, row[len(STATS_COLUMNS) :])), 1, abs_tol=0.002
    )


def is_top_classes_file(path: Path) -> bool:
    """Return whether the file at `path` starts like the CSV that fcdn-run writes for a classifier.

    This checks the first columns' names, and their exact number formats in the first row.
    """
    header, first_row = _read_first_rows(path)
    numbers = ",".join(first_row[:2] + first_row[3:4])
    has_header = header[:4] == [*STATS_COLUMNS, "class_1", "probability_1"]
    return has_header and _STATS_ROW_PATTERN.fullmatch(numbers) is not None


def _read_first_rows(path: Path) -> tuple[list[str], list[str]]:
    """Return the header and the first row of a CSV file. One that cannot be read is empty."""
    with path.open(encoding="utf-8", errors="replace") as file:
        rows = csv.reader(file.read(_MAX_STATS_HEADER_LENGTH).splitlines(keepends=True))
    try:
        return next(rows, []), next(rows, [])
    except csv.Error:  # Python 3.10 rejects the NUL bytes of a binary file.
        return [], []


def is_geometry_file(path: Path) -> bool:
    """Return whether the file at `path` starts like the JSON Lines that fcdn-run writes."""
    return _read_header_and_trailer(path).startswith(f'{{"format":"{GEOMETRY_FORMAT}",'.encode())


def _read_header_and_trailer(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe would consume its data.
            return b""
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if not header.startswith((b"RIFF", b"BM")):
                return header
            file.seek(max(0, path.stat().st_size - _TRAILER_BYTES))
            return header + file.read(_TRAILER_BYTES)
    except OSError:
        return b""
