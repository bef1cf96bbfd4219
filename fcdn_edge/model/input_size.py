"""Select the network's input size for a frame: the frame's aspect ratio, at a fixed area."""

from __future__ import annotations

import math
from typing import SupportsFloat

from fcdn_edge.types import MAX_PIXELS, MIN_SIDE, Size

# Neighbors differ by at most 12.5%, so the nearest entry distorts a frame by at most 6%.
# The table bounds the number of input sizes that a process compiles.
_WIDE_RATIOS = (9 / 8, 5 / 4, 4 / 3, 3 / 2, 8 / 5, 16 / 9, 2, 2.2, 2.4, 8 / 3, 3, 10 / 3, 3.75)
ASPECT_RATIOS = (*(1 / ratio for ratio in reversed(_WIDE_RATIOS)), 1, *_WIDE_RATIOS)

# A base size within this log ratio of a table entry replaces that entry.
BASE_RATIO_TOLERANCE = 0.02
# The CPU engine's widest tile. Its kernels compute whole tiles, so a partial one wastes time.
WIDTH_ALIGNMENT = 32
HEIGHT_ALIGNMENT = 16


def select_input_size(
    base_size: Size, frame_size: Size, pixel_aspect_ratio: SupportsFloat = 1.0
) -> Size:
    """Return a size of about `base_size`'s area, at the table's ratio nearest to the frame's.

    `pixel_aspect_ratio` is a pixel's width over its height. A frame whose display aspect ratio is
    nearest to that of `base_size` gets `base_size` itself.
    """
    base_ratio = base_size.width / base_size.height
    frame_ratio = float(pixel_aspect_ratio) * frame_size.width / frame_size.height
    ratio = min((base_ratio, *ASPECT_RATIOS), key=lambda x: abs(math.log(x / frame_ratio)))
    if abs(math.log(ratio / base_ratio)) <= BASE_RATIO_TOLERANCE:
        return base_size
    ideal_width = round(math.sqrt(base_size.width * base_size.height * ratio))
    # The width rounds down, so that no shape is slower than the base size.
    width_alignment = _get_alignment(min(WIDTH_ALIGNMENT, ideal_width / 16))
    width = max(MIN_SIDE, ideal_width - ideal_width % width_alignment)
    # Rounding the height changes the ratio, so its alignment is finer.
    ideal_height = width / ratio
    height_alignment = _get_alignment(min(HEIGHT_ALIGNMENT, ideal_height / 32))
    height = max(MIN_SIDE, height_alignment * round(ideal_height / height_alignment))
    return Size(width, min(height, MAX_PIXELS // width))


def _get_alignment(max_alignment: float) -> int:
    """Return the largest power of two up to `max_alignment`, or 1."""
    return 1 << int(math.log2(max(max_alignment, 1)))
