"""Reads Label Studio's JSON and JSON-MIN exports of image tasks."""

from __future__ import annotations

import io
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fcdn_edge.data.annotated_frames import (
    AnnotatedFrame,
    create_annotated_dataset,
    parse_size,
    report_skipped_shapes,
)
from fcdn_edge.data.annotation_files import convert_parsing_errors, has_markers, read_json
from fcdn_edge.data.dataset import Dataset, Sample
from fcdn_edge.data.layout import ImageIndex, find_directory_split, is_dataset_image, parse_split
from fcdn_edge.data.regions import (
    Patch,
    Region,
    create_box,
    create_ellipse,
    fill_polygons,
    rotate_vertices,
)
from fcdn_edge.types import Size

log = logging.getLogger(__name__)

_LABEL_KEYS = ("polygonlabels", "brushlabels", "rectanglelabels", "ellipselabels", "labels")
_UNSUPPORTED_KEYS = frozenset({"imageDataURL", "vertices"})  # the Bitmask and Vector tags
_Value = dict[str, Any]  # the geometry, labels and original size of one region


def is_label_studio(directory: Path, files: list[Path]) -> bool:
    """Return whether any of `files` is a JSON file with Label Studio's image regions."""
    return any(map(_is_label_studio_file, files))


def _is_label_studio_file(path: Path) -> bool:
    return has_markers(path, ".json", b'"original_width"', b'labels"')


def read_label_studio(directory: Path, files: list[Path]) -> Dataset:
    """Return the dataset in `files`, which are in natural order and satisfy `is_label_studio`.

    The classes are in alphabetical order. Of a task's annotations, the one that is marked as ground
    truth is used, or else the latest. Predictions are not labels.

    Raises:
        InputError: A file is invalid, an image is missing, or there is no area.
    """
    index = ImageIndex(directory, files)
    frames = []
    class_names: set[str] = set()
    skipped_counts: Counter[str] = Counter()
    for path in filter(_is_label_studio_file, files):
        content = read_json(path, _compact_value)
        file_split = parse_split(path.stem) or find_directory_split(directory, path)
        empty_count = 0
        with convert_parsing_errors(path):
            for task in _select_tasks(content if isinstance(content, list) else [content]):
                values = _list_values(task)
                if any(_UNSUPPORTED_KEYS & value.keys() for value in values):
                    raise ValueError("the Bitmask and Vector tags are not supported")
                areas = [value for value in values if _is_area(value)]
                skipped_counts += Counter(regions=len(values) - len(areas))
                if not areas:
                    empty_count += 1
                    continue
                class_names.update(_get_class_name(value) for value in areas)
                image = index.require_image(_get_image_reference(task), path, file_split)
                split = file_split or find_directory_split(directory, image)
                size = parse_size(areas[0]["original_width"], areas[0]["original_height"])
                draw_regions = partial(_draw_regions, areas)
                frames.append(AnnotatedFrame(Sample(image, path), split, size, draw_regions))
        if empty_count:
            log.warning("%s: skipping %d tasks that have no annotated area", path, empty_count)
    report_skipped_shapes(directory, skipped_counts)
    sorted_names = sorted(class_names, key=lambda name: (name.casefold(), name))
    return create_annotated_dataset(directory, files, frames, sorted_names)


def _compact_value(item: dict[str, Any]) -> dict[str, Any]:
    """Convert a brush or a polygon while it is parsed. Lists take eight times the memory."""
    if "polygonlabels" in item and "points" in item:
        item["points"] = np.array(item["points"], np.float64)
    if isinstance(item.get("rle"), list):
        item["rle"] = bytes(item["rle"])
    return item


