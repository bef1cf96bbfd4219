"""The H.264 encoders of the overlay, and the check that selects a hardware encoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import av
import cv2
import numpy as np
from av.container import OutputContainer

from fcdn_edge.errors import FcdnError
from fcdn_edge.types import Size
from fcdn_edge.video.color import RANGE_LIMITED
from fcdn_edge.video.overlay import OVERLAY_MATRIX
from fcdn_edge.video.packet_decoders import check_agreement
from fcdn_edge.video.pixels import convert_pixel_format
from fcdn_edge.video.planes import view_planes

# This divides the frame durations at 24, 25, 30 and 60 frames/s and at their NTSC variants.
TIME_BASE = Fraction(1, 120_000)
ENCODER_OPTIONS = {
    "h264_nvenc": {"preset": "p3", "cq": "25", "delay": "0", "forced-idr": "1"},
    "h264_videotoolbox": {"flags": "+qscale", "global_quality": str(60 * 118)},  # ffmpeg's -q:v 60
    "libx264": {
        "preset": "ultrafast",
        "crf": "25",
        "coder": "cabac",
        # Without force-cfr, x264 holds each frame until the next one. Timestamps are unaffected.
        "x264-params": "deblock=1:force-cfr=1",
    },
}
_CHECK_BLOCK_SIDE = 8  # Averaging over such blocks removes most of the quantization noise.


class VideoFormat(NamedTuple):
    """The properties of an encoded stream. Both sides of `size` are even."""

    size: Size
    frame_rate: Fraction
    pixel_aspect_ratio: Fraction


class VideoEncoder(Protocol):
    """An H.264 encoder without B-frames. `name` identifies it in the run summary."""

    name: str

    def add_stream(self, container: OutputContainer) -> av.VideoStream:
        """Add the stream for the packets to `container`. Without this call, they are Annex B."""

    def encode(self, frame: av.VideoFrame | None) -> list[av.Packet[Any]]:
        """Return the packets that `frame` completes, or flush if it is None."""

    def close(self) -> None:
        """Release the encoder, and discard the frames that it has not output."""


class EncoderChoice(NamedTuple):
    """An unused `encoder`, and the pixel format of its input: "yuv420p", "nv12" or "cuda"."""

    encoder: VideoEncoder
    pixel_format: str


# Returns the encoder for a format, given the first overlay in host memory and, if the overlay is
# drawn on the device, the same frame in device memory.
SelectEncoder = Callable[[VideoFormat, av.VideoFrame, "av.VideoFrame | None"], EncoderChoice]


class FfmpegEncoder:
    """FFmpeg's encoder `name`, a key of `ENCODER_OPTIONS`, for input in `pixel_format`.

    PyAV converts frames of another format. If `pixel_format` is "cuda", the first frame must be in
    device memory, and PyAV uploads later frames that are not.
    """

    def __init__(self, name: str, video_format: VideoFormat, pixel_format: str) -> None:
        self.name = name
        self._video_format = video_format
        self._pixel_format = pixel_format
        self._encoder: Any = None  # a stream or a codec context

    def add_stream(self, container: OutputContainer) -> av.VideoStream:
        """Add the stream for the packets to `container`, and return it."""
        stream: Any = container.add_stream(self.name, self._video_format.frame_rate)
        self._configure_context(stream.codec_context)
        self._encoder = stream
        return stream

    def _configure_context(self, context: Any) -> None:
        context.width, context.height = self._video_format.size
        context.options = dict(ENCODER_OPTIONS[self.name])
        context.pix_fmt = self._pixel_format
        context.time_base = TIME_BASE
        context.framerate = self._video_format.frame_rate
        context.sample_aspect_ratio = self._video_format.pixel_aspect_ratio
        context.gop_size = 60
        context.max_b_frames = 0
        context.bit_rate = 0
        context.colorspace = OVERLAY_MATRIX
        context.color_range = RANGE_LIMITED
        context.color_primaries = 1  # AVCOL_PRI_BT709
        context.color_trc = 1  # AVCOL_TRC_BT709

    def encode(self, frame: av.VideoFrame | None) -> list[av.Packet[Any]]:
        """Return the packets that `frame` completes, or flush if it is None."""
        if self._encoder is None:
            self._encoder = av.CodecContext.create(self.name, "w")
            self._configure_context(self._encoder)
        return list(self._encoder.encode(frame))

    def close(self) -> None:
        """Drop the reference to the codec context, which frees it unless a container has it."""
        self._encoder = None


def select_cpu_encoder(
    video_format: VideoFormat, host_frame: av.VideoFrame, device_frame: av.VideoFrame | None
) -> EncoderChoice:
    """Return x264, with the pixel format in which the overlay is drawn. See `SelectEncoder`."""
    pixel_format = "yuv420p" if device_frame is None else "nv12"
    return EncoderChoice(FfmpegEncoder("libx264", video_format, pixel_format), pixel_format)


def check_encoder(
    encoder: VideoEncoder, frames: Sequence[av.VideoFrame], expected_frame: av.VideoFrame
) -> None:
    """Encode `frames`, which all show `expected_frame`, decode them on the CPU and close `encoder`.

    Raises:
        FcdnError: A frame is missing or differs from `expected_frame`, or the encoder failed.
        av.FFmpegError: The encoder failed, or its output is invalid.
    """
    packets = []
    expected_pts = [round(index / 25 / TIME_BASE) for index in range(len(frames))]
    with closing(encoder):
        for frame, pts in zip(frames, expected_pts, strict=True):
            frame.pts = pts
            frame.time_base = TIME_BASE
            packets += encoder.encode(frame)
        packets += encoder.encode(None)
    decoder = av.CodecContext.create("h264", "r")
    decoded_frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    if [frame.pts for frame in decoded_frames] != expected_pts:
        raise FcdnError("its first frames are missing or have wrong timestamps")
    for frame in decoded_frames:
        check_overlay_agreement(frame, expected_frame, "its first frames")


def check_overlay_agreement(actual: av.VideoFrame, expected: av.VideoFrame, label: str) -> None:
    """Raise FcdnError, naming `label`, unless the two YUV 4:2:0 frames show the same picture."""
    for planes in zip(_reduce_planes(actual), _reduce_planes(expected), strict=True):
        check_agreement(*planes, label)


def _reduce_planes(video_frame: av.VideoFrame) -> list[np.ndarray]:
    """Return the block averages of the Y, U and V planes."""
    averages = []
    for samples in view_planes(convert_pixel_format(video_frame, "yuv420p")):
        size = [-(-side // _CHECK_BLOCK_SIDE) for side in Size.from_image(samples)]
        averages.append(cv2.resize(samples, size, interpolation=cv2.INTER_AREA))
    return averages
