"""Build the tables through which the kernels resize and orient a frame.

The resizing tables are measured from `resize_frame`, so the GPU applies the same filters as the CPU
without a second definition of them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.gpu_video.dlpack import ImportedTensor
from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import Size
from fcdn_edge.video.color import MATRIX_BT709, build_yuv_transform
from fcdn_edge.video.pixels import Orientation, check_rgb_array


class FrameLayout(NamedTuple):
    """How the samples of a frame are arranged in memory. Strides are in samples.

    Attributes:
        pixel_format: "nv12", "p010le" or "rgb24".
        stored_size: The size before `orientation` is applied.
        row_strides: The distance between rows, in the first and the second plane.
        column_strides: The distance between columns, in the first and the second plane.
        channel_stride: The distance from U to V, or from red to green.
        orientation: The rotation or reflection from the stored frame to the displayed one.
        color_matrix: The H.273 code of the YUV matrix. It is ignored for RGB.
        is_full_range: Whether YUV samples use the full range.
    """

    pixel_format: str
    stored_size: Size
    row_strides: tuple[int, int]
    column_strides: tuple[int, int]
    channel_stride: int
    orientation: Orientation = Orientation()
    color_matrix: int = MATRIX_BT709
    is_full_range: bool = False

    @property
    def size(self) -> Size:
        """The size of the displayed frame."""
        return self.orientation.transform_size(self.stored_size)


class DeviceFrame(NamedTuple):
    """A frame in device memory, which stays allocated while `owner` is referenced."""

    plane_addresses: tuple[int, int]
    layout: FrameLayout
    owner: object


class AxisFilter(NamedTuple):
    """The source `indices` and the `weights` of each output position, both [taps, length]."""

    indices: np.ndarray
    weights: np.ndarray


def describe_rgb_tensor(tensor: ImportedTensor) -> DeviceFrame:
    """Return `tensor` as a frame.

    Raises:
        InputError: It is not a valid uint8 RGB [H, W, 3] image, or its strides are too large.
    """
    size = check_rgb_array(tensor.dtype_name, tensor.shape)
    extent = sum(
        abs(stride) * (n - 1) for stride, n in zip(tensor.strides, tensor.shape, strict=True)
    )
    if extent > np.iinfo(np.int32).max:
        raise InputError(
            f"frame must span less than 2 GiB, got the strides {tensor.strides}",
            remedy="make it contiguous",
        )
    row_stride, column_stride, channel_stride = tensor.strides
    layout = FrameLayout("rgb24", size, (row_stride, 0), (column_stride, 0), channel_stride)
    return DeviceFrame((tensor.address, tensor.address), layout, tensor.capsule)


def build_rgb_matrix(layout: FrameLayout) -> np.ndarray:
    """Return the affine map [3, 4] from the stored YUV samples of `layout` to RGB from 0 to 255."""
    bit_count = 10 if layout.pixel_format == "p010le" else 8
    transform = build_yuv_transform(layout.color_matrix, layout.is_full_range, bit_count)
    matrix = np.linalg.inv(transform)[:3]
    matrix[:, :3] /= 1 << -bit_count % 8  # P010 has its codes in the high bits of 16.
    return matrix


def build_offsets(layout: FrameLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return each displayed row's and column's offset in the two planes, as int64 [length, 2]."""

    def build_axis(length: int, strides: tuple[int, int]) -> np.ndarray:
        indices = np.arange(length, dtype=np.int64)
        return np.stack([indices, indices // 2], axis=1) * strides  # 4:2:0 chroma

    rows = build_axis(layout.stored_size.height, layout.row_strides)
    columns = build_axis(layout.stored_size.width, layout.column_strides)
    orientation = layout.orientation
    if orientation.is_transposed:
        rows, columns = columns, rows
    return rows[:: orientation.row_step], columns[:: orientation.column_step]


def measure_filters(frame_size: Size, input_size: Size) -> tuple[AxisFilter, AxisFilter]:
    """Return the vertical and the horizontal filter of `resize_frame` between the two sizes."""
    width_ratio = frame_size.width // input_size.width
    height_ratio = frame_size.height // input_size.height
    return (
        _measure_filter(frame_size.height, input_size.height, width_ratio),
        _measure_filter(frame_size.width, input_size.width, height_ratio),
    )


def _measure_filter(source_length: int, length: int, other_ratio: int) -> AxisFilter:
    """Measure one axis by resizing combs of impulses.

    `other_ratio` is the reduction along the other axis, which limits how often `resize_frame`
    halves the frame.
    """

    def resize_signal(signal: np.ndarray) -> np.ndarray:
        strip = np.tile(signal.astype(np.float32)[:, None], (max(other_ratio, 1), 1, 1))
        return resize_frame(strip, Size(length, 1)).ravel()

    positions = np.arange(source_length)
    # No filter is wider than `period`, so each output sees at most one impulse of a comb.
    period = 4 * min(source_length // length, other_ratio) + 4
    phases = np.arange(period)[:, None]
    weights = np.stack([resize_signal(positions % period == phase) for phase in range(period)])
    centers = resize_signal(positions)
    indices = phases + period * np.rint((centers - phases) / period).astype(np.int64)
    tap_count = np.count_nonzero(weights, axis=0).max()
    taps = np.argsort(-weights, axis=0, kind="stable")[:tap_count]
    indices = np.take_along_axis(indices, taps, axis=0).clip(0, source_length - 1)
    return AxisFilter(indices, np.take_along_axis(weights, taps, axis=0))
