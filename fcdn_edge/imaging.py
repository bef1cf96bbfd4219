"""Lists and reads image files."""

from __future__ import annotations

import logging
import re
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from fcdn_edge.errors import InputError
from fcdn_edge.types import Size

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
MAX_FRAME_SIZE = Size(8192, 4320)
# Hidden entries, and the trash, thumbnails and snapshots of operating systems and network drives.
_SYSTEM_NAME_PATTERN = re.compile(
    r"\..*|__MACOSX.*|Network Trash Folder|Temporary Items|lost\+found|LOST\.DIR|FOUND\.\d{3}"
    r"|\$RECYCLE\.BIN|RECYCLER|System Volume Information|(eh)?thumbs\.db|desktop\.ini"
    r"|@eaDir|@Recycle|@Recently-Snapshot|@Transcode|@__thumb|#recycle|[#~]snapshot",
    re.IGNORECASE | re.DOTALL,
)
# Pillow also opens data files such as HDF5, and runs Ghostscript for EPS.
_IMAGE_FORMATS = (
    *("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "HEIF"),
    *("JPEG2000", "PCX", "PSD", "QOI", "SGI", "SUN", "TGA"),
)
_ANIMATION_FORMATS = frozenset({"AVIF", "GIF", "PNG", "WEBP"})
_WHITE_LEVELS = tuple(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16))
_MAX_UNIT_RANGE_PEAK = 2.0  # Filters and highlights make floats overshoot a white level of 1.
_TIFF_FLOAT_FORMAT = 3
# Pillow converts its plugins' parsing errors in `Image.open`, but not when it seeks to a frame.
_DECODING_ERRORS = (
    OSError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    cv2.error,
    Image.DecompressionBombError,
)
_reported_ranges: set[tuple[Path, int]] = set()


class ImageLayout(NamedTuple):
    """The number of frames in an image file, and whether they are timed, unlike pages."""

    frame_count: int
    is_animation: bool


class ImageFrame(NamedTuple):
    """One page or animation frame of an image file, in its display orientation.

    Attributes:
        samples: Gray [height, width] or RGB [height, width, 3] samples of any numeric type.
        white_level: The value of white, or None if the file does not declare it.
        duration: How long the frame is displayed, in seconds, or None if it is not timed.
    """

    samples: np.ndarray
    white_level: int | None
    duration: float | None

    @property
    def peak(self) -> float:
        """The highest finite sample, or 0 if none is positive."""
        return float(self.samples.max(initial=0, where=np.isfinite(self.samples)))


def check_frame_size(size: Size, source_name: object) -> None:
    """Raise InputError, naming `source_name`, if `size` has more pixels than MAX_FRAME_SIZE."""
    if size.width * size.height > MAX_FRAME_SIZE.width * MAX_FRAME_SIZE.height:
        raise InputError(
            f"{source_name} has frames of {size}, above the limit of 8K ({MAX_FRAME_SIZE})",
            remedy="downscale it",
        )


def list_visible_files(
    directory: Path, recursive: bool = False, is_excluded: Callable[[Path], bool] = lambda _: False
) -> list[Path]:
    """Return the files in `directory` in natural order, in which 2 precedes 10.

    Hidden entries and those that operating systems and network drives create are skipped. If
    `recursive` is true, subdirectories are included, except symbolic links that form a cycle and
    those for which `is_excluded` is true.
    """
    from natsort import natsorted  # slow to import, and not needed to segment arrays

    # Whole paths are compared as strings. The order determines a dataset's default validation
    # split, which must not change when a run is resumed.
    return natsorted(_iterate_visible_files(directory, recursive, is_excluded, ()), key=str)


def _iterate_visible_files(
    directory: Path,
    recursive: bool,
    is_excluded: Callable[[Path], bool],
    ancestors: tuple[Path, ...],
) -> Iterator[Path]:
    ancestors = (*ancestors, directory.resolve())
    for path in directory.iterdir():
        if _SYSTEM_NAME_PATTERN.fullmatch(path.name):
            continue
        if not path.is_dir():
            yield path
        elif recursive and not is_excluded(path):
            is_cycle = any(parent.is_relative_to(path.resolve()) for parent in ancestors)
            if not is_cycle:
                yield from _iterate_visible_files(path, recursive, is_excluded, ancestors)