def _select_tasks(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the latest element for each task id. JSON-MIN has an element per annotation."""
    tasks = sorted(tasks, key=lambda task: task.get("updated_at") or "")
    return list({task.get("id", id(task)): task for task in tasks}.values())


def _get_image_reference(task: dict[str, Any]) -> str:
    """Return the first field of `task` that names an image. The labeling setup chooses its key."""
    data = task.get("data", task)
    for text in data.values():
        if isinstance(text, str) and any(is_dataset_image(Path(part)) for part in text.split("?")):
            return text
    return data["image"]


def _list_values(task: dict[str, Any]) -> list[_Value]:
    """Return the regions of `task` in drawing order."""
    if "data" not in task:  # JSON-MIN
        items = [item for field in task.values() if isinstance(field, list) for item in field]
        return [item for item in items if isinstance(item, dict) and "original_width" in item]
    annotations = task.get("annotations") or task.get("completions") or []
    annotation: dict[str, Any] = max(
        (item for item in reversed(annotations) if not item.get("was_cancelled")),
        key=lambda item: (bool(item.get("ground_truth")), item.get("updated_at") or ""),
        default={"result": []},
    )
    # With separate Polygon and Labels tags, two results with one id describe a region.
    value_by_id: dict[Any, _Value] = defaultdict(dict)
    for result in annotation["result"]:
        if "original_width" in result:
            size = {key: result[key] for key in ("original_width", "original_height")}
            value_by_id[result.get("id") or id(result)] |= result["value"] | size
    return list(value_by_id.values())


def _is_area(value: _Value) -> bool:
    has_geometry = bool(value.keys() & {"points", "rle", "height", "radiusX"})
    return has_geometry and any(value.get(key) for key in _LABEL_KEYS)


def _get_class_name(value: _Value) -> str:
    return next(value[key][0] for key in _LABEL_KEYS if value.get(key)).strip()


def _draw_regions(values: list[_Value], size: Size) -> Iterator[Region]:
    for value in values:
        yield Region(_get_class_name(value), _draw_value(value, size))


def _draw_value(value: _Value, size: Size) -> Patch:
    """Return the pixels of a region. Its coordinates are percentages of `size`."""
    if "rle" in value:
        alpha = _decode_brush(value["rle"], size)[..., 3]
        return Patch(alpha > alpha.max() // 2)  # The edges of a stroke are antialiased.
    scale = np.array(size) / 100
    if "points" in value:
        return fill_polygons([np.reshape(value["points"], (-1, 2)) * scale], size)
    x, y = value["x"], value["y"]
    if "radiusX" in value:
        vertices = create_ellipse((x, y), (value["radiusX"], value["radiusY"]))
    else:
        vertices = create_box(x, y, x + value["width"], y + value["height"])
    rotated_vertices = rotate_vertices(vertices * scale, value.get("rotation", 0), scale * (x, y))
    return fill_polygons([rotated_vertices], size)


def _decode_brush(encoding: bytes, size: Size) -> np.ndarray:
    """Return the uint8 RGBA pixels [height, width, 4] of a brush, a bit stream of packets.

    The header has the value count, the bits per value and four bit widths for a packet's length. A
    packet has a repeat flag, the index of a width, its length, and one value or all of its values.
    """
    bits = io.StringIO(f"{int.from_bytes(encoding, 'big'):0{8 * len(encoding)}b}")

    def read_integer(bit_count: int) -> int:
        if len(text := bits.read(bit_count)) < bit_count:
            raise ValueError("a brush's RLE is truncated")
        return int(text, 2)

    shape = (size.height, size.width, 4)
    if (value_count := read_integer(32)) != math.prod(shape):
        raise ValueError(f"a brush has {value_count // 4} pixels, but its image is {size}")
    value_width = read_integer(5) + 1
    length_widths = [read_integer(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < value_count:
        is_repeated = read_integer(1)
        length = read_integer(length_widths[read_integer(2)]) + 1
        if is_repeated:
            values += bytes([read_integer(value_width)]) * length
        else:
            values.extend(read_integer(value_width) for _ in range(length))
    return np.frombuffer(values, np.uint8, value_count).reshape(shape)
