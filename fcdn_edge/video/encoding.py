"""Encode the overlay video in H.264 and AAC, into a file that stays playable if the run fails."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.frame import PictureType

from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.types import Size
from fcdn_edge.utils.files import STDOUT_PATH
from fcdn_edge.video.encoders import (
    TIME_BASE,
    SelectEncoder,
    VideoFormat,
    check_overlay_agreement,
    select_cpu_encoder,
)
from fcdn_edge.video.frames import AudioChunk
from fcdn_edge.video.overlay import OverlayRenderer, convert_to_yuv420p
from fcdn_edge.video.packet_decoders import describe_failure
from fcdn_edge.video.pixels import convert_pixel_format
from fcdn_edge.video.provenance import OVERLAY_SOFTWARE_TAG
from fcdn_edge.video.results import Result
from fcdn_edge.video.sinks import Sink

log = logging.getLogger(__name__)

SAMPLE_RATE = 48_000
MAX_AUDIO_DRIFT_SECONDS = 0.05
# MP4 stores the interval between two frames in 31 bits, which is under 5 hours at TIME_BASE.
MAX_PTS_INTERVAL = round(3600 / TIME_BASE)
# The file is fragmented while it is written, so that it is playable if the process is killed.
# Closing it converts it to a regular MP4.
_MP4_OPTIONS = {
    "movflags": "+hybrid_fragmented+frag_keyframe+delay_moov",
    "frag_duration": "500000",
}
FLUSH_OPTIONS = {"flush_packets": "1", "max_interleave_delta": "1000000"}
# Maps a file suffix to the name and the options of its muxer.
MUXERS = {
    ".mp4": ("mp4", _MP4_OPTIONS),
    ".m4v": ("mp4", _MP4_OPTIONS),
    ".mov": ("mov", _MP4_OPTIONS),
    ".mkv": ("matroska", {"cluster_time_limit": "500"}),
    ".ts": ("mpegts", {}),
}


def _letterbox_image(image: np.ndarray, size: Size, width_scale: float) -> np.ndarray:
    """Fit `image`, widened by `width_scale`, into `size` with black borders and no distortion."""
    if Size.from_image(image) == size and width_scale == 1:
        return image
    aspect_ratio = width_scale * image.shape[1] / image.shape[0]
    width = min(size.width, max(1, round(size.height * aspect_ratio)))
    height = min(size.height, max(1, round(size.width / aspect_ratio)))
    left = (size.width - width) // 2
    top = (size.height - height) // 2
    canvas = np.zeros((size.height, size.width, 3), np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    return canvas


class EncodingSink(Sink):
    """Encodes the overlay video, at the size and the pixel aspect ratio of its first frame.

    A subclass provides the container.

    Args:
        label: The name of the destination in messages. It must not contain credentials.
        renderer: Draws the overlay of each result.
        include_audio: Whether the container has an audio stream.
        select_encoder: Selects the video encoder, at the first `write`.
        is_segment: Whether the timestamps count from the first result, instead of from the start
            of the source.

    Attributes:
        encoder_name: The name of the video encoder, or None before the first `write`.
        keyframe_seconds: The interval at which key frames are forced, or None.
    """

    stage = "encode"
    keyframe_seconds: float | None = None

    def __init__(
        self,
        label: str,
        renderer: OverlayRenderer,
        include_audio: bool,
        select_encoder: SelectEncoder = select_cpu_encoder,
        is_segment: bool = False,
    ) -> None:
        self.label = label
        self.renderer = renderer
        self.accepts_audio = include_audio
        self.encoder_name: str | None = None
        self._select_encoder = select_encoder
        self._container: Any = None
        self._is_segment = is_segment
        self._start_time = 0.0
        self._last_pts = -1
        self._keyframe_interval_index = 0
        self._last_frame: av.VideoFrame | None = None
        self._duration_by_pts: dict[int, int] = {}
        self._audio_sample_count = 0
        self._resampler: Any = None
        self._resampler_input_format: tuple[str, str, int] | None = None

    def _create_container(self) -> OutputContainer:
        """Open the destination, at the first `write`."""
        raise NotImplementedError

    def _open_container(self, first_result: Result) -> None:
        if self._is_segment:
            self._start_time = first_result.time
        first_frame = first_result.source_frame
        self._size, self._pixel_aspect_ratio = first_frame.get_geometry()
        host_frame = self._draw_host_overlay(first_result)
        video_format = VideoFormat(
            Size(host_frame.width, host_frame.height),
            Fraction(1 / first_frame.duration).limit_denominator(1001) or Fraction(1),
            self._pixel_aspect_ratio,
        )
        device_frame = self._draw_checked_overlay(first_result, host_frame)
        self._uses_device_overlay = device_frame is not None
        self._encoder, self._pixel_format = self._select_encoder(
            video_format, host_frame, device_frame
        )
        self.encoder_name = self._encoder.name
        self._container = self._create_container()
        video_stream = self._encoder.add_stream(self._container)
        video_stream.time_base = TIME_BASE
        if self._container.format.name in ("mpegts", "hls"):  # These have no tags for streams.
            self._container.metadata["service_provider"] = OVERLAY_SOFTWARE_TAG
        else:
            video_stream.metadata["encoder"] = OVERLAY_SOFTWARE_TAG
        if self.accepts_audio:
            self._audio_stream = self._container.add_stream(
                "aac", SAMPLE_RATE, {"aac_coder": "fast"}, layout="stereo"
            )

    def _draw_checked_overlay(
        self, result: Result, expected_frame: av.VideoFrame
    ) -> av.VideoFrame | None:
        """Return the overlay in device memory, or None unless it agrees with `expected_frame`."""
        try:
            device_frame = result.draw_device_overlay(self.renderer, download=False)
            if device_frame is not None:
                check_overlay_agreement(device_frame, expected_frame, "the GPU's first pixels")
        except Exception as error:  # PyAV's hardware support also raises built-in types.
            log.warning("drawing the overlay on the CPU, because %s", describe_failure(error))
            return None
        return device_frame

    def _draw_overlay(self, result: Result) -> av.VideoFrame:
        """Return the overlay in the encoder's pixel format, unless that is a device format."""
        is_for_device = self._pixel_format == "cuda"
        video_frame = None
        if self._uses_device_overlay and self._has_first_geometry(result):
            video_frame = result.draw_device_overlay(self.renderer, download=not is_for_device)
        if video_frame is None:
            video_frame = self._draw_host_overlay(result)
        if is_for_device:
            return video_frame
        return convert_pixel_format(video_frame, self._pixel_format)

    def _has_first_geometry(self, result: Result) -> bool:
        return result.source_frame.get_geometry() == (self._size, self._pixel_aspect_ratio)

    def _draw_host_overlay(self, result: Result) -> av.VideoFrame:
        if self._has_first_geometry(result) and (planes := result.source_frame.pixels.to_planes()):
            return self.renderer.render_planes(planes, result.unscaled_mask)
        _, pixel_aspect_ratio = result.source_frame.get_geometry()
        width_scale = float(pixel_aspect_ratio / self._pixel_aspect_ratio)
        overlay = self.renderer.render(result.frame, result.mask)
        return convert_to_yuv420p(_letterbox_image(overlay, self._size, width_scale))

    def write(self, result: Result) -> None:
        """Encode the overlay of `result`, letterboxed if its shape differs from the first frame's.

        During a pause of more than two hours, the previous frame is repeated every hour.

        Raises:
            FcdnError: The file cannot be written.
        """
        if self._container is None:
            self._open_container(result)
        pts = max(self._last_pts + 1, round((result.time - self._start_time) / TIME_BASE))
        duration = round(result.source_frame.duration / TIME_BASE)
        while self._last_frame is not None and pts - self._last_pts > 2 * MAX_PTS_INTERVAL:
            self._append_video(self._last_frame, self._last_pts + MAX_PTS_INTERVAL, duration)
        self._last_frame = None  # The next overlay can reuse its memory.
        self._append_video(self._draw_overlay(result), pts, duration)

    def _append_video(self, video_frame: av.VideoFrame, pts: int, duration: int) -> None:
        video_frame.pts = pts
        video_frame.time_base = TIME_BASE
        if self.keyframe_seconds:
            interval_index = pts // round(self.keyframe_seconds / TIME_BASE)
            is_keyframe = interval_index != self._keyframe_interval_index
            video_frame.pict_type = PictureType.I if is_keyframe else PictureType.NONE
            self._keyframe_interval_index = interval_index
        self._last_pts = pts
        self._last_frame = video_frame
        self._duration_by_pts[pts] = duration
        self._encode_video(video_frame)

    def _encode_video(self, video_frame: av.VideoFrame | None) -> None:
        """Encode `video_frame` and mux its packets. If it is None, flush the encoder."""
        with self._translate_ffmpeg_errors():
            for packet in self._encoder.encode(video_frame):
                packet.duration = self._duration_by_pts.pop(packet.pts or 0, 0)
                self._container.mux(packet)

    def write_audio(self, chunk: AudioChunk) -> None:
        """Resample `chunk` and append it to the audio stream.

        If `chunk.time` is more than `MAX_AUDIO_DRIFT_SECONDS` from the end of the stream, a gap is
        filled with silence and an overlapping chunk is discarded, to stay in sync with the video.

        Raises:
            FcdnError: The file cannot be written.
        """
        samples = chunk.samples
        input_format = (samples.format.name, samples.layout.name, samples.sample_rate)
        if input_format != self._resampler_input_format:
            self._resampler = av.AudioResampler("fltp", "stereo", SAMPLE_RATE)
            self._resampler_input_format = input_format
        gap_seconds = chunk.time - self._start_time - self._audio_sample_count / SAMPLE_RATE
        if gap_seconds < -MAX_AUDIO_DRIFT_SECONDS:
            return
        if gap_seconds > MAX_AUDIO_DRIFT_SECONDS:
            self._append_silence(round(gap_seconds * SAMPLE_RATE))
        samples.pts = None
        for audio_frame in self._resampler.resample(samples):
            self._append_audio(audio_frame)

    def _append_silence(self, sample_count: int) -> None:
        for offset in range(0, sample_count, SAMPLE_RATE):
            silence = np.zeros((2, min(SAMPLE_RATE, sample_count - offset)), np.float32)
            self._append_audio(av.AudioFrame.from_ndarray(silence, "fltp", "stereo"))

    def _append_audio(self, audio_frame: av.AudioFrame) -> None:
        audio_frame.sample_rate = SAMPLE_RATE
        audio_frame.time_base = Fraction(1, SAMPLE_RATE)
        audio_frame.pts = self._audio_sample_count
        self._audio_sample_count += audio_frame.samples
        with self._translate_ffmpeg_errors():
            self._container.mux(self._audio_stream.encode(audio_frame))

    def close(self) -> None:
        """Flush the encoders and finalize the file, if it was opened.

        Raises:
            FcdnError: The file cannot be written.
        """
        if self._container is None:
            return
        with self._translate_ffmpeg_errors(), self._container, closing(self._encoder):
            self._encode_video(None)
            if self.accepts_audio:
                self._container.mux(self._audio_stream.encode(None))

    @contextmanager
    def _translate_ffmpeg_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise FcdnError(f"cannot write {self.label}: {error.strerror}") from error


