"""List the training frames of unlabeled images and videos."""

from __future__ import annotations

import logging
import math
from pathlib import Path

from PIL import Image

from fcdn_edge.errors import InputError
from fcdn_edge.model.input_size import select_input_size
from fcdn_edge.types import Size
from fcdn_edge.utils.cache import get_cache_path
from fcdn_edge.utils.files import write_atomically
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.video.file_source import FileSource
from fcdn_edge.video.media_files import MediaKind, probe_file, scan_directory

logger = logging.getLogger(__name__)

VIDEO_FRAME_STRIDE = 30  # Frames that are closer together are nearly identical.
JPEG_QUALITY = 95


def list_unlabeled_frames(source: Path, base_size: Size) -> list[Path]:
    """Return the path of an image for each training frame of `source`.

    Args:
        source: A video, an image, or a directory of them. Every VIDEO_FRAME_STRIDE-th frame of a
            video is extracted into the cache once.
        base_size: The network's base size. Extracted frames have its area.

    Raises:
        InputError: A file is unreadable, or `source` has no frames.
    """
    if source.is_dir():
        media_files, problems = scan_directory(source, stream_index=0)
    else:
        media_files, problems = [probe_file(source, stream_index=0)], []
    if problems:
        raise InputError(problems[0], remedy=f"remove the file from {source}")
    paths: list[Path] = []
    for file in create_progress_bar("Reading the footage", media_files, unit=" files"):
        is_still = file.kind is MediaKind.STILL and not file.uses_ffmpeg
        paths += [file.path] if is_still else _extract_frames(file.path, base_size)
    logger.info("%s has no labels: using %d of its frames", source, len(paths))
    return paths


def _extract_frames(video_path: Path, base_size: Size) -> list[Path]:
    """Return the cached JPEG files of the video's frames, and write them if one is missing."""
    video = FileSource([video_path])
    frame_count = math.ceil(video.count_frames() / VIDEO_FRAME_STRIDE)
    status = video_path.stat()
    key = (video_path.resolve(), status.st_size, status.st_mtime_ns, base_size, frame_count)
    directory = get_cache_path("footage", repr(key).encode())
    paths = [directory / f"{index:06d}.jpg" for index in range(frame_count)]
    if not all(path.exists() for path in paths):
        for path, frame in zip(paths, video.sample_frames(frame_count), strict=True):
            size = select_input_size(base_size, *frame.get_geometry())
            image = Image.fromarray(frame.resize_to_rgb(size))
            with write_atomically(path, durable=False) as destination:
                image.save(destination, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return paths
