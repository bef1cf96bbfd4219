"""Reads index, palette and color masks, and maps their pixels to labels (class indices)."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import open_image
from fcdn_edge.types import IGNORE_INDEX, Color

UNKNOWN_LABEL = -1
_SAMPLED_ROW_STRIDE = 32  # These few rows suffice to show that most color masks are not gray.


def map_colors_to_labels(pixels: np.ndarray, label_by_color: Mapping[Color, int]) -> np.ndarray:
    """Return int16 labels [height, width] for the uint8 RGB `pixels` [height, width, 3].

    A color that is not in `label_by_color` becomes UNKNOWN_LABEL.
    """
    colors = sorted(label_by_color, key=lambda color: color[::-1])  # ascending when packed
    packed_colors = _pack_colors(np.array([colors], np.uint8))
    color_labels = np.array([label_by_color[color] for color in colors], np.int16)
    packed_pixels = _pack_colors(pixels)
    # Masks have long runs of one color, so only each run's first pixel is looked up.
    run_starts = np.flatnonzero(np.r_[True, packed_pixels[1:] != packed_pixels[:-1]])
    run_colors = packed_pixels[run_starts]
    color_indices = np.searchsorted(packed_colors, run_colors).clip(max=len(colors) - 1)
    is_listed = packed_colors[color_indices] == run_colors
    run_labels = np.where(is_listed, color_labels[color_indices], np.int16(UNKNOWN_LABEL))
    run_lengths = np.diff(run_starts, append=len(packed_pixels))
    return np.repeat(run_labels, run_lengths).reshape(pixels.shape[:2])


def _pack_colors(pixels: np.ndarray) -> np.ndarray:
    """Return a flat array with one uint32 for each RGB pixel, with red in the lowest byte."""
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA).view("<u4").ravel()


def map_indices_to_labels(pixels: np.ndarray, label_by_index: Mapping[int, int]) -> np.ndarray:
    """Return int16 labels [height, width] for the integer `pixels` [height, width].

    A value that is not in `label_by_index`, whose keys are 0 to 255, becomes UNKNOWN_LABEL.
    """
    lookup_table = np.full(257, UNKNOWN_LABEL, np.int16)  # entry 256 is for out-of-range values
    lookup_table[list(label_by_index)] = list(label_by_index.values())
    if pixels.dtype == np.uint8:
        return cv2.LUT(pixels, lookup_table[:256])
    return lookup_table[np.where(pixels >> 8, 256, pixels)]


def read_mask(path: Path) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the mask at `path` as `(indices, colors)`, of which at least one is not None.

    `indices` is an integer array [height, width], or a boolean one for a 1-bit image, and `colors`
    is uint8 RGB [height, width, 3]. A palette image has both, as does an RGB image with only gray
    pixels.

    Raises:
        InputError: The file is unreadable or is a JPEG.
    """
    with open_image(path) as image:
        if image.format == "JPEG":
            raise InputError(
                f"{path} is a JPEG, whose lossy compression corrupts labels",
                remedy="export the masks as PNG",
            )
        if image.mode in ("1", "L", "LA") or image.mode.startswith("I"):
            gray = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
            return gray, None
        if image.mode == "P":
            indices = np.asarray(image)
            palette = bytes(image.getpalette() or ()).ljust(3 * 256, b"\0")
            colors = cv2.applyColorMap(indices, np.frombuffer(palette, np.uint8).reshape(256, 1, 3))
        else:
            indices = None
            colors = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    # An image optimizer converts a grayscale mask to a palette image with arbitrary indices. The
    # gray levels are then the class indices.
    if _is_gray(colors[::_SAMPLED_ROW_STRIDE]) and _is_gray(colors):
        gray = cv2.extractChannel(colors, 0)
        if indices is None or _resembles_class_indices(gray):
            indices = gray
    return indices, colors


def _is_gray(colors: np.ndarray) -> bool:
    red, green, blue = cv2.split(colors)
    return bool(((red == green) & (red == blue)).all())


def _resembles_class_indices(gray: np.ndarray) -> bool:
    """Return whether the levels in `gray` are too dark to have been chosen as display colors."""
    is_dark = gray < 64
    return bool((is_dark | (gray == IGNORE_INDEX)).all() and gray[is_dark].any())
