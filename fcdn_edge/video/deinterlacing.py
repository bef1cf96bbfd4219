"""Deinterlace decoded video frames that are flagged as interlaced."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import av
from av.filter import Graph

from fcdn_edge.video.color import complete_color_tags, select_color_matrix

MIN_SIDE_PIXELS = 16  # bwdif rejects a frame whose chroma planes have too few rows or columns.


def deinterlace_frames(av_frames: Iterable[Any]) -> Iterator[Any]:
    """Yield `av_frames`, with each interlaced frame replaced by its first field at full height.

    From the first interlaced frame on, video is delayed by one frame, because the filter also
    interpolates from the next frame. Audio frames pass through, and timestamps are unchanged.
    """
    deinterlacer: _Deinterlacer | None = None
    for av_frame in av_frames:
        if not isinstance(av_frame, av.VideoFrame):
            yield av_frame
            continue
        if deinterlacer and deinterlacer.buffer_arguments != _format_buffer_arguments(av_frame):
            yield from deinterlacer.filter_frame(None)
            deinterlacer = None
        if not deinterlacer and _can_deinterlace(av_frame):
            deinterlacer = _Deinterlacer(_format_buffer_arguments(av_frame))
        yield from deinterlacer.filter_frame(av_frame) if deinterlacer else [av_frame]
    if deinterlacer:
        yield from deinterlacer.filter_frame(None)


def _can_deinterlace(frame: av.VideoFrame) -> bool:
    return bool(frame.interlaced_frame) and min(frame.width, frame.height) >= MIN_SIDE_PIXELS


def _format_buffer_arguments(frame: av.VideoFrame) -> str:
    """Return the arguments of a `buffer` filter that accepts `frame`. Its time base is unused."""
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1:"
        f"colorspace={select_color_matrix(frame)}:range={frame.color_range}"
    )


class _Deinterlacer:
    """FFmpeg's `bwdif` filter, for frames of the size and format in `buffer_arguments`."""

    def __init__(self, buffer_arguments: str) -> None:
        self.buffer_arguments = buffer_arguments
        self._pending_timing: deque[tuple[int | None, int]] = deque()
        self._graph = Graph()
        self._graph.threads = 1
        self._graph.link_nodes(
            self._graph.add("buffer", buffer_arguments),
            self._graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            self._graph.add("buffersink"),
        ).configure()

    def filter_frame(self, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
        """Push `frame`, or flush if it is None, and yield the frames that are ready."""
        if frame is not None:
            complete_color_tags(frame)
            self._pending_timing.append((frame.pts, frame.duration))
        self._graph.vpush(frame)
        while True:
            try:
                output_frame = self._graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                return
            # bwdif rescales both values to another time base.
            output_frame.pts, output_frame.duration = self._pending_timing.popleft()
            yield output_frame
