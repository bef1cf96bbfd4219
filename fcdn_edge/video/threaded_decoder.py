"""Decode several frames of a recording at once, without losing any frame before damage."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import av

from fcdn_edge.video.containers import SIZE_LIMIT_OPTIONS
from fcdn_edge.video.packet_decoders import (
    MAX_RETAINED_PACKETS,
    PacketDecoder,
    copy_codec_parameters,
    is_random_access_point,
)
from fcdn_edge.video.pixels import DecodedPixelBuffer, Orientation, read_orientation

CODEC_NAMES = ("h264", "hevc", "vp9")  # AV1's decoder has its own threads.
MAX_THREADS = 8  # Each thread holds a frame.


class ThreadedDecoder(PacketDecoder):
    """Uses FFmpeg's frame threads from the first key frame on, while the stream is intact.

    If one of the frames in flight fails while PyAV flushes, the others are lost, possibly without
    an exception. The threads therefore have their own context, and the packets since the last key
    frame are retained. After an error or a missing frame, the stream's context decodes them again
    and continues, so a damaged recording has the same frames and errors as with `PacketDecoder`.
    """

    def __init__(self, stream: av.VideoStream, thread_count: int) -> None:
        super().__init__(stream)
        self._thread_count = thread_count
        self._threaded_context: Any = None
        self._is_retaining = True  # false once threads are ruled out
        self._orientation: Orientation | None = None  # The threads' frames lack the container's.
        self._retained_packets: deque[av.Packet[Any]] = deque()
        self._output_pts: Counter[int | None] = Counter()  # of the retained packets' frames
        self._skipped_pts: Counter[int | None] = Counter()  # those that a replay has yet to repeat

    def decode(self, packet: av.Packet[Any] | None) -> Iterator[av.VideoFrame]:
        if self._is_retaining and packet is not None:
            self._retained_packets.append(packet)
            # Timestamps identify the frames that were output, and a raw stream has none.
            if packet.pts is None or len(self._retained_packets) > MAX_RETAINED_PACKETS:
                self._is_retaining = False
        if self._threaded_context:
            yield from self._decode_with_threads([packet])
            return
        video_frames = list(super().decode(packet))
        yield from self._select_new_frames(video_frames)
        if (
            self._is_retaining
            and packet is not None
            and any(map(is_random_access_point, video_frames))
        ):
            self._orientation = read_orientation(video_frames[-1])
            self._open_threaded_context()
            yield from self._decode_with_threads(self._start_replay())

    def _open_threaded_context(self) -> None:
        context: Any = av.CodecContext.create(self.stream.codec_context.name, "r")
        copy_codec_parameters(self.stream.codec_context, context)
        # With frame threads, H.264 can output a frame before it has flagged it as corrupt.
        context.options = SIZE_LIMIT_OPTIONS | {"err_detect": "explode"}
        context.thread_type = "AUTO"
        context.thread_count = self._thread_count
        self._threaded_context = context
        self.delay_packet_count = self._thread_count - 1

    def _start_replay(self) -> list[av.Packet[Any] | None]:
        """Return the retained packets, whose frames are skipped if they were already output."""
        self.stream.codec_context.flush_buffers()
        self._skipped_pts = self._output_pts.copy()
        return list(self._retained_packets)

    def _decode_with_threads(self, packets: list[av.Packet[Any] | None]) -> Iterator[av.VideoFrame]:
        """Yield the frames of `packets`, which are retained, or flush if they are [None]."""
        flush = [None] if packets[-1] is None else []
        for packet in packets:
            try:
                video_frames = self._threaded_context.decode(packet)
            except av.FFmpegError:
                break
            if any(video_frame.is_corrupt for video_frame in video_frames):
                break
            yield from self._select_new_frames(video_frames)
        else:
            if self._is_retaining and not (flush and self._has_missing_frame()):
                return
        self.close()
        self._is_retaining = False
        for packet in [*self._start_replay(), *flush]:
            yield from self._select_new_frames(super().decode(packet))
        self._retained_packets.clear()

    def _select_new_frames(self, video_frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        for video_frame in video_frames:
            if self._skipped_pts[video_frame.pts]:
                self._skipped_pts[video_frame.pts] -= 1
                continue
            if self._is_retaining or self._threaded_context:
                self._record_output(video_frame)
            yield video_frame

    def _record_output(self, video_frame: av.VideoFrame) -> None:
        self._output_pts[video_frame.pts] += 1
        if not is_random_access_point(video_frame):
            return
        packets = self._retained_packets
        is_source = [item.is_keyframe and item.pts == video_frame.pts for item in packets]
        if True in is_source:
            self._output_pts -= Counter(packets.popleft().pts for _ in range(is_source.index(True)))

    def _has_missing_frame(self) -> bool:
        expected_pts = Counter(item.pts for item in self._retained_packets if not item.is_discard)
        return bool(expected_pts - self._output_pts)

    def create_pixels(self, video_frame: av.VideoFrame) -> DecodedPixelBuffer:
        return DecodedPixelBuffer(video_frame, self._orientation)

    def close(self) -> None:
        if self._threaded_context:  # Its destructor would wait for the threads with the GIL held.
            self._threaded_context.flush_buffers()
        self._threaded_context = None
        self.delay_packet_count = 0


def open_cpu_decoder(stream: av.VideoStream, max_frame_threads: int) -> PacketDecoder:
    """Return the CPU decoder for `stream`. Each frame thread after the first delays the frames."""
    if stream.codec_context.name in CODEC_NAMES and max_frame_threads > 1:
        return ThreadedDecoder(stream, min(max_frame_threads, MAX_THREADS))
    return PacketDecoder(stream)
