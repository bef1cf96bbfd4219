"""A region of interest, which an ignore mask and a rectangle define."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import cv2
import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import open_image
from fcdn_edge.resizing import resize_mask
from fcdn_edge.types import IGNORE_INDEX, Size
from fcdn_edge.utils.files import PathLike

log = logging.getLogger(__name__)

_MAX_ASPECT_RATIO_DIFFERENCE = 0.1
# An image is a photograph if its most frequent colors cover less than this fraction of it.
_MIN_FLAT_FRACTION = 0.8
_FLAT_COLOR_COUNT = 8
_REMEDY = "paint the pixels to ignore in white on black, or on a transparent layer"


class Region:
    """The part of a frame that is inside `crop` and is not marked in `ignore_mask`.

    Args:
        ignore_mask: The path of an image that `read_ignore_mask` accepts. It is resized to each
            frame.
        crop: The (x, y, width, height) of a rectangle, in the pixels of the upright frame.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self, ignore_mask: PathLike | None = None, crop: Sequence[int] | None = None
    ) -> None:
        if crop is not None and not (
            len(crop) == 4
            and all(isinstance(value, Integral) for value in crop)
            and min(crop[:2]) >= 0
            and min(crop[2:]) >= 1
        ):
            raise InputError(
                "crop must be four integers: x and y of at least 0, and a width and a height of "
                f"at least 1, got {tuple(crop)}"
            )
        self._crop = crop
        self._path = ignore_mask
        self._is_marked = None if ignore_mask is None else read_ignore_mask(Path(ignore_mask))
        self._ignore_values = np.zeros((0, 0), np.uint8)

    def apply_to_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return a copy of the uint8 [H, W] `mask`, with `IGNORE_INDEX` outside the region.

        Raises:
            InputError: The crop exceeds `mask`, or the region has none of its pixels.
        """
        ignore_values = self._ignore_values
        if ignore_values.shape != mask.shape:
            ignore_values = self._ignore_values = self._rasterize(Size.from_image(mask))
        return np.maximum(mask, ignore_values)

    def _rasterize(self, size: Size) -> np.ndarray:
        """Return a uint8 image of `size` that is 0 inside the region and `IGNORE_INDEX` outside."""
        left, top, width, height = (0, 0, *size) if self._crop is None else self._crop
        if left + width > size.width or top + height > size.height:
            raise InputError(
                f"crop {left},{top},{width},{height} exceeds the frame of {size}",
                remedy="pass x, y, width and height in the pixels of the upright frame",
            )
        values = np.full(size[::-1], IGNORE_INDEX, np.uint8)
        values[top : top + height, left : left + width] = 0
        if self._is_marked is not None:
            mask_size = Size.from_image(self._is_marked)
            ratio = mask_size.width * size.height / (mask_size.height * size.width)
            if abs(math.log(ratio)) > _MAX_ASPECT_RATIO_DIFFERENCE:
                log.warning(
                    "%s is stretched from %s to the frame's %s", self._path, mask_size, size
                )
            values[resize_mask(self._is_marked.view(np.uint8), size) > 0] = IGNORE_INDEX
        if values.all():
            raise InputError(f"{self._path} ignores the whole crop of the {size} frame")
        return values


def read_ignore_mask(path: Path) -> np.ndarray:
    """Return the pixels that the image at `path` marks, as bool [H, W].

    In an image with transparency, they have more than half of the highest opacity, in any color.
    Otherwise, one of their channels is above half of the image's highest value.

    Raises:
        InputError: The file is unreadable or a photograph, or it marks no pixel or every pixel.
    """
    if not path.is_file():
        raise InputError(f"the ignore mask {path} is not a file")
    with open_image(path) as image:
        has_wide_samples = image.mode.startswith(("I", "F"))  # Pillow clips them in a conversion.
        wide_samples = np.asarray(image) if has_wide_samples else None
        pixels = np.asarray(image.convert("RGBA"))
    red, green, blue, alpha = cv2.split(pixels)
    is_opaque = alpha > alpha.max() // 2
    if _is_photograph(pixels, is_opaque):
        raise InputError(f"the ignore mask {path} is a photograph, not a mask", remedy=_REMEDY)
    levels = np.maximum(np.maximum(red, green), blue) if wide_samples is None else wide_samples
    is_marked = levels > levels.max() / 2 if is_opaque.all() else is_opaque
    if is_marked.all() or not is_marked.any():
        quantity = "every" if is_marked.any() else "no"
        raise InputError(f"the ignore mask {path} marks {quantity} pixel", remedy=_REMEDY)
    return is_marked


def _is_photograph(pixels: np.ndarray, is_opaque: np.ndarray) -> bool:
    """Return whether no few colors dominate the opaque ones of the uint8 RGBA `pixels`."""
    histogram = cv2.calcHist([pixels], [0, 1, 2], is_opaque.view(np.uint8), [32] * 3, [0, 256] * 3)
    counts = np.sort(histogram.ravel()).astype(np.int64)
    return bool(counts[-_FLAT_COLOR_COUNT:].sum() < _MIN_FLAT_FRACTION * counts.sum())
