"""The tables of hardware decoders and encoders, and their selection for one run."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import av
import numpy as np

from fcdn_edge.backends.nvidia.driver import has_nvidia_gpu
from fcdn_edge.backends.pool import OPEN_STAGE
from fcdn_edge.backends.registry import BACKENDS
from fcdn_edge.errors import InputError
from fcdn_edge.gpu_video import nvdec
from fcdn_edge.gpu_video.tables import DeviceFrame
from fcdn_edge.utils.concurrency import count_usable_cores
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video import jetson
from fcdn_edge.video.encoders import (
    EncoderChoice,
    FfmpegEncoder,
    VideoEncoder,
    VideoFormat,
    check_encoder,
    select_cpu_encoder,
)
from fcdn_edge.video.packet_decoders import (
    CheckedDecoder,
    HardwareCodec,
    PacketDecoder,
    describe_failure,
)
from fcdn_edge.video.threaded_decoder import open_cpu_decoder

if TYPE_CHECKING:
    from fcdn_edge.runtime.segmenter import Segmenter

log = logging.getLogger(__name__)

CodecMode = Literal["auto", "cpu"]


def check_codec_mode(parameter_name: str, mode: str) -> None:
    """Raise InputError, naming `parameter_name`, unless `mode` is a member of CodecMode."""
    if mode not in get_args(CodecMode):
        allowed = " or ".join(get_args(CodecMode))
        raise InputError(f"{parameter_name} must be {allowed}, got {mode!r}")


class DecoderSelector:
    """Opens the decoder of each stream of one source, and logs each reason for the CPU once.

    Args:
        segmenter: The consumer of the frames, or None if they must be unscaled and in host memory.
        timer: Receives the time to load and check the kernels, as OPEN_STAGE.
        is_live: Whether the source is live.
        needs_full_frames: If false, a decoder may scale the frames to the network's input size.
        mode: "cpu" excludes the hardware decoders.
        is_encoding: Whether every frame is also encoded, which takes at least half of the CPU time.
    """

    def __init__(
        self,
        segmenter: Segmenter | None,
        timer: StageTimer,
        is_live: bool,
        needs_full_frames: bool,
        mode: CodecMode,
        is_encoding: bool = False,
    ) -> None:
        self.segmenter = segmenter
        self.timer = timer
        self.is_live = is_live
        self.needs_full_frames = needs_full_frames
        self._mode = mode
        self._max_frame_threads = (
            1 if is_live else count_usable_cores() // (2 if is_encoding else 1)
        )
        self._reported_messages: set[str] = set()

    def open_decoder(self, stream: av.VideoStream) -> PacketDecoder:
        """Return the decoder for `stream`, which tries each available row of `DECODERS`."""
        candidates = {
            name: partial(spec.open, self)
            for name, spec in DECODERS.items()
            if self._mode == "auto" and spec.is_available(self.segmenter)
        }
        if not candidates or stream.codec_context.name == "rawvideo":
            return open_cpu_decoder(stream, self._max_frame_threads)
        return CheckedDecoder(stream, candidates, self._report_fallback)

    def _report_fallback(self, message: str) -> None:
        if message not in self._reported_messages:
            self._reported_messages.add(message)
            log.warning("%s", message)


def _may_use_gpu(segmenter: Segmenter | None) -> bool:
    if segmenter is None:
        return False
    spec = BACKENDS.get(segmenter.backends.name)  # None for "auto"
    return (spec is None or spec.requires_gpu) and has_nvidia_gpu()


def _open_nvdec(selector: DecoderSelector, stream: av.VideoStream) -> HardwareCodec:
    nvdec.check_codec(stream)
    segmenter = selector.segmenter
    assert segmenter
    with selector.timer.measure_stage(OPEN_STAGE):
        processor = segmenter.get_frame_processor()  # It sets the context flags for FFmpeg.

    def check_kernels(frame: DeviceFrame, image: np.ndarray) -> None:
        ratio = float(stream.sample_aspect_ratio or 1)
        ratio = 1 / ratio if frame.layout.orientation.is_transposed else ratio
        input_size = segmenter.select_input_size(frame.layout.size, ratio)
        with selector.timer.measure_stage(OPEN_STAGE):
            processor.check_kernels(frame, image, input_size)

    return nvdec.NvdecCodec(stream, check_kernels)


def _open_jetson_decoder(selector: DecoderSelector, stream: av.VideoStream) -> HardwareCodec:
    from fcdn_edge.video.jetson_decoder import JetsonDecoder  # It imports fcntl.

    segmenter = None if selector.needs_full_frames else selector.segmenter
    select_size = segmenter.select_input_size if segmenter else None
    return JetsonDecoder(stream, select_size, selector.is_live)


def _open_jetson_encoder(video_format: VideoFormat, pixel_format: str) -> VideoEncoder:
    from fcdn_edge.video.jetson_encoder import JetsonEncoder

    return JetsonEncoder(*video_format)


class DecoderSpec(NamedTuple):
    """A hardware decoder, which is skipped without a message unless `is_available`."""

    is_available: Callable[[Segmenter | None], bool]
    open: Callable[[DecoderSelector, av.VideoStream], HardwareCodec]


class EncoderSpec(NamedTuple):
    """A hardware encoder with input in `pixel_format`, which is tried only if `is_available`."""

    name: str
    pixel_format: str
    is_available: Callable[[], bool]
    open: Callable[[VideoFormat, str], VideoEncoder]


def _describe_ffmpeg_encoder(
    name: str, pixel_format: str, has_hardware: Callable[[], bool]
) -> EncoderSpec:
    return EncoderSpec(
        name,
        pixel_format,
        lambda: has_hardware() and name in av.codecs_available,
        partial(FfmpegEncoder, name),
    )


# Both tables are in order of preference.
DECODERS = {
    "nvdec": DecoderSpec(_may_use_gpu, _open_nvdec),
    "nvv4l2decoder": DecoderSpec(lambda segmenter: jetson.is_jetson(), _open_jetson_decoder),
}
ENCODERS = [
    _describe_ffmpeg_encoder("h264_nvenc", "cuda", lambda: has_nvidia_gpu()),
    _describe_ffmpeg_encoder("h264_nvenc", "nv12", lambda: has_nvidia_gpu()),
    _describe_ffmpeg_encoder("h264_videotoolbox", "yuv420p", lambda: sys.platform == "darwin"),
    EncoderSpec("nvv4l2h264enc", "yuv420p", lambda: jetson.is_jetson(), _open_jetson_encoder),
]


def select_encoder(
    video_format: VideoFormat, host_frame: av.VideoFrame, device_frame: av.VideoFrame | None
) -> EncoderChoice:
    """Return the first of `ENCODERS` that passes `check_encoder`, or else x264.

    See `SelectEncoder` for the arguments.
    """
    reasons = {}
    for spec in ENCODERS:
        first_frame = device_frame if spec.pixel_format == "cuda" else host_frame
        if first_frame is None or not spec.is_available():
            continue
        open_encoder = partial(spec.open, video_format, spec.pixel_format)
        try:
            check_encoder(open_encoder(), [first_frame, host_frame, first_frame], host_frame)
            return EncoderChoice(open_encoder(), spec.pixel_format)
        except Exception as error:  # PyAV's hardware support also raises built-in types.
            reasons[spec.name] = f"{spec.name} is not used: {describe_failure(error)}"
    if reasons:
        log.warning("encoding on the CPU, because %s", "; ".join(reasons.values()))
    return select_cpu_encoder(video_format, host_frame, device_frame)
