"""Rasterizes polygons and run-length encodings, and composes them into labels."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fcdn_edge.data.dataset import Sample
from fcdn_edge.errors import InputError
from fcdn_edge.imaging import check_frame_size
from fcdn_edge.resizing import resize_mask
from fcdn_edge.types import Size

_MAX_ASPECT_RATIO_ERROR = 0.02
_MAX_OVERHANG = 8  # The limit of a coordinate's magnitude, in multiples of the longer side.
_ELLIPSE_VERTEX_COUNT = 360


class Patch(NamedTuple):
    """A boolean `mask` [height, width] whose first pixel is at (`left`, `top`) in the frame."""

    mask: np.ndarray
    left: int = 0
    top: int = 0


class Region(NamedTuple):
    """The pixels of one annotated object, and the name of its class."""

    name: str
    patch: Patch


def fill_polygons(polygons: Iterable[Any], size: Size) -> Patch:
    """Return the pixels of a frame of `size` whose centers are in any of `polygons`.

    A polygon is a sequence of x and y coordinates, flat or in pairs, in which the first pixel
    covers 0 to 1. pycocotools fills it, as in COCO's own tools.

    Raises:
        ValueError: A coordinate is missing, not finite or far outside the frame.
    """
    from pycocotools import mask as coco_mask  # not needed to read masks

    arrays = [np.asarray(polygon, np.float64).reshape(-1, 2) for polygon in polygons]
    arrays = [vertices for vertices in arrays if len(vertices) > 2]
    if not arrays:
        return Patch(np.zeros((0, 0), bool))
    vertices = np.concatenate(arrays)
    if not (np.abs(vertices) < _MAX_OVERHANG * max(size)).all():
        raise ValueError(f"a polygon has a vertex far outside the frame of {size}")
    # Only the bounding box is rasterized, so that the cost does not grow with the frame's area.
    origin = np.clip(np.floor(vertices.min(0)) - 1, 0, np.subtract(size, 1)).astype(int)
    width, height = np.clip(np.ceil(vertices.max(0)) + 1, origin + 1, size).astype(int) - origin
    shifted_polygons = [(vertices - origin).ravel().tolist() for vertices in arrays]
    encoding = coco_mask.merge(coco_mask.frPyObjects(shifted_polygons, height, width))
    mask = decode_coco_rle(encoding["counts"].decode(), Size(int(width), int(height)))
    return Patch(mask, *origin.tolist())


def create_box(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the vertices [4, 2] of an axis-aligned rectangle."""
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def create_ellipse(center: Sequence[float], radii: Sequence[float]) -> np.ndarray:
    """Return the vertices [count, 2] of a polygon that approximates an axis-aligned ellipse."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii + center


def rotate_vertices(vertices: np.ndarray, degrees: float, pivot: Any) -> np.ndarray:
    """Return `vertices` [count, 2] rotated clockwise, as displayed, about the point `pivot`."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    return (vertices - pivot) @ np.array([[cosine, sine], [-sine, cosine]]) + pivot


def decode_runs(run_lengths: Sequence[int], shape: tuple[int, int]) -> np.ndarray:
    """Return the boolean array of `shape` that has alternating runs of False and True, by rows.

    Raises:
        ValueError: The runs do not cover `shape` exactly.
    """
    check_frame_size(Size(shape[1], shape[0]), "a run-length encoding")
    if sum(run_lengths) != math.prod(shape):
        raise ValueError(f"the runs cover {sum(run_lengths)} pixels of {math.prod(shape)}")
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(shape)


def decode_coco_rle(counts: str | Sequence[int], size: Size) -> np.ndarray:
    """Return the boolean mask [height, width] of COCO's runs, which are by columns."""
    run_lengths = _decompress_runs(counts) if isinstance(counts, str) else counts
    return decode_runs(run_lengths, size).T


def _decompress_runs(text: str) -> list[int]:
    """Return the run lengths of a compressed RLE.

    pycocotools does not expose them, so their sum could not be validated. Each is a signed
    little-endian number with 5 bits per character, where bit 5 marks a continuation. From the
    fourth, it is a difference from the previous run of the same value.
    """
    run_lengths: list[int] = []
    value = 0
    shift = 0
    for character in text.encode():
        code = character - ord("0")
        value |= (code & 0x1F) << shift
        shift += 5
        if not code & 0x20:
            value -= 1 << shift if code & 0x10 else 0
            run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
            value = 0
            shift = 0
    return run_lengths


def decode_base64_image(text: str) -> Image.Image:
    """Return the PNG or JPEG image that `text` encodes, with its EXIF orientation applied."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(text)), formats=("PNG", "JPEG"))
    except Image.DecompressionBombError as error:
        raise ValueError(error) from error
    check_frame_size(Size(*image.size), "an embedded image")
    return ImageOps.exif_transpose(image)


def sort_by_area(regions: Iterable[Region]) -> list[Region]:
    """Return `regions` from the largest to the smallest, for a format without a drawing order."""
    return sorted(regions, key=lambda region: -np.count_nonzero(region.patch.mask))


def paint_patch(labels: np.ndarray, patch: Patch, label: int) -> None:
    """Set the pixels of `patch` that are inside `labels` [height, width] to `label`."""
    mask = patch.mask[max(0, -patch.top) :, max(0, -patch.left) :]
    window = labels[max(0, patch.top) :, max(0, patch.left) :][: mask.shape[0], : mask.shape[1]]
    window[mask[: window.shape[0], : window.shape[1]]] = label


def fit_labels(labels: np.ndarray, sample: Sample, image_size: Size) -> np.ndarray:
    """Return `labels` at `image_size`, the displayed size of the image of `sample`.

    The image may have been resized after it was annotated, or annotated without its EXIF rotation.

    Raises:
        InputError: The aspect ratios differ.
    """

    def has_image_aspect_ratio(width: int, height: int) -> bool:
        error = abs(width * image_size.height - height * image_size.width)
        return error <= _MAX_ASPECT_RATIO_ERROR * height * image_size.width

    size = Size.from_image(labels)
    if not has_image_aspect_ratio(*size):
        orientation = _read_orientation(sample)
        if orientation < 5 or not has_image_aspect_ratio(size.height, size.width):
            raise InputError(
                f"{sample.mask} annotates a frame of {size}, but {sample.image} is {image_size}",
                remedy="use the images that were annotated, without cropping or rotating them",
            )
        canvas = Image.fromarray(labels)
        canvas.getexif()[ExifTags.Base.Orientation] = orientation
        labels = np.array(ImageOps.exif_transpose(canvas))
    return resize_mask(labels, image_size)


def _read_orientation(sample: Sample) -> int:
    """Return the EXIF orientation of the image of `sample`. Those from 5 exchange the axes."""
    with suppress(OSError), Image.open(sample.image) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1  # The image is embedded in its annotation file, or is a TIFF that only OpenCV reads.
