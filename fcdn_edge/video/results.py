"""The base class of a frame's result, and the segmentation result of one frame."""

from __future__ import annotations

from functools import cached_property

import av
import numpy as np

from fcdn_edge.resizing import measure_mask_indices, resize_mask
from fcdn_edge.types import Size
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.overlay import OverlayRenderer


class FrameResult:
    """The frame that a result belongs to.

    Attributes:
        source_frame: The frame that the source yielded, with its duration, name and geometry.
        index: The frame's index in the source. A live source's dropped frames are not counted.
    """

    def __init__(self, source_frame: Frame, index: int) -> None:
        self.source_frame = source_frame
        self.index = index

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(index={self.index}, time={self.time}, source={self.source!r})"

    @property
    def frame(self) -> np.ndarray:
        """The image as uint8 RGB [H, W, 3], in its display orientation."""
        return self.source_frame.to_rgb()

    @property
    def time(self) -> float:
        """The presentation time, in seconds from the start of the source."""
        return self.source_frame.time

    @property
    def source(self) -> str | None:
        """The frame's file, or its camera's name without credentials, or None for an array."""
        return self.source_frame.source_name

    @property
    def wall_time(self) -> float:
        """The time at which the frame was read, in seconds since the Unix epoch."""
        return self.source_frame.wall_time


class Result(FrameResult):
    """One frame and its mask. Arrays at the frame's size are computed when they are first read.

    Attributes:
        network_outputs: The uint8 "mask", and the float32 "confidence" if it was requested, at
            `input_size`.
    """

    def __init__(
        self, source_frame: Frame, index: int, network_outputs: dict[str, np.ndarray]
    ) -> None:
        super().__init__(source_frame, index)
        self.network_outputs = network_outputs

    @cached_property
    def mask(self) -> np.ndarray:
        """The class index of each pixel, as uint8 [H, W]."""
        return resize_mask(self.unscaled_mask, self.source_frame.pixels.size)

    @cached_property
    def unscaled_mask(self) -> np.ndarray:
        """The array that `mask` is resized from: the network's, unless `with_mask` replaced it."""
        return self.network_outputs["mask"]

    @cached_property
    def confidence(self) -> np.ndarray | None:
        """The probability of each pixel's class as float32 [H, W], or None unless requested."""
        confidence = self.network_outputs.get("confidence")
        frame_size = self.source_frame.pixels.size
        return None if confidence is None else resize_mask(confidence, frame_size)

    @property
    def input_size(self) -> Size:
        """The size at which the network ran."""
        return Size.from_image(self.network_outputs["mask"])

    def with_network_outputs(self, network_outputs: dict[str, np.ndarray]) -> Result:
        """Return a result in host memory, whose mask and confidence are `network_outputs`."""
        return Result(self.source_frame, self.index, network_outputs)

    def with_mask(self, mask: np.ndarray) -> Result:
        """Return a result in host memory with `mask` [H, W], and the same `network_outputs`."""
        result = self.with_network_outputs(self.network_outputs)
        result.unscaled_mask = mask
        return result

    def count_class_pixels(self, class_count: int) -> np.ndarray:
        """Return the number of pixels of `mask` in each class."""
        return count_mask_pixels(self.unscaled_mask, self.source_frame.pixels.size, class_count)

    def draw_device_overlay(
        self, renderer: OverlayRenderer, download: bool
    ) -> av.VideoFrame | None:
        """Return the overlay as an NV12 frame, or None unless the result is in device memory.

        The frame is padded to an even size. It stays in device memory unless `download` is true.
        """
        return None


def count_mask_pixels(mask: np.ndarray, size: Size, class_count: int) -> np.ndarray:
    """Return the histogram of `resize_mask(mask, size)` as int64 [class_count], without resizing.

    A mask has few runs of equal pixels, so the area of each run is computed from its two ends.
    """
    height, width = mask.shape
    rows, columns = measure_mask_indices(Size(width, height), size)
    row_starts = np.searchsorted(rows, np.arange(height + 1))
    column_starts = np.searchsorted(columns, np.arange(width))
    pixels = mask.ravel()
    run_starts = np.append(0, np.flatnonzero(pixels[1:] != pixels[:-1]) + 1)
    y, x = np.divmod(run_starts, width)
    preceding_areas = row_starts[y] * size.width + np.diff(row_starts)[y] * column_starts[x]
    areas = np.diff(preceding_areas, append=size.width * size.height)
    return np.bincount(pixels[run_starts], areas, class_count)[:class_count].astype(np.int64)
