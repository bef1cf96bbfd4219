"""Reads the masks of a dataset as labels, according to its class list."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from fcdn_edge.data.class_list import ClassList
from fcdn_edge.data.dataset import Dataset, Sample, read_sample_image
from fcdn_edge.data.masks import (
    UNKNOWN_LABEL,
    map_colors_to_labels,
    map_indices_to_labels,
    read_mask,
)
from fcdn_edge.errors import InputError
from fcdn_edge.types import IGNORE_INDEX
from fcdn_edge.utils.sequences import sample_evenly

_MAX_INSPECTED_MASKS = 256


def create_mask_dataset(
    directory: Path, class_list: ClassList, splits: dict[str, list[Sample]], mask_paths: list[Path]
) -> Dataset:
    """Return the dataset of `splits`, whose masks, `mask_paths`, are encoded by `class_list`."""
    has_index_masks = cache(partial(_has_index_masks, class_list, mask_paths))
    read_pair = partial(_read_pair, class_list, has_index_masks)
    return Dataset(directory.resolve().name, class_list.classes, splits, read_pair)


def _read_pair(
    class_list: ClassList, has_index_masks: Callable[[], bool], sample: Sample
) -> tuple[np.ndarray, np.ndarray]:
    labels = _read_labels(class_list, has_index_masks, sample.mask)
    return read_sample_image(sample, labels), labels.astype(np.uint8)


def _map_gray_levels(class_list: ClassList, pixels: np.ndarray) -> np.ndarray | None:
    """Return the labels of single-channel `pixels` if each is a listed gray color, else None."""
    label_by_level = {
        red: label
        for (red, green, blue), label in class_list.label_by_color.items()
        if red == green == blue
    }
    if pixels.dtype == bool:  # White is the foreground of a 1-bit mask, so it is never void.
        is_white_a_class = label_by_level.get(255, IGNORE_INDEX) != IGNORE_INDEX
        pixels = pixels * np.uint8(255 if is_white_a_class else 1)
    if not label_by_level:
        return None
    labels = map_indices_to_labels(pixels, label_by_level)
    return None if UNKNOWN_LABEL in labels else labels


def _has_index_masks(class_list: ClassList, paths: list[Path]) -> bool:
    """Return whether a sample of the masks at `paths` has one that is valid only as indices."""
    return any(
        indices is not None
        and colors is None
        and _map_gray_levels(class_list, indices) is None
        and UNKNOWN_LABEL not in map_indices_to_labels(indices, class_list.label_by_index)
        for indices, colors in map(read_mask, sample_evenly(paths, _MAX_INSPECTED_MASKS))
    )


def _read_labels(
    class_list: ClassList, has_index_masks: Callable[[], bool], path: Path
) -> np.ndarray:
    """Return the int16 labels [height, width] of the mask at `path`.

    Listed colors take precedence over indices, because an image optimizer renumbers a palette but
    keeps its colors. A single-channel mask can be valid both as gray colors and as indices, with 0
    and 255 for instance. It is then read as indices if `has_index_masks()` is true.
    """
    indices, colors = read_mask(path)
    if indices is not None and colors is None:
        gray_labels = _map_gray_levels(class_list, indices)
        if gray_labels is not None:
            index_labels = map_indices_to_labels(indices, class_list.label_by_index)
            is_ambiguous = UNKNOWN_LABEL not in index_labels and (index_labels != gray_labels).any()
            return index_labels if is_ambiguous and has_index_masks() else gray_labels
    color_labels = None
    if colors is not None and class_list.label_by_color:
        color_labels = map_colors_to_labels(colors, class_list.label_by_color)
        if UNKNOWN_LABEL not in color_labels:
            return color_labels
    if indices is None and color_labels is None:
        raise InputError(
            f"{path} is a color mask, but the class list has no colors",
            remedy="add each class's R G B values to the class list",
        )
    if indices is not None:
        index_labels = map_indices_to_labels(indices, class_list.label_by_index)
        # The indices are used unless a listed color contradicts one of them other than 0.
        if color_labels is None or np.all(
            (color_labels == UNKNOWN_LABEL) | (color_labels == index_labels) | (indices == 0)
        ):
            _require_known_labels(path, index_labels, indices, "value")
            return index_labels
    assert color_labels is not None and colors is not None
    _require_known_labels(path, color_labels, colors, "color")
    return color_labels


def _require_known_labels(
    path: Path, labels: np.ndarray, pixels: np.ndarray, pixel_kind: str
) -> None:
    """Raise InputError, with the first such value of `pixels`, if any label is UNKNOWN_LABEL."""
    if UNKNOWN_LABEL in labels:
        unknown_positions = np.argwhere(labels == UNKNOWN_LABEL)
        y, x = unknown_positions[0]
        raise InputError(
            f"{path} has the {pixel_kind} {pixels[y, x].tolist()} at x={x}, y={y}, which is not in "
            f"the class list ({len(unknown_positions)} unlisted pixels)",
            remedy=f"add the {pixel_kind} to the class list, or correct the mask",
        )
