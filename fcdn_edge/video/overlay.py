"""Blend the class colors of a mask into a frame, with an optional legend."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence

import av
import cv2
import numpy as np
from PIL import Image, ImageDraw

from fcdn_edge.errors import InputError
from fcdn_edge.postprocessing.palette import create_overlay_palette
from fcdn_edge.resizing import gather_pixels, measure_mask_indices
from fcdn_edge.types import IGNORE_INDEX, Classes, Size
from fcdn_edge.video.color import MATRIX_BT601, build_yuv_transform
from fcdn_edge.video.fonts import select_font
from fcdn_edge.video.planes import YuvPlanes, view_planes

OPACITY = 0.5
# The overlay video has this matrix, in the limited range, because `convert_to_yuv420p` uses it.
OVERLAY_MATRIX = MATRIX_BT601
OVERLAY_TRANSFORM = build_yuv_transform(OVERLAY_MATRIX, is_full_range=False)
_BAND_PIXEL_COUNT = 1 << 19  # The intermediates of a band of rows stay in the CPU cache.


class OverlayRenderer:
    """Tints each pixel of a frame with the color of its class, unless it is `IGNORE_INDEX`.

    Args:
        classes: The model's classes.
        visible_names: The names of the classes to tint, ignoring case and surrounding whitespace.
            By default, all classes are tinted.
        show_legend: Whether to draw a legend in the top left corner.
        opacity: The weight of the class color, from 0 to 1, by default `OPACITY`.

    Attributes:
        palette: The overlay color of each class index, as uint8 RGB [256, 3].
        visible_indices: The indices of the tinted classes, in ascending order.
        is_visible: Whether each class index is tinted, as bool [256].

    Raises:
        InputError: A name in `visible_names` is not one of `classes`.
    """

    def __init__(
        self,
        classes: Classes,
        visible_names: Sequence[str] | None = None,
        show_legend: bool = False,
        opacity: float | None = None,
    ) -> None:
        self.classes = classes
        self.visible_indices = find_class_indices(classes, visible_names)
        self.show_legend = show_legend
        self.opacity = OPACITY if opacity is None else opacity
        self.palette = create_overlay_palette(classes)
        self._color_map = np.ascontiguousarray(self.palette[:, None])
        self._plane_tables = cv2.split(cv2.transform(self._color_map, OVERLAY_TRANSFORM[:3]))
        self.is_visible = np.isin(np.arange(256), self.visible_indices)
        self._hidden_class_table = (~self.is_visible).astype(np.uint8)
        self._legend = np.zeros((0, 0, 3), np.uint8)
        self._legend_frame_size: Size | None = None

    def render(self, frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the overlay as a new uint8 RGB array [H, W, 3].

        Args:
            frame: The image, as uint8 RGB [H, W, 3].
            mask: The class index of each pixel, as uint8 [H, W].
        """
        overlay = cv2.applyColorMap(mask, self._color_map)
        self._blend_tint(frame, overlay, self._find_hidden_pixels(mask), overlay)
        legend = self.get_legend(Size.from_image(frame))
        overlay[: legend.shape[0], : legend.shape[1]] = legend
        return overlay

    def render_planes(self, planes: YuvPlanes, mask: np.ndarray) -> av.VideoFrame:
        """Return the overlay as a yuv420p frame in `OVERLAY_TRANSFORM`.

        YUV is an affine function of RGB, so this equals the converted result of `render`, except
        for rounding and for colors outside the RGB cube.

        Args:
            planes: The image, in its display orientation.
            mask: The class indices as uint8, at any size. They are resized as by `resize_mask`.
        """
        size = Size.from_image(planes.samples[0])
        rows, columns = measure_mask_indices(Size.from_image(mask), size)
        overlay = av.VideoFrame(*size, "yuv420p")
        outputs = view_planes(overlay)
        band_height = 2 * math.ceil(_BAND_PIXEL_COUNT / size.width / 2)
        for start_row in range(0, size.height, band_height):
            band = slice(start_row, start_row + band_height)
            first_row, last_row = rows[band][[0, -1]]
            self._blend_planes(
                planes._replace(samples=_crop_rows(planes.samples, band)),
                mask[first_row : last_row + 1],
                (rows[band] - first_row, columns),
                _crop_rows(outputs, band),
            )
        if self.show_legend:
            legend = self.get_legend(size)
            legend_planes = view_planes(convert_to_yuv420p(legend))
            legend_planes[0] = legend_planes[0][: legend.shape[0], : legend.shape[1]]
            for samples, output in zip(legend_planes, outputs, strict=True):
                output[: samples.shape[0], : samples.shape[1]] = samples
        return overlay

    def _blend_planes(
        self,
        planes: YuvPlanes,
        mask: np.ndarray,
        mask_indices: tuple[np.ndarray, np.ndarray],
        outputs: list[np.ndarray],
    ) -> None:
        """Tint `planes` into `outputs`, given the row and the column of `mask` for each of Y's."""
        hidden_pixels = self._find_hidden_pixels(mask)
        inputs = planes.convert_codes(OVERLAY_TRANSFORM)
        for step, table, samples, output in zip(
            (1, 2, 2), self._plane_tables, inputs, outputs, strict=True
        ):
            indices = [axis_indices[::step] for axis_indices in mask_indices]
            tint = gather_pixels(cv2.LUT(mask, table), *indices)
            is_hidden = None if hidden_pixels is None else gather_pixels(hidden_pixels, *indices)
            self._blend_tint(samples, tint, is_hidden, output)

    def _find_hidden_pixels(self, mask: np.ndarray) -> np.ndarray | None:
        """Return a uint8 array that is 1 where `mask` is hidden, or None if no pixel can be."""
        if len(self.visible_indices) < len(self.classes) or mask.max() == IGNORE_INDEX:
            return cv2.LUT(mask, self._hidden_class_table)
        return None

    def _blend_tint(
        self, image: np.ndarray, tint: np.ndarray, is_hidden: np.ndarray | None, output: np.ndarray
    ) -> None:
        cv2.addWeighted(image, 1 - self.opacity, tint, self.opacity, 0, dst=output)
        if is_hidden is not None:
            cv2.copyTo(image, is_hidden, output)

    def get_legend(self, frame_size: Size) -> np.ndarray:
        """Return the uint8 RGB legend for a frame, which is empty unless `show_legend` is set."""
        if self.show_legend and self._legend_frame_size != frame_size:
            self._legend = self._render_legend(frame_size.height, frame_size.width)
            self._legend_frame_size = frame_size
        return self._legend

    def _render_legend(self, frame_height: int, frame_width: int) -> np.ndarray:
        """Return the legend as a uint8 RGB array, scaled for the frame and cropped to fit it."""
        line_height = max(12, frame_height // 30)
        names = [
            unicodedata.normalize("NFC", self.classes.names[index])
            for index in self.visible_indices
        ]
        fonts = [select_font(name, line_height * 0.72) for name in names]
        text_width = max(font.getlength(name) for font, name in zip(fonts, names, strict=True))
        width = int(text_width) + 2 * line_height
        height = line_height * len(names) + line_height // 2
        legend = Image.new("RGB", (width, height), (20, 20, 20))
        canvas = ImageDraw.Draw(legend)
        half_side = line_height * 0.35
        for row, class_index in enumerate(self.visible_indices):
            center_y = (row + 0.75) * line_height
            swatch_box = (half_side, center_y - half_side, 3 * half_side, center_y + half_side)
            canvas.rectangle(swatch_box, tuple(self.palette[class_index].tolist()))
            canvas.text((1.4 * line_height, center_y), names[row], "white", fonts[row], anchor="lm")
        return np.asarray(legend)[:frame_height, :frame_width]


def _crop_rows(planes: list[np.ndarray], rows: slice) -> list[np.ndarray]:
    """Return the views of 4:2:0 `planes` for the `rows` of Y, whose bounds are even."""
    luma, *chroma = planes
    return [luma[rows], *(plane[rows.start // 2 : rows.stop // 2] for plane in chroma)]


def convert_to_yuv420p(image: np.ndarray) -> av.VideoFrame:
    """Convert a uint8 RGB `image` with `OVERLAY_TRANSFORM`. An odd last row or column is repeated.

    A block of 2x2 pixels has the chroma of its top left pixel.
    """
    width, height = Size.from_image(image)
    if width % 2 or height % 2:
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    samples: np.ndarray = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
    return av.VideoFrame.from_numpy_buffer(samples, "yuv420p")


def find_class_indices(classes: Classes, names: Sequence[str] | None) -> list[int]:
    """Return the sorted indices of the classes in `names`, or of all classes if it is empty."""
    index_by_name = {name.casefold(): index for index, name in enumerate(classes.names)}
    for name in names or ():
        if name.strip().casefold() not in index_by_name:
            raise InputError(
                f"the model has no class {name!r}",
                remedy=f"choose classes from {', '.join(classes.names)}",
            )
    return sorted({index_by_name[name.strip().casefold()] for name in names or index_by_name})