def is_image(path: Path) -> bool:
    """Return whether the suffix of `path` is in IMAGE_SUFFIXES. The file need not exist."""
    return path.suffix.lower() in IMAGE_SUFFIXES


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Yield the image at `path` with its EXIF orientation applied.

    Raises:
        InputError: The image exceeds MAX_FRAME_SIZE or cannot be decoded. Pillow decodes lazily,
            so decoding errors inside the `with` block are converted too.
    """
    with _convert_errors(path), _open_with_pillow(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def read_rgb(path: Path) -> np.ndarray:
    """Return the first frame of the image at `path` as uint8 RGB [height, width, 3].

    See `open_image` for errors.
    """
    return convert_to_rgb(next(read_image_frames(path)), path)


def read_image_layout(path: Path) -> ImageLayout:
    """Return the frame count and the kind of the image at `path`. See `open_image` for errors."""
    with _convert_errors(path):
        if float_page_indices := _list_float_tiff_pages(path):
            return ImageLayout(len(float_page_indices), is_animation=False)
        with _open_with_pillow(path) as image:
            frame_count = len(_list_frame_indices(image))
            return ImageLayout(frame_count, frame_count > 1 and image.format in _ANIMATION_FORMATS)


def read_image_frames(path: Path, indices: Container[int] | None = None) -> Iterator[ImageFrame]:
    """Yield the pages or animation frames of the image at `path`: all, or those at `indices`.

    See `open_image` for errors.
    """

    def select_indices(stored_indices: Sequence[int]) -> list[int]:
        pairs = enumerate(stored_indices)
        return [stored for index, stored in pairs if indices is None or index in indices]

    with _convert_errors(path):
        if float_page_indices := _list_float_tiff_pages(path):
            for index in select_indices(float_page_indices):
                yield ImageFrame(_decode_with_opencv(path, index), None, None)
            return
        with _open_with_pillow(path) as image:
            for index in select_indices(_list_frame_indices(image)):
                image.seek(index)
                check_frame_size(Size(*image.size), path)
                samples, white_level = _decode_samples(image, path)
                yield ImageFrame(samples, white_level, image.info.get("duration", 0) / 1000 or None)


def convert_to_rgb(frame: ImageFrame, path: Path, sequence_peak: float = 0.0) -> np.ndarray:
    """Return `frame` as uint8 RGB [height, width, 3].

    If the file does not declare its white level, the lowest standard level that holds the samples
    is used. If a higher one would hold them too, one warning per directory says so.

    Args:
        frame: A frame from `read_image_frames`.
        path: The frame's file, for messages.
        sequence_peak: The highest sample in other frames of the same sequence.

    Raises:
        InputError: The samples exceed every standard white level.
    """
    samples = frame.samples
    if samples.dtype != np.uint8:
        white_level = frame.white_level or _infer_white_level(frame, path, sequence_peak)
        scaled_samples = np.nan_to_num(samples * np.float32(255 / white_level))
        samples = np.rint(scaled_samples.clip(0, 255)).astype(np.uint8)
    return samples if samples.ndim == 3 else np.repeat(samples[..., None], 3, axis=2)


def _infer_white_level(frame: ImageFrame, path: Path, sequence_peak: float) -> int:
    samples = frame.samples
    peak = max(frame.peak, sequence_peak)
    is_float = samples.dtype.kind == "f"
    if peak > _WHITE_LEVELS[-1]:
        raise InputError(
            f"{path} has an unknown range: its samples reach {peak:g}",
            remedy="scale it to 8 or 16 bits, or to floats from 0 to 1",
        )
    if is_float and peak <= _MAX_UNIT_RANGE_PEAK:
        white_level = 1
        is_ambiguous = peak > 1
    elif not is_float and not (samples % 257).any():  # 8-bit values, scaled to 16 bits
        return _WHITE_LEVELS[-1]
    else:
        white_level = next(level for level in _WHITE_LEVELS if peak <= level)
        is_ambiguous = frame.peak <= _WHITE_LEVELS[-2]
    warning_key = (path.absolute().parent, white_level)
    if (is_ambiguous or np.any(samples < 0)) and warning_key not in _reported_ranges:
        _reported_ranges.add(warning_key)
        log.warning(
            "%s does not declare its range, and its %s samples reach %g: reading 0 as black and %d "
            "as white; if that is wrong, convert the images to 8 bits",
            path,
            samples.dtype.name,
            frame.peak,
            white_level,
        )
    return white_level


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _DECODING_ERRORS as error:
        raise InputError(f"{path} is not a readable image: {error}") from error


@contextmanager
def _open_with_pillow(path: Path) -> Iterator[Image.Image]:
    _register_heif_plugin()
    with Image.open(path, formats=_IMAGE_FORMATS) as image:
        check_frame_size(Size(*image.size), path)
        if image.format == "HEIF":  # libheif leaves missing tiles black, without an error.
            _check_media_data_is_complete(path)
        yield image


def _check_media_data_is_complete(path: Path) -> None:
    """Raise EOFError if the media data of an ISO base media file extends past its end."""
    with path.open("rb") as file:
        offset = 0
        while len(header := file.read(16)) == 16:
            box_size, box_type, large_size = struct.unpack(">I4sQ", header)
            box_size = large_size if box_size == 1 else box_size
            offset += box_size
            if box_type == b"mdat" and offset > path.stat().st_size:
                raise EOFError("the file is truncated")
            if box_size < 8:  # A size of 0 means that the box ends with the file.
                return
            file.seek(offset)


@cache
def _register_heif_plugin() -> None:
    from pillow_heif import register_heif_opener  # not needed to segment arrays or videos

    register_heif_opener()


def _list_frame_indices(image: Image.Image) -> Sequence[int]:
    """Return Pillow's indices of the frames of `image`, without previews, gain maps and layers."""
    if image.format not in {"TIFF", "HEIF", *_ANIMATION_FORMATS}:
        return [image.tell()]
    indices = range(getattr(image, "n_frames", 1))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        page_indices = []
        for index in indices:
            image.seek(index)
            if _is_tiff_page(image.tag_v2):
                page_indices.append(index)
        return page_indices or [0]
    # The default image of an APNG is a substitute for the animation, not a part of it.
    return indices[1:] if image.info.get("default_image") else indices


