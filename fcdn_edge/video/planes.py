"""Resize and convert the planes of a YUV frame, without an RGB image at the frame's size."""

from __future__ import annotations

import re
from typing import NamedTuple

import av
import cv2
import numpy as np

from fcdn_edge.resizing import halve_frame, resize_frame
from fcdn_edge.types import Size
from fcdn_edge.video.color import LUMA_WEIGHTS, RANGE_FULL, build_yuv_transform

_PLANAR_FORMAT_PATTERN = re.compile(r"yuvj?4(20|22|44)p(\d+le)?")


class YuvPlanes(NamedTuple):
    """The Y, U and V planes of a frame with even sides.

    Attributes:
        samples: The three uint8 or uint16 planes. U and V have half the width and height of Y.
        transform: The affine map [4, 4] from RGB to their codes; see `build_yuv_transform`.
    """

    samples: list[np.ndarray]
    transform: np.ndarray

    def resize_to_rgb(self, size: Size, dtype: type[np.unsignedinteger]) -> np.ndarray:
        """Return RGB [H, W, 3] in the whole range of `dtype`, at a `size` of at most that of U.

        `resize_frame` would first halve such a frame, which gives it the size of U and V. The
        conversion is affine, so converting last changes only the rounding and the clipping.
        """
        resized = resize_frame(
            cv2.merge([halve_frame(plane, size) for plane in self.samples]), size
        )
        matrix = np.linalg.inv(self.transform)[:3] * (np.iinfo(dtype).max / 255)
        working_dtype = np.promote_types(resized.dtype, dtype)
        image = cv2.transform(resized.astype(working_dtype, copy=False), matrix)
        return image if working_dtype == dtype else cv2.convertScaleAbs(image)

    def convert_codes(self, transform: np.ndarray) -> list[np.ndarray]:
        """Return the planes as uint8 codes of `transform`, without a copy if they already are."""
        if np.array_equal(transform, self.transform):
            return self.samples
        luma, *chroma = self.samples
        # Gray stays gray under every matrix, so the new U and V do not depend on Y.
        luma_row, *chroma_rows = (transform @ np.linalg.inv(self.transform))[:3]

        def combine_chroma(row: np.ndarray, offset: float) -> np.ndarray:
            return cv2.addWeighted(chroma[0], row[1], chroma[1], row[2], offset, dtype=cv2.CV_8U)

        # The contribution of U and V to the new Y is stored around 128, to fit in uint8.
        bias = 128 - luma_row[1:3] @ self.transform[1:3, 3]
        correction = combine_chroma(luma_row, bias)
        correction = cv2.merge([correction, correction]).reshape(len(correction), -1)
        correction = correction.astype(luma.dtype, copy=False)
        new_luma = np.empty(luma.shape, np.uint8)
        for rows in (np.s_[::2], np.s_[1::2]):
            cv2.addWeighted(
                luma[rows],
                luma_row[0],
                correction,
                1,
                luma_row[3] - bias,
                new_luma[rows],
                cv2.CV_8U,
            )
        return [new_luma, *(combine_chroma(row, row[3]) for row in chroma_rows)]


def read_yuv_planes(video_frame: av.VideoFrame) -> YuvPlanes | None:
    """Return the planes of a frame in host memory, which are views if it is 4:2:0.

    The result is None unless the frame is planar YUV with even sides and a matrix in
    `LUMA_WEIGHTS`.
    """
    pixel_format = video_frame.format
    if (
        not _PLANAR_FORMAT_PATTERN.fullmatch(pixel_format.name)
        or video_frame.colorspace not in LUMA_WEIGHTS
        or video_frame.width % 2
        or video_frame.height % 2
        or any(plane.line_size < 0 for plane in video_frame.planes)
    ):
        return None
    bit_count = pixel_format.components[0].bits
    luma, *chroma = view_planes(video_frame, np.uint8 if bit_count == 8 else np.uint16)
    chroma_size = Size(video_frame.width // 2, video_frame.height // 2)
    if Size.from_image(chroma[0]) != chroma_size:
        chroma = [cv2.resize(plane, chroma_size) for plane in chroma]
    is_full_range = video_frame.color_range == RANGE_FULL or pixel_format.name.startswith("yuvj")
    transform = build_yuv_transform(video_frame.colorspace, is_full_range, bit_count)
    return YuvPlanes([luma, *chroma], transform)


def view_planes(
    video_frame: av.VideoFrame, dtype: type[np.unsignedinteger] = np.uint8
) -> list[np.ndarray]:
    """Return a view [H, W] of each plane of a planar frame, without the padding of its rows."""
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in video_frame.planes
    ]
