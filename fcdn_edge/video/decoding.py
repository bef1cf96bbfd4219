"""Decode every readable frame of one container onto a source's timeline."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer

from fcdn_edge.video.containers import find_audio_stream, find_video_stream
from fcdn_edge.video.deinterlacing import deinterlace_frames
from fcdn_edge.video.frames import AudioChunk, Frame, Source
from fcdn_edge.video.packet_decoders import OpenPacketDecoder, PacketDecoder
from fcdn_edge.video.timestamps import (
    MAX_PENDING_AUDIO_FRAMES,
    Timeline,
    TimestampSorter,
    clear_outlier_timestamps,
    derive_pts_from_dts,
)

log = logging.getLogger(__name__)

DEFAULT_FRAME_RATE = 25
READ_TIMEOUT_SECONDS = 10.0  # A source that sends no data for this long counts as disconnected.
# A transport stream can join recordings with unrelated clocks, so a longer gap in one is a
# discontinuity. In any other recording, every gap is a pause.
MAX_TRANSPORT_STREAM_GAP_SECONDS = 3600.0
MAX_FRAME_DURATION_SECONDS = 10.0  # A longer stored duration includes a pause.


class Decoder:
    """An iterable over the frames and audio chunks of a container. It can be iterated once.

    Corrupt or missing data raises no exception. After iteration, `decode_error` describes it.

    Args:
        container: A container from `open_container`.
        start_time: The time of the first frame, in seconds.
        include_audio: Whether to decode the audio stream too.
        video_stream: The stream to decode, or None for the result of `find_video_stream`.
        is_live: Whether frames arrive in real time. If so, no frame is delayed to repair its
            timestamp, and a gap of more than `READ_TIMEOUT_SECONDS` is a discontinuity.
        open_packet_decoder: Opens the decoder of the video packets.

    Attributes:
        frame_interval: The nominal duration of a frame, in seconds.
        timeline: The timeline of the video stream.
        frame_count: The number of video frames decoded so far.
        decode_seconds: The time spent so far on reading and decoding.
        read_error: The exception that stopped the demuxer early, or None.
    """

    def __init__(
        self,
        container: InputContainer,
        start_time: float = 0.0,
        include_audio: bool = False,
        video_stream: av.VideoStream | None = None,
        is_live: bool = False,
        open_packet_decoder: OpenPacketDecoder = PacketDecoder,
    ) -> None:
        video_stream = video_stream or find_video_stream(container)
        assert video_stream is not None
        self.container = container
        self.video_stream = video_stream
        self.audio_stream = find_audio_stream(container) if include_audio else None
        frame_rate = video_stream.average_rate or video_stream.guessed_rate or DEFAULT_FRAME_RATE
        self.frame_interval = float(1 / frame_rate)
        self._is_live = is_live
        self._timestamp_sorter = TimestampSorter()
        max_gap = READ_TIMEOUT_SECONDS if is_live else _get_max_gap_seconds(container)
        self.timeline = Timeline(start_time, max_gap)
        self._audio_timeline = Timeline(start_time, max_gap)
        self.frame_count = 0
        self.decode_seconds = 0.0
        self.read_error: av.FFmpegError | None = None
        self._packet_decoder = open_packet_decoder(video_stream)
        # Where the packets read so far end. These are compared with the container's headers.
        self._end_byte_offset = 0
        self._end_timestamp = 0.0
        self._video_end_timestamp = 0.0

    @property
    def total_frames(self) -> int:
        """The declared number of frames, else an estimate from the duration, else 0."""
        return self.video_stream.frames or round(self._container_seconds / self.frame_interval)

    @property
    def decode_error(self) -> str | None:
        """What could not be decoded, as text that follows the source's name, or None."""
        declared_seconds, read_seconds = self._get_declared_and_read_seconds()
        if declared_seconds - read_seconds > 1.5 * self.frame_interval:
            return (
                f"is truncated: {self.frame_count} frames were readable, {read_seconds:.1f} s of "
                f"{declared_seconds:.1f} s"
            )
        if self.read_error or self._has_partial_matroska_block():
            return f"is truncated: only its first {self.frame_count} frames were readable"
        if corrupt_packet_count := self._packet_decoder.corrupt_packet_count:
            return (
                f"is corrupt or truncated: {self.frame_count} frames were read, and "
                f"{corrupt_packet_count} had errors"
            )
        return None if self.frame_count else "has no readable frame"

    def __iter__(self) -> Generator[Frame | AudioChunk]:
        with closing(self._packet_decoder):
            yield from self._decode_items()

    def _decode_items(self) -> Iterator[Frame | AudioChunk]:
        # Audio cannot be timed until the first video frame has set the timeline's offset.
        pending_audio: list[av.AudioFrame] = []
        start_time = time.perf_counter()
        for av_frame in deinterlace_frames(self._repair_timestamps(self._decode_packets())):
            self.decode_seconds += time.perf_counter() - start_time
            if isinstance(av_frame, av.VideoFrame):
                yield self._create_frame(av_frame)
            else:
                pending_audio = [*pending_audio[-MAX_PENDING_AUDIO_FRAMES:], av_frame]
            while pending_audio and self.frame_count:
                yield self._create_audio_chunk(pending_audio.pop(0))
            start_time = time.perf_counter()

    def _repair_timestamps(self, av_frames: Iterator[Any]) -> Iterator[Any]:
        if self._is_live:
            return av_frames
        if self.container.format.name == "avi":
            av_frames = derive_pts_from_dts(av_frames)
        else:
            av_frames = self._timestamp_sorter.sort_timestamps(av_frames)
        for stream in filter(None, (self.video_stream, self.audio_stream)):
            av_frames = clear_outlier_timestamps(av_frames, stream)
        return av_frames

    def _read_packets(self) -> Iterator[av.Packet[Any]]:
        """Yield packets, retrying on EAGAIN, which a macOS camera returns instead of blocking."""
        last_packet_time = time.monotonic()
        while True:
            try:
                for packet in self.container.demux():
                    yield packet
                    last_packet_time = time.monotonic()
                return
            except av.BlockingIOError:
                if time.monotonic() - last_packet_time > READ_TIMEOUT_SECONDS:
                    raise
                time.sleep(0.002)

    def _read_selected_packets(self) -> Iterator[av.Packet[Any]]:
        """Yield every readable packet of the video and the audio stream."""
        try:
            for packet in self._read_packets():
                if not packet.size:
                    continue
                self._update_read_position(packet)
                if packet.stream in (self.video_stream, self.audio_stream):
                    yield packet
        except av.FFmpegError as error:
            self.read_error = error
        except IndexError:  # PyAV's final flush raises this if a stream starts in mid-file.
            pass

    def _delay_audio(self, packets: Iterable[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
        """Yield `packets`, with the audio delayed as much as the decoder delays the video."""
        video_count = 0
        pending_audio: deque[tuple[int, av.Packet[Any]]] = deque()  # each with its `video_count`
        for packet in packets:
            if packet.stream is self.video_stream:
                video_count += 1
                yield packet
            else:
                pending_audio.append((video_count, packet))
            decoded_count = video_count - self._packet_decoder.delay_packet_count
            while pending_audio and (
                pending_audio[0][0] <= decoded_count
                or len(pending_audio) > MAX_PENDING_AUDIO_FRAMES
            ):
                yield pending_audio.popleft()[1]
        yield from (packet for _, packet in pending_audio)

    def _decode_packets(self) -> Iterator[Any]:
        """Yield the PyAV frames of every readable packet, and then flush the decoders."""
        for packet in self._delay_audio(self._read_selected_packets()):
            yield from self._decode_packet(packet.stream, packet)
        for stream in filter(None, (self.video_stream, self.audio_stream)):
            yield from self._decode_packet(stream, None)

    def _update_read_position(self, packet: av.Packet[Any]) -> None:
        if not packet.time_base:
            return
        start_ticks = packet.dts if packet.pts is None else packet.pts
        end_timestamp = float(((start_ticks or 0) + (packet.duration or 0)) * packet.time_base)
        self._end_timestamp = max(self._end_timestamp, end_timestamp)
        self._end_byte_offset = max(self._end_byte_offset, (packet.pos or 0) + packet.size)
        if packet.stream is self.video_stream:
            self._video_end_timestamp = max(self._video_end_timestamp, end_timestamp)
            has_b_frames = bool(self.video_stream.codec_context.has_b_frames)
            self._timestamp_sorter.observe_packet(packet, has_b_frames)

    def _decode_packet(self, stream: Any, packet: av.Packet[Any] | None) -> Iterable[Any]:
        """Return the frames of `packet`, or flush the decoder of `stream` if it is None."""
        if stream is self.video_stream:
            return self._packet_decoder.decode(packet)
        try:
            return list(stream.decode(packet))
        except av.FFmpegError:
            return []

    def _create_frame(self, video_frame: av.VideoFrame) -> Frame:
        time_base = self.video_stream.time_base or Fraction(0)
        duration = float(video_frame.duration * time_base) or self.frame_interval
        if duration > max(MAX_FRAME_DURATION_SECONDS, 4 * self.frame_interval):
            duration = float(1 / (self.video_stream.guessed_rate or DEFAULT_FRAME_RATE))
        timestamp = None if video_frame.pts is None else float(video_frame.pts * time_base)
        self.frame_count += 1
        ratio = self.video_stream.sample_aspect_ratio or Fraction(1)
        pixels = self._packet_decoder.create_pixels(video_frame)
        return Frame(
            pixels,
            self.timeline.map_timestamp(timestamp, duration),
            duration,
            pixel_aspect_ratio=Fraction(ratio.numerator, ratio.denominator)
            * pixels.pixel_aspect_scale,
        )

    def _create_audio_chunk(self, samples: av.AudioFrame) -> AudioChunk:
        time_base = self.audio_stream and self.audio_stream.time_base
        timestamp = None if samples.pts is None or not time_base else float(samples.pts * time_base)
        duration = samples.samples / samples.sample_rate
        chunk_time = self._audio_timeline.map_timestamp(timestamp, duration)
        is_same_segment = self._audio_timeline.segment_count == self.timeline.segment_count
        if timestamp is not None and is_same_segment:  # A shared offset keeps the streams in sync.
            chunk_time = self._audio_timeline.realign_last_frame(timestamp, self.timeline.offset)
        return AudioChunk(samples, chunk_time)

    @property
    def _container_seconds(self) -> float:
        return (self.container.duration or 0) / av.time_base

    def _get_declared_and_read_seconds(self) -> tuple[float, float]:
        """Return the duration in the headers (0 if it is unreliable) and the duration read."""
        format_name = self.container.format.name
        stream = self.video_stream
        if "mp4" in format_name or format_name == "avi":
            time_base = stream.time_base or Fraction(0)
            declared_ticks = stream.frames if format_name == "avi" else stream.duration or 0
            start_timestamp = float((stream.start_time or 0) * time_base)
            return float(declared_ticks * time_base), self._video_end_timestamp - start_timestamp
        if format_name.startswith("matroska"):  # Its declared duration includes codec delays.
            return self._container_seconds - 0.1, self._end_timestamp
        return 0.0, self._end_timestamp  # FFmpeg only estimates the duration of other formats.

    def _has_partial_matroska_block(self) -> bool:
        """Return whether a Matroska file without a duration has data after its last packet."""
        container = self.container
        if not container.format.name.startswith("matroska") or container.duration is not None:
            return False
        return (container.size or 0) - self._end_byte_offset > 64


def _get_max_gap_seconds(container: InputContainer) -> float:
    """Return the longest gap between the frames of a recording that is a pause."""
    is_transport_stream = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    return MAX_TRANSPORT_STREAM_GAP_SECONDS if is_transport_stream else math.inf


def read_recording(source: Source, decoder: Decoder, label: object) -> Iterator[Frame | AudioChunk]:
    """Yield the frames and audio chunks of `decoder`, and update the statistics of `source`.

    The decoding time is added to `source.decode_seconds`. If the recording is truncated or
    corrupt, a message that starts with `label` is appended to `source.problems`. Discontinuities
    in its timestamps are logged.
    """
    previous_seconds = source.decode_seconds
    for item in decoder:
        source.decode_seconds = previous_seconds + decoder.decode_seconds
        yield item
    if decoder.timeline.segment_count > 1:
        log.info(
            "%s: the timestamps restart %d time(s); each part is timed from the end of the last",
            label,
            decoder.timeline.segment_count - 1,
        )
    if decoder.decode_error:
        source.problems.append(f"{label} {decoder.decode_error}")
