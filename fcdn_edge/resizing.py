"""Resizes frames and masks.

Training, calibration and inference all resize with these functions, so their inputs match.
"""

from __future__ import annotations

import math
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from fcdn_edge.types import Size

_BICUBIC_RADIUS = 2  # in pixels of the smaller of the input and the output


def resize_frame(frame: np.ndarray, size: Size) -> np.ndarray:
    """Resize `frame` [height, width, channels] to `size` bilinearly, ignoring its aspect ratio.

    The frame is first halved while it is at least twice as large as `size`, to prevent aliasing.
    The result may be `frame` itself if it already has that size.
    """
    if frame.strides[2] < 0:  # an RGB view of OpenCV's BGR array is slow to copy at full size
        return cv2.cvtColor(resize_frame(frame[..., ::-1], size), cv2.COLOR_BGR2RGB)
    frame = halve_frame(frame, size)
    return frame if Size.from_image(frame) == size else cv2.resize(frame, size)


def halve_frame(frame: np.ndarray, min_size: Size) -> np.ndarray:
    """Halve both sides of `frame` while it is at least twice as large as `min_size`."""
    while frame.shape[1] >= 2 * min_size.width and frame.shape[0] >= 2 * min_size.height:
        frame = cv2.resize(frame, (frame.shape[1] // 2, frame.shape[0] // 2))
    return frame


def prepare_classifier_input(
    image: np.ndarray, size: Size, crop_fraction: float | None, pixel_aspect_ratio: float = 1.0
) -> np.ndarray:
    """Return a classifier's input for `image`, as a contiguous uint8 [height, width, 3] array.

    The filter is Pillow's antialiased bicubic one. For speed, a region that is at least four times
    as large as `size` is first halved. The result may be `image` itself.

    Args:
        image: A uint8 RGB [height, width, 3] array of any size.
        size: The size of the result.
        crop_fraction: As in timm's evaluation transform, `image` is scaled to cover
            `size / crop_fraction`, and its center is cropped. With None, all of it is resized.
        pixel_aspect_ratio: The width of a pixel of `image` divided by its height.
    """
    if image.strides[2] < 0:  # see `resize_frame`
        bgr = prepare_classifier_input(image[..., ::-1], size, crop_fraction, pixel_aspect_ratio)
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    image_size = Size.from_image(image)
    scaled_size = size
    if crop_fraction is not None:
        display_size = (image_size.width * pixel_aspect_ratio, image_size.height)
        scaled_size = _compute_covering_size(display_size, size, crop_fraction)
    if image_size == scaled_size == size:
        return np.ascontiguousarray(image)
    # The corners [2, 2] of the crop in `image`, and of the region that the filter reads for it.
    scale = np.divide(image_size, scaled_size)
    offset = np.rint(np.subtract(scaled_size, size) / 2)
    box = np.array([offset, offset + size]) * scale
    margin = _BICUBIC_RADIUS * np.maximum(scale, 1) + 1
    start = np.maximum(box[0] - margin, 0).astype(int)
    stop = np.minimum(box[1] + margin, image_size).astype(int)
    region = image[start[1] : stop[1], start[0] : stop[0]]
    box -= start
    while region.shape[1] >= 4 * size.width and region.shape[0] >= 4 * size.height:
        bottom, right = region.shape[0] % 2, region.shape[1] % 2
        if bottom or right:  # With even sides, each output is the mean of 2x2 pixels.
            region = cv2.copyMakeBorder(region, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
        region = cv2.resize(region, None, fx=0.5, fy=0.5)
        box /= 2
    box = box.clip(0, Size.from_image(region))
    resized = Image.fromarray(region).resize(size, Image.Resampling.BICUBIC, tuple(box.flat))
    return np.array(resized)


def _compute_covering_size(
    display_size: tuple[float, float], size: Size, crop_fraction: float
) -> Size:
    """Return the smallest multiple of `display_size` that covers `size / crop_fraction`."""
    width, height = display_size
    min_width, min_height = (math.floor(side / crop_fraction) for side in size)
    round_side = int if min_width == min_height else round  # as torchvision and timm do
    return Size(
        max(min_width, round_side(min_height * width / height)),
        max(min_height, round_side(min_width * height / width)),
    )


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Resize `mask` [height, width] to `size` by nearest-neighbor sampling at pixel centers.

    The result is `mask` itself if it already has that size.
    """
    if Size.from_image(mask) == size:
        return mask
    return gather_pixels(mask, *measure_mask_indices(Size.from_image(mask), size))


@lru_cache(maxsize=32)
def measure_mask_indices(mask_size: Size, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of a mask that `resize_mask` copies to each one of `size`."""

    def measure_axis(mask_length: int, length: int) -> np.ndarray:
        indices = np.arange(mask_length, dtype=np.int32)[None]
        return cv2.resize(indices, (length, 1), interpolation=cv2.INTER_NEAREST_EXACT).ravel()

    return measure_axis(mask_size[1], size[1]), measure_axis(mask_size[0], size[0])


def gather_pixels(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `image[np.ix_(rows, columns)]`. Copying only whole rows is several times faster."""
    return cv2.transpose(cv2.transpose(image).take(columns, axis=0)).take(rows, axis=0)
