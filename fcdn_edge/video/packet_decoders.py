"""Decode the packets of a video stream on the CPU, or in hardware that agrees with the CPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import av
import cv2
import numpy as np
from av.video.frame import PictureType

from fcdn_edge.errors import FcdnError
from fcdn_edge.resizing import resize_frame
from fcdn_edge.video.pixels import DecodedPixelBuffer, Orientation, read_orientation

CHECKED_FRAME_COUNT = 3  # enough to include inter prediction
# The mean absolute difference, in 8-bit levels, up to which an image agrees with the CPU's.
# FFmpeg's own conversion to RGB is up to 1.5 levels from the exact result on average.
MAX_MEAN_ERROR = 3.0
MAX_SCALED_MEAN_ERROR = 6.0  # for a hardware scaler, whose filter differs
MAX_RETAINED_PACKETS = 2000  # bounds the memory, and the time to decode them again
MAX_PACKETS_BEFORE_CHECK = 64
# Truncation is detected in these formats only if the last frame fails to decode.
_UNDECLARED_DURATION_FLAGS = av.format.Flags.ts_discont | av.format.Flags.no_timestamps
# Without the `reorder_depth` that the demuxer found, H.264 can drop a frame while it infers that.
_COPIED_ATTRIBUTES = (
    *("extradata", "width", "height", "reorder_depth"),
    *("colorspace", "color_range", "color_primaries", "color_trc"),
)


class PacketDecoder:
    """Decodes the packets of `stream` on the CPU.

    Attributes:
        corrupt_packet_count: The number of packets so far that had errors.
        delay_packet_count: The number of packets by which frame threads delay the frames.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self.stream = stream
        self.corrupt_packet_count = 0
        self.delay_packet_count = 0

    def decode(self, packet: av.Packet[Any] | None) -> Iterable[av.VideoFrame]:
        """Return the frames that `packet` completes, or flush if it is None."""
        try:
            video_frames = self.stream.decode(packet)
        except av.FFmpegError:
            self.corrupt_packet_count += 1
            return []
        self.corrupt_packet_count += any(frame.is_corrupt for frame in video_frames)
        return video_frames

    def create_pixels(self, video_frame: av.VideoFrame) -> DecodedPixelBuffer:
        """Return the pixels of a frame from `decode`. It is called once per frame."""
        return DecodedPixelBuffer(video_frame)

    def close(self) -> None:
        """Release the decoder's resources. Its frames stay valid."""


OpenPacketDecoder = Callable[[av.VideoStream], PacketDecoder]


def copy_codec_parameters(source: Any, destination: Any) -> None:
    """Prepare the unopened decoder context `destination` for the packets of context `source`."""
    for name in _COPIED_ATTRIBUTES:
        setattr(destination, name, getattr(source, name))


def is_random_access_point(video_frame: av.VideoFrame) -> bool:
    """Return whether no frame that is displayed after this one depends on an earlier packet."""
    return video_frame.key_frame and video_frame.pict_type == PictureType.I


