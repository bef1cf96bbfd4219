"""The interface to the pixels of a frame, and its implementations for host memory."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from fractions import Fraction
from typing import NamedTuple, SupportsFloat

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import check_frame_size
from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import Size
from fcdn_edge.video.color import complete_color_tags, map_to_bt709, needs_color_mapping
from fcdn_edge.video.planes import YuvPlanes, read_yuv_planes

_thread_state = threading.local()


class PixelBuffer(ABC):
    """The pixels of one frame, in any pixel format and in any memory.

    The constructor and the properties must not convert or copy the pixels, so that a dropped frame
    costs no conversion.

    Attributes:
        decoder_name: The decoder that produced the pixels, for the run summary.
    """

    decoder_name = "cpu"

    @property
    @abstractmethod
    def size(self) -> Size:
        """The size of the image that `to_rgb` returns."""

    @property
    def is_transposed(self) -> bool:
        """Whether `to_rgb` swaps the stored rows and columns, as a rotation by 90 degrees does."""
        return False

    @abstractmethod
    def to_rgb(self) -> np.ndarray:
        """Return the image in host memory as uint8 RGB [H, W, 3], in its display orientation."""

    def resize_to_rgb(self, size: Size) -> np.ndarray:
        """Return the network's input: `to_rgb` after `resize_frame`, up to rounding."""
        return resize_frame(self.to_rgb(), size)

    def to_planes(self) -> YuvPlanes | None:
        """Return the image of `to_rgb` as YUV planes, or None if that would require RGB."""
        return None


class ArrayPixelBuffer(PixelBuffer):
    """A uint8 RGB array [H, W, 3] that is already in its display orientation."""

    def __init__(self, image: np.ndarray) -> None:
        self._image = image

    @property
    def size(self) -> Size:
        """The size of the array."""
        return Size.from_image(self._image)

    def to_rgb(self) -> np.ndarray:
        """Return the array itself, without a copy."""
        return self._image


class DecodedPixelBuffer(PixelBuffer):
    """A PyAV frame in its decoder's pixel format, with an optional display matrix.

    Args:
        video_frame: The frame. The constructor modifies its tags with `complete_color_tags`.
        default_orientation: The orientation if the frame has no display matrix.

    Attributes:
        pixel_aspect_scale: The factor by which a decoder's scaling has multiplied the stream's
            pixel aspect ratio.
    """

    pixel_aspect_scale = Fraction(1)

    def __init__(
        self, video_frame: av.VideoFrame, default_orientation: Orientation | None = None
    ) -> None:
        complete_color_tags(video_frame)
        self.video_frame = video_frame
        self.orientation = read_orientation(video_frame) or default_orientation or Orientation()
        self._image: np.ndarray | None = None

    @property
    def size(self) -> Size:
        """The size of the frame after the display matrix is applied."""
        video_frame = self.video_frame
        return self.orientation.transform_size(Size(video_frame.width, video_frame.height))

    @property
    def is_transposed(self) -> bool:
        """Whether the display matrix swaps rows and columns."""
        return self.orientation.is_transposed

    def get_host_frame(self) -> av.VideoFrame:
        """Return the frame in host memory, in the pixel format that the CPU decoder outputs."""
        return self.video_frame

    def to_rgb(self) -> np.ndarray:
        """Convert the frame to contiguous uint8 RGB [H, W, 3], and apply its display matrix.

        HDR and wide-gamut frames are converted to SDR BT.709. Later calls return the same array.

        Raises:
            InputError: FFmpeg cannot convert the frame's color space.
        """
        if self._image is None:
            self._image = self.orientation.transform_image(self._convert_to_rgb())
        return self._image

    def _convert_to_rgb(self) -> np.ndarray:
        video_frame = self.get_host_frame()
        colorspace = video_frame.colorspace
        is_mapped = needs_color_mapping(video_frame)
        try:
            rgb_frame = convert_pixel_format(video_frame, "rgb48le" if is_mapped else "rgb24")
        except av.FFmpegError as error:
            raise InputError(
                f"FFmpeg cannot convert the video's color space (matrix {colorspace}) to RGB",
                remedy="re-encode the video in BT.601 or BT.709",
            ) from error
        image: np.ndarray = rgb_frame.to_ndarray()
        return map_to_bt709(image, video_frame) if is_mapped else image

    def resize_to_rgb(self, size: Size) -> np.ndarray:
        """Return the network's input. A frame of at least twice `size` is converted at `size`."""
        video_frame = self.get_host_frame()
        is_halved = self.size.width >= 2 * size.width and self.size.height >= 2 * size.height
        planes = read_yuv_planes(video_frame) if is_halved else None
        if planes is None:
            return super().resize_to_rgb(size)
        stored_size = self.orientation.transform_size(size)
        if needs_color_mapping(video_frame):
            image = map_to_bt709(planes.resize_to_rgb(stored_size, np.uint16), video_frame)
        else:
            image = planes.resize_to_rgb(stored_size, np.uint8)
        return self.orientation.transform_image(image)

    def to_planes(self) -> YuvPlanes | None:
        """Return the planes in their display orientation, unless the colors need mapping."""
        video_frame = self.get_host_frame()
        planes = None if needs_color_mapping(video_frame) else read_yuv_planes(video_frame)
        if planes is None or self.orientation == Orientation():
            return planes
        return planes._replace(samples=list(map(self.orientation.transform_image, planes.samples)))