class VideoSink(EncodingSink):
    """Writes the overlay video to a file. See `EncodingSink` for the other arguments.

    Args:
        path: The output file. The first `write` creates or replaces it. `STDOUT_PATH` writes a
            transport stream to standard output.

    Raises:
        InputError: The suffix of `path` is not a key of `MUXERS`, or standard output is the
            destination and is a terminal.
    """

    def __init__(
        self,
        path: Path,
        renderer: OverlayRenderer,
        include_audio: bool,
        select_encoder: SelectEncoder = select_cpu_encoder,
        is_segment: bool = False,
    ) -> None:
        if path == STDOUT_PATH and sys.stdout.isatty():
            raise InputError(
                "cannot write video to standard output, which is a terminal",
                remedy="redirect it to a file or a pipe",
            )
        self._suffix = ".ts" if path == STDOUT_PATH else path.suffix.lower()
        if self._suffix not in MUXERS:
            raise InputError(
                f"cannot write {path}: {path.suffix!r} is not a supported video suffix",
                remedy=f"use one of {', '.join(MUXERS)}, or .m3u8 for HLS",
            )
        super().__init__(str(path), renderer, include_audio, select_encoder, is_segment)
        self.path = path

    def _create_container(self) -> OutputContainer:
        muxer_name, muxer_options = MUXERS[self._suffix]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        url = "pipe:1" if self.path == STDOUT_PATH else f"file:{self.path}"
        return av.open(url, "w", muxer_name, container_options=muxer_options | FLUSH_OPTIONS)
