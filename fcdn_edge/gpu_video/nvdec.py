"""Decode with NVDEC through PyAV, into frames that stay in device memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from fcdn_edge.errors import FcdnError
from fcdn_edge.gpu_video.tables import DeviceFrame, FrameLayout
from fcdn_edge.types import Size
from fcdn_edge.video.color import LUMA_WEIGHTS, RANGE_FULL, needs_color_mapping
from fcdn_edge.video.packet_decoders import HardwareCodec, copy_codec_parameters
from fcdn_edge.video.pixels import DecodedPixelBuffer, Orientation, convert_pixel_format

CODEC_NAMES = ("h264", "hevc", "vp9", "av1")  # Their specifications define exact output.
# Maps the pixel format of a surface to that of FFmpeg's CPU decoders.
_HOST_FORMATS = {"nv12": "yuv420p", "p010le": "yuv420p10le"}


class NvdecPixelBuffer(DecodedPixelBuffer):
    """A decoded surface in `pixel_format`. `to_rgb` downloads it.

    Attributes:
        device_frame: The surface as the kernels read it, or None after `move_to_host`.

    Raises:
        FcdnError: The kernels do not support the frame.
    """

    def __init__(
        self, video_frame: av.VideoFrame, orientation: Orientation | None, pixel_format: str
    ) -> None:
        super().__init__(video_frame, orientation)
        if pixel_format not in _HOST_FORMATS:
            raise FcdnError(f"the pixel format is {pixel_format}, not 4:2:0 in 8 or 10 bits")
        if needs_color_mapping(video_frame):
            raise FcdnError("the video is HDR or has a wide gamut")
        if video_frame.colorspace not in LUMA_WEIGHTS:
            raise FcdnError(f"the color matrix {video_frame.colorspace} is not supported")
        self._host_format = _HOST_FORMATS[pixel_format]
        self._host_frame: av.VideoFrame | None = None
        luma, chroma = video_frame.planes
        sample_bytes = 1 if pixel_format == "nv12" else 2
        layout = FrameLayout(
            pixel_format,
            Size(video_frame.width, video_frame.height),
            row_strides=(luma.line_size // sample_bytes, chroma.line_size // sample_bytes),
            column_strides=(1, 2),
            channel_stride=1,
            orientation=self.orientation,
            color_matrix=video_frame.colorspace,
            is_full_range=video_frame.color_range == RANGE_FULL,
        )
        self.device_frame: DeviceFrame | None = DeviceFrame(
            (luma.buffer_ptr, chroma.buffer_ptr), layout, video_frame
        )

    def get_host_frame(self) -> av.VideoFrame:
        """Download the frame, once."""
        if self._host_frame is None:
            # FFmpeg converts NV12 to RGB with another chroma filter than it uses for yuv420p.
            self._host_frame = convert_pixel_format(self.video_frame, self._host_format)
        return self._host_frame

    def move_to_host(self) -> None:
        """Download the frame, and release its surface."""
        self.video_frame = self.get_host_frame()
        self.device_frame = None


def check_codec(stream: av.VideoStream) -> None:
    """Raise FcdnError unless the codec of `stream` is one of `CODEC_NAMES`."""
    codec_name = stream.codec_context.codec.canonical_name
    if codec_name not in CODEC_NAMES:
        raise FcdnError(f"the codec is {codec_name}, not one of {', '.join(CODEC_NAMES)}")


def create_codec_context(stream: av.VideoStream) -> Any:
    """Return an unopened NVDEC context for the codec of `stream`.

    The primary context must have the flags that `CudaDevice` sets, or be inactive.

    Raises:
        FcdnError: PyAV was built without NVDEC.
        av.FFmpegError: The driver is not usable.
    """
    accelerator = HWAccel("cuda", allow_software_fallback=False, is_hw_owned=True)
    # The stream's own decoder can be an external library, such as dav1d, without NVDEC support.
    codec_name = stream.codec_context.codec.canonical_name
    context: Any = av.CodecContext.create(codec_name, "r", accelerator)
    if not context.is_hwaccel:
        raise FcdnError(f"this build of PyAV cannot decode {codec_name} with NVDEC")
    return context


class NvdecCodec(HardwareCodec):
    """NVDEC for the packets of `stream`. It raises the errors of `create_codec_context`.

    Args:
        stream: A stream that passes `check_codec`.
        check_kernels: Raises FcdnError unless the kernels' results for a frame agree with those
            for a uint8 RGB image.
    """

    def __init__(
        self, stream: av.VideoStream, check_kernels: Callable[[DeviceFrame, np.ndarray], None]
    ) -> None:
        self._context = create_codec_context(stream)
        copy_codec_parameters(stream.codec_context, self._context)
        self._context.copy_opaque = True
        self._context.thread_count = 1
        self._check_kernels = check_kernels
        self._pixel_format: str | None = None

    def decode(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        video_frames = list(self._context.decode(packet))
        if video_frames:
            pixel_format = self._context.sw_format.name
            if self._pixel_format not in (None, pixel_format):
                raise FcdnError("the pixel format changes within the stream")
            self._pixel_format = pixel_format
        return video_frames

    def create_pixels(
        self, video_frame: av.VideoFrame, orientation: Orientation | None
    ) -> NvdecPixelBuffer:
        assert self._pixel_format
        return NvdecPixelBuffer(video_frame, orientation, self._pixel_format)

    def check_pixels(self, pixels: DecodedPixelBuffer, expected_image: np.ndarray) -> None:
        super().check_pixels(pixels, expected_image)
        assert isinstance(pixels, NvdecPixelBuffer) and pixels.device_frame
        self._check_kernels(pixels.device_frame, expected_image)

    def close(self) -> None:
        self._context = None
