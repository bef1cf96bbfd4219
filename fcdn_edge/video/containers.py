"""Open and validate input containers, and find their video and audio streams."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from packaging.version import Version
from PIL import Image

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import MAX_FRAME_SIZE, check_frame_size
from fcdn_edge.types import Size

SIZE_LIMIT_OPTIONS: dict[str, Any] = {
    "max_pixels": str((MAX_FRAME_SIZE.width + 64) * (MAX_FRAME_SIZE.height + 64))
}
# FFmpeg takes an HLS playlist without an end tag for a live one: by default it would skip to the
# last three segments, and then reload the playlist 1000 times.
_FILE_OPTIONS = {"pattern_type": "none", "live_start_index": "0", "m3u8_hold_counters": "3"}
HEIF_BRANDS = frozenset({"mif1", "avif", "avis", "heic", "heix"})  # images in an MP4 container
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would render these as ANSI art.
# By default, PyAV before 19 rejects tags that are not UTF-8. PyAV 19 does not support Python 3.10.
_METADATA_ARGUMENTS = {"metadata_errors": "replace"} if Version(av.__version__).major < 19 else {}
_JPEG_BOUNDARY_PATTERN = re.compile(rb"\xff\xd9\x00*(?=\xff\xd8)")  # end of image, padding, start
_MAX_MOTION_JPEG_FRAME_BYTES = 2 << 20


class StreamIndexError(InputError):
    """A video has no stream at the requested index."""


def open_container(
    source: Any, label: object, video_stream: int = 0, **open_arguments: Any
) -> InputContainer:
    """Open `source`, and check that it has a video stream that can be decoded.

    Args:
        source: An FFmpeg URL, a device name, or an object with a `read` method.
        label: The name of the source in error messages. It must not contain credentials.
        video_stream: The index of the stream to check, among `list_video_streams`.
        **open_arguments: Keyword arguments for `av.open`.

    Raises:
        av.FFmpegError: FFmpeg cannot open the source.
        InputError: The source has no such stream, or its codec or frame size is not supported.
    """
    options = SIZE_LIMIT_OPTIONS | open_arguments.get("options", {})
    open_arguments.update(_METADATA_ARGUMENTS, options=options)
    container = av.open(source, "r", **open_arguments)
    try:
        streams = list_video_streams(container)
        if not streams or container.format.name in _TEXT_FORMATS:
            raise InputError(f"{label} has no video stream")
        if not 0 <= video_stream < len(streams):
            raise StreamIndexError(
                f"{label} has no video stream {video_stream}: it has {len(streams)}, "
                "numbered from 0"
            )
        stream = streams[video_stream]
        if stream.codec_context is None:
            raise InputError(
                f"{label} uses a video codec that FFmpeg cannot decode",
                remedy="convert it to a common codec such as H.264",
            )
        check_frame_size(Size(stream.codec_context.width, stream.codec_context.height), label)
        stream.codec_context.options = SIZE_LIMIT_OPTIONS
    except InputError:
        container.close()
        raise
    return container


def open_video_file(path: Path, video_stream: int = 0) -> InputContainer:
    """Open the video file at `path`, and check its stream at index `video_stream`.

    The caller closes the returned container.

    Raises:
        InputError: The file is empty, is an MP4 without an index, or is not a supported video.
    """
    try:
        # The "file:" prefix keeps FFmpeg from parsing a name such as "12:30.mp4" as a URL.
        # By its suffix, FFmpeg would read Motion JPEG as one image.
        format_name = "mjpeg" if is_misnamed_motion_jpeg(path) else None
        return open_container(
            f"file:{path}", path, video_stream, format=format_name, options=_FILE_OPTIONS
        )
    except av.FFmpegError as error:
        with path.open("rb") as file:
            header = file.read(12)
        if not header:
            raise InputError(f"{path} is empty") from error
        if header[4:8] == b"ftyp" and header[8:].decode("latin-1") not in HEIF_BRANDS:
            raise InputError(
                f"{path} is incomplete: the recording stopped before its index was written",
                remedy="a repair tool such as untrunc can rebuild the index, given a complete "
                "clip from the same camera",
            ) from error
        raise InputError(f"{path} is not a readable video") from error


def is_misnamed_motion_jpeg(path: Path) -> bool:
    """Return whether `path` has a JPEG suffix, but starts with two JPEG images of one size.

    A photo whose metadata can declare appended images, such as a gain map, is a still.
    """
    if path.suffix.lower() not in (".jpg", ".jpeg") or not path.is_file():
        return False
    with suppress(OSError, Image.DecompressionBombError), path.open("rb") as file:
        first_image = Image.open(file, formats=["JPEG"])
        if {"mp", "xmp"} & first_image.info.keys():
            return False
        data = file.read(_MAX_MOTION_JPEG_FRAME_BYTES)
        if boundary := _JPEG_BOUNDARY_PATTERN.search(data):
            second_image = Image.open(io.BytesIO(data[boundary.end() :]), formats=["JPEG"])
            return second_image.size == first_image.size
    return False


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams that are not cover art, thumbnails or the tiles of an image."""
    excluded = av.stream.Disposition.attached_pic | av.stream.Disposition.dependent
    streams = container.streams.video
    return [stream for stream in streams if not stream.disposition & excluded]


def find_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the first of `list_video_streams`, or None."""
    return next(iter(list_video_streams(container)), None)


def find_audio_stream(container: InputContainer) -> av.AudioStream | None:
    """Return the first audio stream that FFmpeg can decode, or None."""
    streams = container.streams.audio
    return next((stream for stream in streams if stream.codec_context is not None), None)
