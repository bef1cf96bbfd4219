"""Repair the timestamps of decoded frames, and map them to a source's timeline."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import av

MAX_REORDER_FRAMES = 16  # The longest run of B-frames that x264 and x265 write.
MAX_PENDING_AUDIO_FRAMES = 500
MIN_OUTLIER_SECONDS = 1.0  # A larger step between timestamps must be confirmed by the next one.
MAX_JITTER_FRAMES = 1.5  # A step backward of up to this many durations is not a discontinuity.
MIN_TIME_STEP_SECONDS = 0.001


class Timeline:
    """Maps the timestamps of a stream to increasing times without discontinuities.

    Args:
        start_time: The time of the first frame, in seconds.
        max_gap_seconds: The longest gap between frames that is preserved. A gap of up to four
            frame durations is always preserved.

    Attributes:
        end_time: The time at which the most recent frame ends.
        offset: The number of seconds currently added to each timestamp.
        segment_count: The number of continuous runs of timestamps so far.
    """

    def __init__(self, start_time: float, max_gap_seconds: float) -> None:
        self.max_gap_seconds = max_gap_seconds
        self.end_time = start_time
        self.offset = 0.0
        self.segment_count = 0
        self._last_time = start_time
        self._has_advanced = False  # This stays false if every frame has the same timestamp.

    def map_timestamp(self, timestamp: float | None, duration: float) -> float:
        """Append a frame of `duration` seconds, and return its time.

        A frame without a `timestamp`, or after a discontinuity, starts at `end_time`. A repeated
        `timestamp` starts just after the previous frame, and does not delay the later frames.
        """
        frame_time = self.end_time if timestamp is None else timestamp + self.offset
        step = frame_time - self._last_time
        max_time = self.end_time + max(self.max_gap_seconds, 4 * duration)
        is_in_order = step > MIN_TIME_STEP_SECONDS / 1000  # This allows for rounding errors.
        if self.segment_count and is_in_order and frame_time <= max_time:
            self._has_advanced = True
        elif self._has_advanced and not is_in_order and -step <= MAX_JITTER_FRAMES * duration:
            frame_time = self._last_time + min(MIN_TIME_STEP_SECONDS, duration / 2)
        else:
            self.offset = self.offset + self.end_time - frame_time
            self.segment_count += 1
            self._has_advanced = False
            frame_time = self.end_time
        self._last_time = frame_time
        self.end_time = frame_time + duration
        return frame_time

    def realign_last_frame(self, timestamp: float, offset: float) -> float:
        """Adopt `offset`, move the most recent frame to `timestamp + offset`, and return that."""
        frame_time = timestamp + offset
        self.end_time = frame_time + self.end_time - self._last_time
        self._last_time = frame_time
        self.offset = offset
        return frame_time


def derive_pts_from_dts(av_frames: Iterable[Any]) -> Iterator[Any]:
    """Yield the `av_frames` of an AVI, which stores no `pts`, with each video frame's `pts` set.

    A frame's `dts` is that of the packet at which the decoder output it. The decoder's initial
    delay is subtracted, which keeps the audio in sync.
    """
    delay_ticks = None
    for av_frame in av_frames:
        if isinstance(av_frame, av.VideoFrame):
            dts = av_frame.dts  # This is None for the frames that the final flush outputs.
            if delay_ticks is None:
                delay_ticks = 0 if dts is None or av_frame.pts is None else dts - av_frame.pts
            av_frame.pts = None if dts is None else dts - delay_ticks
        yield av_frame


class TimestampSorter:
    """Restores presentation timestamps that were stored in decoding order.

    Remuxing an AVI or a raw stream produces such a file. The decoder outputs its B-frames in the
    right order, but with permuted timestamps. Its packets have timestamps that only increase.
    """

    def __init__(self) -> None:
        self._last_packet_pts: int | None = None
        self._are_packets_ascending = True
        self._has_b_frames = False

    def observe_packet(self, packet: av.Packet[Any], has_b_frames: bool) -> None:
        """Record a video `packet`, and whether its decoder reorders frames."""
        last_pts = self._last_packet_pts
        if packet.pts is None or (last_pts is not None and packet.pts < last_pts):
            self._are_packets_ascending = False
        self._last_packet_pts = packet.pts
        self._has_b_frames = has_b_frames

    def sort_timestamps(self, av_frames: Iterable[Any]) -> Iterator[Any]:
        """Yield `av_frames` in order. Only a stream that may need sorting is buffered."""
        pending_frames: deque[Any] = deque()
        pending_video: deque[av.VideoFrame] = deque()
        for av_frame in av_frames:
            is_sorting = self._has_b_frames and self._are_packets_ascending
            while pending_frames and (
                not is_sorting
                or len(pending_video) > MAX_REORDER_FRAMES
                or len(pending_frames) - len(pending_video) > MAX_PENDING_AUDIO_FRAMES
            ):
                yield _pop_frame(pending_frames, pending_video)
            if not is_sorting:
                yield av_frame
                continue
            pending_frames.append(av_frame)
            if isinstance(av_frame, av.VideoFrame) and av_frame.pts is not None:
                pending_video.append(av_frame)
        while pending_frames:
            yield _pop_frame(pending_frames, pending_video)


def _pop_frame(pending_frames: deque[Any], pending_video: deque[Any]) -> Any:
    """Remove and return the first pending frame. A video frame takes the lowest timestamp."""
    av_frame = pending_frames.popleft()
    if pending_video and av_frame is pending_video[0]:
        earliest = min(pending_video, key=lambda frame: frame.pts)
        av_frame.pts, earliest.pts = earliest.pts, av_frame.pts
        av_frame.duration, earliest.duration = earliest.duration, av_frame.duration
        pending_video.popleft()
    return av_frame


def clear_outlier_timestamps(av_frames: Iterable[Any], stream: Any) -> Iterator[Any]:
    """Yield `av_frames`, with `pts` set to None where a single frame of `stream` has a corrupt one.

    A frame after a step of more than `MIN_OUTLIER_SECONDS` is held until the next frame of `stream`
    shows whether the timestamps continue from it or from its predecessor.
    """
    frame_type = av.VideoFrame if stream.type == "video" else av.AudioFrame
    max_step = int(MIN_OUTLIER_SECONDS / (stream.time_base or 1))
    last_pts: int | None = None
    held_frame: Any = None
    for av_frame in av_frames:
        if not isinstance(av_frame, frame_type):
            yield av_frame
            continue
        pts = av_frame.pts
        if held_frame is not None and last_pts is not None:
            if pts is not None and 0 < pts - last_pts < abs(pts - held_frame.pts):
                held_frame.pts = None
            else:
                last_pts = held_frame.pts
            yield held_frame
            held_frame = None
        if pts is not None and last_pts is not None and abs(pts - last_pts) > max_step:
            held_frame = av_frame
        else:
            last_pts = pts
            yield av_frame
    if held_frame is not None:
        yield held_frame