class HardwareCodec(ABC):
    """A hardware decoder of one stream. Any failure raises an exception."""

    @abstractmethod
    def decode(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        """Return the frames that `packet` completes, or flush if it is None.

        Each frame has the `opaque` value, the timestamps and the color tags of the CPU decoder's.
        """

    def create_pixels(
        self, video_frame: av.VideoFrame, orientation: Orientation | None
    ) -> DecodedPixelBuffer:
        """Return the pixels of a frame from `decode`, given the container's `orientation`."""
        return DecodedPixelBuffer(video_frame, orientation)

    def check_pixels(self, pixels: DecodedPixelBuffer, expected_image: np.ndarray) -> None:
        """Raise FcdnError unless `pixels` agree with the CPU path's uint8 RGB `expected_image`."""
        is_scaled = pixels.size != expected_image.shape[1::-1]
        check_agreement(
            pixels.to_rgb(),
            resize_frame(expected_image, pixels.size),
            "its first frames",
            MAX_SCALED_MEAN_ERROR if is_scaled else 0,
        )

    @abstractmethod
    def close(self) -> None:
        """Release the hardware."""


def check_agreement(
    actual: np.ndarray, expected: np.ndarray, label: str, max_error: float = MAX_MEAN_ERROR
) -> None:
    """Raise FcdnError, naming `label`, if the mean error of a uint8 image exceeds `max_error`."""
    if actual.shape != expected.shape:
        raise FcdnError(f"{label} have the shape {actual.shape}, not {expected.shape}")
    mean_error = cv2.norm(actual, expected, cv2.NORM_L1) / actual.size
    if mean_error > max_error:
        raise FcdnError(f"{label} differ from the CPU's by {mean_error:.3g} levels on average")


def describe_failure(error: Exception) -> str:
    """Return the cause of a codec's `error`, without the arguments that FFmpeg's would include."""
    return str(error.strerror) if isinstance(error, av.FFmpegError) else str(error)


class _PacketIndex(int):
    """An index with its own identity, by which PyAV 17 stores and frees `opaque` values."""


class CheckedDecoder(PacketDecoder):
    """Uses the first hardware codec whose first frames agree with the CPU decoder's.

    The packets since the last key frame are retained. If the hardware fails later, or the stream
    is corrupt or changes its format, the CPU decodes them again and continues, so that no frame is
    lost or repeated.

    Args:
        stream: The video stream, whose own codec context is the CPU decoder.
        candidates: The function that opens each hardware codec, by name and in order of preference.
        report_fallback: Receives the reason if the CPU is used.
    """

    def __init__(
        self,
        stream: av.VideoStream,
        candidates: Mapping[str, Callable[[av.VideoStream], HardwareCodec]],
        report_fallback: Callable[[str], None],
    ) -> None:
        super().__init__(stream)
        stream.codec_context.copy_opaque = True
        self._candidates = deque(candidates.items())  # The first is in use. Empty for the CPU.
        self._report_fallback = report_fallback
        self._codec: HardwareCodec | None = None
        self._reasons: list[str] = []
        self._orientation: Orientation | None = None
        self._format: tuple[object, ...] | None = None  # set when the check has passed
        # A packet's `opaque` value is its index, which the decoders copy to its frame. PyAV 19
        # crashes if it frees such a value while an exception propagates, so the value is removed
        # from each frame that is output and from each packet that is no longer retained.
        self._packet_count = 0
        self._retained_packets: deque[av.Packet[Any]] = deque()
        self._output_indices: set[int] = set()
        self._unchecked_frames: list[av.VideoFrame] = []
        self._pixels_by_frame_id: dict[int, DecodedPixelBuffer] = {}

    def decode(self, packet: av.Packet[Any] | None) -> Iterable[av.VideoFrame]:
        if not self._candidates:
            return self._decode_on_cpu([packet])
        if not self._packet_count and (packet is None or not packet.is_keyframe):
            return self._decode_before_key_frame(packet)
        if packet is not None:
            packet.opaque = _PacketIndex(self._packet_count)
            self._packet_count += 1
            self._retained_packets.append(packet)
        flush = [None] if packet is None else []
        packets = [packet]
        while self._candidates:
            try:
                video_frames = self._decode_in_hardware(packets)
            except Exception as error:  # PyAV's hardware support also raises built-in types.
                self._reject_codec(describe_failure(error))
                packets = [*self._retained_packets, *flush]
                continue
            format_flags = av.format.Flags(self.stream.container.format.flags)
            if flush and format_flags & _UNDECLARED_DURATION_FLAGS:
                # Hardware does not report a truncated frame.
                video_frames += self._decode_on_cpu([*self._retained_packets, None])
            return video_frames
        return self._decode_on_cpu(packets)

    def _decode_before_key_frame(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        """Decode a packet of a stream that starts between key frames, as a camera's can."""
        video_frames = list(super().decode(packet))
        while video_frames and self._candidates:  # Later frames can depend on these.
            self._reject_codec("the stream does not start with a key frame")
        return video_frames

    def _decode_on_cpu(self, packets: list[av.Packet[Any] | None]) -> Iterator[av.VideoFrame]:
        """Yield the frames of `packets` that the hardware has not output."""
        for packet in packets:
            yield from [
                video_frame
                for video_frame in super().decode(packet)
                if _pop_index(video_frame) not in self._output_indices
            ]

    def _reject_codec(self, reason: str) -> None:
        name, _ = self._candidates.popleft()
        self._close_codec()
        self._unchecked_frames = []
        if self._format:
            self._candidates.clear()
            self._report_fallback(f"decoding continues on the CPU, without {name}: {reason}")
            return
        self._reasons.append(f"{name} is not used: {reason}")
        if not self._candidates:
            self._report_fallback(f"decoding on the CPU, because {'; '.join(self._reasons)}")

    def _decode_in_hardware(self, packets: list[av.Packet[Any] | None]) -> list[av.VideoFrame]:
        name, open_codec = self._candidates[0]
        codec = self._codec = self._codec or open_codec(self.stream)
        video_frames = self._unchecked_frames
        self._unchecked_frames = []
        for packet in packets:
            if packet is not None and packet.is_corrupt:
                raise FcdnError("a packet is corrupt")
            video_frames += codec.decode(packet)
        if len(self._retained_packets) > MAX_RETAINED_PACKETS:
            raise FcdnError(f"there is no key frame in {MAX_RETAINED_PACKETS} packets")
        expected_format = self._format
        if not expected_format:
            is_flushed = packets[-1] is None
            is_overdue = self._packet_count > MAX_PACKETS_BEFORE_CHECK
            if len(video_frames) < CHECKED_FRAME_COUNT and not is_flushed and not is_overdue:
                self._unchecked_frames = video_frames
                return []
            self._check_first_frames(codec, video_frames[:CHECKED_FRAME_COUNT])
            expected_format = _get_format(video_frames[0])
        buffers = [self._create_hardware_pixels(codec, frame) for frame in video_frames]
        if any(_get_format(frame) != expected_format for frame in video_frames):
            raise FcdnError("the frame size or the colors change within the stream")
        self._format = expected_format
        for pixels in buffers:
            pixels.decoder_name = name
            self._record_output(pixels)
        return video_frames

    def _create_hardware_pixels(
        self, codec: HardwareCodec, video_frame: av.VideoFrame
    ) -> DecodedPixelBuffer:
        if video_frame.is_corrupt:
            raise FcdnError("a frame is corrupt")
        if video_frame.interlaced_frame:
            raise FcdnError("the video is interlaced")
        return codec.create_pixels(video_frame, self._orientation)

    def _check_first_frames(self, codec: HardwareCodec, video_frames: list[av.VideoFrame]) -> None:
        expected_frames: list[av.VideoFrame] = []
        reference_decoder = PacketDecoder(self.stream)
        for packet in [*self._retained_packets, None]:
            expected_frames += reference_decoder.decode(packet)
            if len(expected_frames) >= CHECKED_FRAME_COUNT:
                break
        self.stream.codec_context.flush_buffers()
        del expected_frames[CHECKED_FRAME_COUNT:]
        timing = [(frame.opaque, frame.pts, frame.duration) for frame in video_frames]
        expected_timing = [(frame.opaque, frame.pts, frame.duration) for frame in expected_frames]
        if not timing or timing != expected_timing:
            raise FcdnError("its first frames are not those that the CPU decodes")
        self._orientation = read_orientation(expected_frames[0])
        for video_frame, expected_frame in zip(video_frames, expected_frames, strict=True):
            pixels = self._create_hardware_pixels(codec, video_frame)
            codec.check_pixels(pixels, DecodedPixelBuffer(expected_frame).to_rgb())

    def _record_output(self, pixels: DecodedPixelBuffer) -> None:
        video_frame = pixels.video_frame
        self._pixels_by_frame_id[id(video_frame)] = pixels
        packet_index = _pop_index(video_frame)
        assert isinstance(packet_index, int)
        self._output_indices.add(packet_index)
        if is_random_access_point(video_frame):
            while self._packet_count - len(self._retained_packets) < packet_index:
                self._output_indices.discard(_pop_index(self._retained_packets.popleft()))

    def create_pixels(self, video_frame: av.VideoFrame) -> DecodedPixelBuffer:
        pixels = self._pixels_by_frame_id.pop(id(video_frame), None)
        return pixels or super().create_pixels(video_frame)

    def _close_codec(self) -> None:
        if self._codec:
            self._codec.close()
            self._codec = None

    def close(self) -> None:
        self._close_codec()
        # Releasing an `opaque` value takes the GIL, so the decoder's threads must do so while
        # this call has released it, and not during the context's destruction.
        self.stream.codec_context.flush_buffers()
        self._unchecked_frames = []
        while self._retained_packets:
            _pop_index(self._retained_packets.popleft())


def _pop_index(owner: av.VideoFrame | av.Packet[Any]) -> Any:
    """Remove and return the `opaque` value of `owner`."""
    index = owner.opaque
    owner.opaque = None
    return index


def _get_format(frame: av.VideoFrame) -> tuple[object, ...]:
    colors = (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)
    return frame.width, frame.height, *colors
