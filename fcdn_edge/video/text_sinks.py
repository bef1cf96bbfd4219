"""The sinks that write one line of text per frame: statistics as CSV, geometry as JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TextIO

import cv2
import numpy as np

from fcdn_edge.postprocessing.geometry import NO_FREE_SPACE, extract_polygons, find_free_space
from fcdn_edge.resizing import resize_mask
from fcdn_edge.types import IGNORE_INDEX, Classes, Size
from fcdn_edge.utils.files import STDOUT_PATH
from fcdn_edge.video.provenance import GEOMETRY_FORMAT, STATS_COLUMNS
from fcdn_edge.video.results import FrameResult, Result
from fcdn_edge.video.sinks import Sink

# A spreadsheet evaluates a cell that matches the first pattern, and may parse one that matches the
# second as a number, a date or a Boolean.
_FORMULA_PATTERN = re.compile(r"^(?=\s*[=+@-])")
_VALUE_PATTERN = re.compile(r"(?!/|\.\.?/)[\s\d.,:/%$eE+-]+|true|false", re.IGNORECASE)


class LineWriter:
    """Writes text to `path`, or to standard output if it is `STDOUT_PATH`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: TextIO | None = None

    def _append_text(self, text: str) -> None:
        """Write and flush `text`. The first call creates or replaces the file."""
        if self._file is None:
            self._file = self._open_file()
        self._file.write(text)
        self._file.flush()

    def _open_file(self) -> TextIO:
        if self.path == STDOUT_PATH:
            return sys.stdout
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self.path.open("w", encoding="utf-8", newline="")

    def close(self) -> None:
        """Close the file, if it was opened. Standard output stays open."""
        if self._file and self.path != STDOUT_PATH:
            self._file.close()


class StatsSink(LineWriter, Sink):
    """Writes a CSV file at `path`, with a header and one row per frame.

    A row holds the frame's index, its time in seconds, the fraction of its pixels that belongs to
    each of `classes`, and `extra_columns`, which are keys of `EXTRA_COLUMNS`.
    """

    stage = "stats"

    def __init__(self, path: Path, classes: Classes, extra_columns: Sequence[str] = ()) -> None:
        super().__init__(path)
        self.classes = classes
        self._extra_columns = extra_columns

    def write(self, result: Result) -> None:
        """Append the row of `result`."""
        pixel_counts = result.count_class_pixels(len(self.classes)).tolist()
        total_count = sum(pixel_counts)
        fractions = (f"{count / total_count:.5f}" for count in pixel_counts)
        extra_cells = (EXTRA_COLUMNS[name](result) for name in self._extra_columns)
        row = format_row([result.index, f"{result.time:.4f}", *fractions, *extra_cells])
        self._append_text(row if self._file else self._format_header() + row)

    def _format_header(self) -> str:
        names = [*STATS_COLUMNS, *map(escape_formula, self.classes.names)]
        for name in self._extra_columns:
            while name in names:  # A reader that selects by name must still get the class.
                name += "_"
            names.append(name)
        return format_row(names)


def compute_mean_confidence(result: Result) -> float:
    """Return the mean confidence of the pixels that are not ignored, at the network's size."""
    confidence = result.network_outputs["confidence"]
    is_included = None
    if result.count_class_pixels(IGNORE_INDEX).sum() < np.prod(result.source_frame.pixels.size):
        is_included = resize_mask(result.mask, Size.from_image(confidence)) != IGNORE_INDEX
        if not is_included.any():  # The region is smaller than one pixel of the network.
            assert result.confidence is not None
            return float(result.confidence[result.mask != IGNORE_INDEX].mean())
    return cv2.mean(confidence, None if is_included is None else is_included.view(np.uint8))[0]


def escape_formula(text: str) -> str:
    """Return `text`, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return _FORMULA_PATTERN.sub("'", text)


def format_path_cell(path: str) -> str:
    """Return an equivalent path that a spreadsheet keeps as text, with non-UTF-8 bytes escaped."""
    text = path.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return f"./{text}" if _FORMULA_PATTERN.match(text) or _VALUE_PATTERN.fullmatch(text) else text


def format_wall_time(result: FrameResult) -> str:
    """Return the time at which the frame arrived, in ISO 8601 and UTC."""
    wall_time = datetime.fromtimestamp(result.source_frame.wall_time, timezone.utc)
    return wall_time.isoformat(timespec="milliseconds")


def format_row(cells: Iterable[object]) -> str:
    """Return `cells` as one line of CSV."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue()


EXTRA_COLUMNS: dict[str, Callable[[Result], str]] = {
    "mean_confidence": lambda result: f"{compute_mean_confidence(result):.5f}",
    "wall_time": format_wall_time,
    "source": lambda result: escape_formula(result.source_frame.source_name or ""),
    "source_file": lambda result: format_path_cell(result.source_frame.source_name or ""),
}


class GeometrySink(LineWriter, Sink):
    """Writes one JSON object per frame, with its polygons and the boundary of its free space.

    Args:
        path: The output file.
        classes: The model's classes.
        min_area: See `extract_polygons`.
        drivable_indices: The classes of the free space. If it is empty, no boundary is written.
        include_wall_time: Whether each object has the time at which its frame arrived.
    """

    stage = "geometry"

    def __init__(
        self,
        path: Path,
        classes: Classes,
        min_area: float,
        drivable_indices: Sequence[int],
        include_wall_time: bool = False,
    ) -> None:
        super().__init__(path)
        self._classes = classes
        self._min_area = min_area
        self._drivable_indices = drivable_indices
        self._include_wall_time = include_wall_time

    def write(self, result: Result) -> None:
        """Append the line of `result`."""
        mask = result.mask
        polygons: dict[str, list[dict[str, Any]]] = {name: [] for name in self._classes.names}
        for class_index, area, exterior, holes in extract_polygons(mask, self._min_area):
            polygons[self._classes.names[class_index]].append(
                {
                    "area": area,
                    "exterior": exterior.tolist(),
                    "holes": [hole.tolist() for hole in holes],
                }
            )
        free_space = None
        if self._drivable_indices:
            boundary = find_free_space(mask, self._drivable_indices).tolist()
            free_space = [None if y == NO_FREE_SPACE else y for y in boundary]
        record = {
            "format": GEOMETRY_FORMAT,
            "frame": result.index,
            "time": round(result.time, 4),
            "wall_time": format_wall_time(result) if self._include_wall_time else None,
            "source": result.source_frame.source_name,
            **Size.from_image(mask)._asdict(),
            "polygons": polygons,
            "free_space": free_space,
        }
        self._append_text(json.dumps(record, separators=(",", ":")) + "\n")