class Orientation(NamedTuple):
    """A rotation or reflection. A step of -1 reverses that axis, after any transposition."""

    is_transposed: bool = False
    row_step: int = 1
    column_step: int = 1

    def transform_size(self, stored_size: Size) -> Size:
        """Return the displayed size of a frame of `stored_size`."""
        return Size(*stored_size[::-1]) if self.is_transposed else stored_size

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        """Return the displayed form of the stored `image` [H, W] or [H, W, 3], as contiguous."""
        if self.is_transposed:
            image = cv2.transpose(image)
        if self.column_step < 0:  # NumPy is slow to copy reversed columns.
            image = cv2.flip(image, 1)
        return np.ascontiguousarray(image[:: self.row_step])


def read_orientation(video_frame: av.VideoFrame) -> Orientation | None:
    """Return the orientation in the frame's display matrix, or None if it has none."""
    # `video_frame.side_data` creates a reference cycle, which would keep the frame in memory
    # until the garbage collector runs.
    side_data = SideDataContainer(video_frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return None
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    is_transposed = bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))
    column_scale, row_scale = np.diag(matrix[::-1] if is_transposed else matrix)
    return Orientation(is_transposed, -1 if row_scale < 0 else 1, -1 if column_scale < 0 else 1)


def check_rgb_array(dtype_name: str, shape: tuple[int, ...]) -> Size:
    """Return the size of a caller's frame, or raise InputError unless it is uint8 RGB [H, W, 3]."""
    if dtype_name != "uint8" or len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise InputError(
            "frame must be a non-empty uint8 RGB array of shape (height, width, 3), "
            f"got {dtype_name} {shape}"
        )
    size = Size(shape[1], shape[0])
    check_frame_size(size, "the input")
    return size


def check_pixel_aspect_ratio(pixel_aspect_ratio: SupportsFloat) -> None:
    """Raise InputError unless `pixel_aspect_ratio` is positive and finite."""
    if not 0 < float(pixel_aspect_ratio) < math.inf:
        raise InputError(
            f"pixel_aspect_ratio must be positive and finite, got {pixel_aspect_ratio}"
        )


def convert_pixel_format(video_frame: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
    """Return `video_frame` in host memory and in `pixel_format`."""
    # Each thread keeps its reformatters. Initializing one costs more than converting a frame.
    reformatter = vars(_thread_state).setdefault(pixel_format, VideoReformatter())
    return reformatter.reformat(video_frame, format=pixel_format, threads=1)
