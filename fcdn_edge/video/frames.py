"""The base class of sources, and the frames and audio chunks that a source yields."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from time import monotonic
from time import time as get_wall_time
from typing import NamedTuple

import av
import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.types import Size
from fcdn_edge.video.packet_decoders import OpenPacketDecoder, PacketDecoder
from fcdn_edge.video.pixels import ArrayPixelBuffer, PixelBuffer


class Frame:
    """One video frame or still image, with its position on the source's timeline.

    Attributes:
        pixels: The pixels, which are not converted until `to_rgb` is called. The constructor also
            accepts a uint8 RGB array [H, W, 3].
        time: The presentation time in seconds. A source's timeline starts at 0.
        duration: How long the frame is displayed, in seconds.
        name: The name of a still image, without a suffix, or None for a video frame.
        pixel_aspect_ratio: A stored pixel's width divided by its height, before any rotation.
        arrival_time: The value of `time.monotonic()` when the frame was created.
        wall_time: The value of `time.time()` when the frame was created.
        source_name: The path of the frame's file, a camera's name without credentials, or None.
    """

    def __init__(
        self,
        pixels: PixelBuffer | np.ndarray,
        time: float,
        duration: float,
        name: str | None = None,
        pixel_aspect_ratio: Fraction = Fraction(1),
    ) -> None:
        self.pixels = pixels if isinstance(pixels, PixelBuffer) else ArrayPixelBuffer(pixels)
        self.time = time
        self.duration = duration
        self.name = name
        self.pixel_aspect_ratio = pixel_aspect_ratio
        self.arrival_time = monotonic()
        self.wall_time = get_wall_time()
        self.source_name: str | None = None

    def get_geometry(self) -> tuple[Size, Fraction]:
        """Return the size and the pixel aspect ratio of `to_rgb()`, without converting pixels."""
        if self.pixels.is_transposed:
            return self.pixels.size, 1 / self.pixel_aspect_ratio
        return self.pixels.size, self.pixel_aspect_ratio

    def to_rgb(self) -> np.ndarray:
        """Return the frame in host memory as uint8 RGB [H, W, 3], in its display orientation.

        Raises:
            InputError: The pixels cannot be converted to RGB.
        """
        return self.pixels.to_rgb()

    def resize_to_rgb(self, size: Size) -> np.ndarray:
        """Return the network's input of `size`. It raises the errors of `to_rgb`."""
        return self.pixels.resize_to_rgb(size)


class AudioChunk(NamedTuple):
    """Decoded audio `samples` that start at `time`, in seconds on the source's timeline."""

    samples: av.AudioFrame
    time: float


def check_stride(stride: int) -> None:
    """Raise InputError unless `stride` is a positive integer."""
    if not isinstance(stride, Integral) or stride < 1:
        raise InputError(f"stride must be an integer of at least 1, got {stride!r}")


def apply_stride(items: Iterable[Frame | AudioChunk], stride: int) -> Iterator[Frame | AudioChunk]:
    """Yield all audio, and the frames at multiples of `stride`, each `stride` times as long."""
    frame_index = 0
    for item in items:
        if isinstance(item, Frame):
            is_skipped = frame_index % stride != 0
            frame_index += 1
            if is_skipped:
                continue
            # The source reads the duration again after the yield, to advance its timeline.
            item = copy.copy(item)
            item.duration *= stride
        yield item


@dataclass(frozen=True)
class VideoStreamSelection:
    """The video stream that was read from a file with several video streams.

    Attributes:
        path: The file.
        index: The stream's index among the file's video streams, starting at 0.
        stream_count: The number of video streams in the file.
    """

    path: Path
    index: int
    stream_count: int


class Source:
    """A sequence of frames that can be read once.

    Attributes:
        name: The stem of the default output file name.
        is_live: Whether the source drops the frames that its consumer is too slow to read.
        is_joined: Whether the source was given as a directory or as several files.
        has_audio: Whether `read` can yield audio.
        total_frames: The number of frames, which may be an estimate, or None if it is unknown.
        files: The input files, in reading order.
        video_streams: The stream that was read from each file that has several video streams.
        problems: One message for each input that could not be read completely.
        dropped_count: The number of frames that a live source has dropped.
        decode_seconds: The time spent so far on decoding recordings.
        open_packet_decoder: Opens the decoder of each video stream. It can be replaced before
            `read` is called.
        decoder_name: The name of an external decoder that supplies the frames, or None.
    """

    name: str
    is_live = False
    is_joined = False
    has_audio = False
    total_frames: int | None = None
    decoder_name: str | None = None

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.video_streams: list[VideoStreamSelection] = []
        self.problems: list[str] = []
        self.dropped_count = 0
        self.decode_seconds = 0.0
        self.open_packet_decoder: OpenPacketDecoder = PacketDecoder

    @property
    def is_single_image(self) -> bool:
        """Whether the source is one still image with one page."""
        return False

    def read(self, include_audio: bool = False) -> Generator[Frame | AudioChunk]:
        """Yield the frames in order, interleaved with audio chunks if `include_audio` is true.

        Closing the generator releases the source.
        """
        raise NotImplementedError