def _is_tiff_page(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    """Return whether `tags` describe neither a thumbnail (bit 0) nor a transparency mask (2)."""
    return not tags.get(ExifTags.Base.NewSubfileType, 0) & 0b101


def _list_float_tiff_pages(path: Path) -> list[int]:
    """Return the page indices of a floating-point TIFF, or [] for any other file.

    Pillow cannot open such a file if it has color or 64-bit samples.
    """
    page_indices = []
    with path.open("rb") as file:
        header = file.read(8)
        if len(header) < 8 or header[:4] not in (b"II*\0", b"MM\0*"):
            return []
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        offsets: set[int] = set()
        while tags.next and tags.next not in offsets:
            offsets.add(tags.next)
            file.seek(tags.next)
            tags.load(file)
            if not _is_tiff_page(tags):
                continue
            if _TIFF_FLOAT_FORMAT not in tags.get(ExifTags.Base.SampleFormat, ()):
                return []
            size = Size(tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
            check_frame_size(size, path)
            page_indices.append(len(offsets) - 1)
    return page_indices


def _decode_samples(image: Any, path: Path) -> tuple[np.ndarray, int | None]:
    """Return the samples of the current frame of a Pillow `image`, and its declared white level."""
    white_level = None
    has_16_bits = False
    if image.format == "TIFF":
        bit_count = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0]
        has_16_bits = bit_count == 16
        if 8 < bit_count < 16:
            white_level = 2**bit_count - 1
    elif image.format == "PNG" and not image.is_animated:
        has_16_bits = any(";16" in tile.args for tile in image.tile)
    elif image.format == "PPM" and image.tile[0].codec_name != "raw" and image.mode != "1":
        has_16_bits = image.tile[0].args[-1] == _WHITE_LEVELS[-1]
        if not has_16_bits:  # Pillow has scaled the declared maximum to the range of the mode.
            white_level = _WHITE_LEVELS[-1]
    elif image.format == "HEIF":
        white_level = _WHITE_LEVELS[-1]
    if has_16_bits and image.mode in ("RGB", "RGBA"):  # Pillow would keep only the high bytes.
        return _decode_with_opencv(path, image.tell()), None
    if getattr(image, "n_frames", 1) > 1:
        image = ImageOps.exif_transpose(image)  # a copy, because later frames are drawn over it
    else:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image), white_level
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), 255


def _decode_with_opencv(path: Path, page_index: int) -> np.ndarray:
    """Return one page as gray or RGB samples of the stored type, in its display orientation."""
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
    page_range = (page_index, page_index + 1)
    is_decoded, pages = cv2.imdecodemulti(np.memmap(path, mode="r"), flags, range=page_range)
    if not is_decoded:
        raise ValueError(f"page {page_index} is corrupt or has an unsupported encoding")
    return pages[0] if pages[0].ndim == 2 else np.ascontiguousarray(pages[0][..., 2::-1])
