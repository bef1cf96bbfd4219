"""Count the frames that a video presents, and read a sample of them, without trusting headers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import av

from fcdn_edge.errors import InputError
from fcdn_edge.video.containers import list_video_streams, open_video_file
from fcdn_edge.video.decoding import Decoder
from fcdn_edge.video.frames import Frame

SEEK_THRESHOLD_FRAMES = 100  # Samples that are further apart on average are read by seeking.
_PLAYLIST_FORMATS = ("hls", "concat")  # Their demuxers do not seek to an exact key frame.


class KeyFrame(NamedTuple):
    """A key frame's index in its video, and the timestamp that seeks to it, in stream ticks."""

    frame_index: int
    seek_timestamp: int


class VideoIndex(NamedTuple):
    """The number of frames that a video presents, and its key frames if seeking is reliable."""

    frame_count: int
    key_frames: list[KeyFrame]


def build_video_index(path: Path, stream_index: int) -> VideoIndex:
    """Index the stream at `stream_index` of the video at `path`, by reading all its packets.

    The frames are decoded too if the video is short, or if a packet may not be exactly one frame.

    Raises:
        InputError: The file does not open.
    """
    packet_count = 0
    key_frames = []
    is_packet_per_frame = _starts_with_progressive_frame(path, stream_index)
    with open_video_file(path, stream_index) as container:
        stream = list_video_streams(container)[stream_index]
        is_seekable = container.format.name not in _PLAYLIST_FORMATS
        seeks_by_dts = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
        has_key_frame = False
        with suppress(av.FFmpegError, IndexError):  # `Decoder` stops at the same errors.
            for packet in container.demux(stream):
                has_key_frame |= packet.is_keyframe
                if not packet.size or packet.is_discard:  # An edit list discards packets.
                    continue
                is_packet_per_frame &= has_key_frame and not packet.is_corrupt
                timestamp = packet.dts if seeks_by_dts or packet.pts is None else packet.pts
                if is_seekable and packet.is_keyframe and timestamp is not None:
                    key_frames.append(KeyFrame(packet_count, timestamp))
                packet_count += 1
    if any(first.seek_timestamp >= second.seek_timestamp for first, second in pairwise(key_frames)):
        key_frames = []
    if is_packet_per_frame and packet_count > SEEK_THRESHOLD_FRAMES:
        return VideoIndex(packet_count, key_frames)
    return VideoIndex(sum(1 for _ in _decode_frames(path, stream_index)), [])


def _starts_with_progressive_frame(path: Path, stream_index: int) -> bool:
    """Return whether the first frame decodes and is not interlaced, with a packet per field."""
    with open_video_file(path, stream_index) as container, suppress(av.FFmpegError, IndexError):
        for frame in container.decode(list_video_streams(container)[stream_index]):
            return not frame.interlaced_frame
    return False


def sample_video(
    path: Path, stream_index: int, video_index: VideoIndex, indices: list[int]
) -> Iterator[Frame]:
    """Yield the frame at each of the ascending `indices`, or the preceding key frame.

    Key frames are used if `indices` are widely spaced and no two of them share a key frame.

    Raises:
        InputError: The file is corrupt, so that a frame is missing.
    """
    key_frame_indices = [key_frame.frame_index for key_frame in video_index.key_frames]
    positions = sorted({bisect_right(key_frame_indices, index) - 1 for index in indices} - {-1})
    is_sparse = video_index.frame_count > SEEK_THRESHOLD_FRAMES * len(indices)
    if is_sparse and len(positions) == len(indices):
        key_frames = [video_index.key_frames[position] for position in positions]
        frames = _read_key_frames(path, stream_index, key_frames)
    else:
        requested_indices = set(indices)
        decoded_frames = enumerate(islice(_decode_frames(path, stream_index), indices[-1] + 1))
        frames = (frame for index, frame in decoded_frames if index in requested_indices)
    frame_count = 0
    for frame in frames:
        frame_count += 1
        yield frame
    if frame_count < len(indices):
        raise InputError(
            f"{path} is corrupt: {frame_count} of {len(indices)} sampled frames were readable"
        )


def _decode_frames(path: Path, stream_index: int) -> Iterator[Frame]:
    with open_video_file(path, stream_index) as container:
        decoder = Decoder(container, video_stream=list_video_streams(container)[stream_index])
        yield from (item for item in decoder if isinstance(item, Frame))


def _read_key_frames(path: Path, stream_index: int, key_frames: list[KeyFrame]) -> Iterator[Frame]:
    with open_video_file(path, stream_index) as container:
        stream = list_video_streams(container)[stream_index]
        for key_frame in key_frames:
            try:
                container.seek(key_frame.seek_timestamp, stream=stream)
            except av.FFmpegError as error:
                raise InputError(f"{path} is corrupt: {error.strerror}") from error
            frame = next(iter(Decoder(container, video_stream=stream)), None)
            if isinstance(frame, Frame):
                yield frame
