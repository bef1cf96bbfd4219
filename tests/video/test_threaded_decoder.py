"""Decoding with frame threads, against decoding without them."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fcdn_edge.video import threaded_decoder
from fcdn_edge.video.containers import open_video_file
from fcdn_edge.video.decoding import Decoder
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.threaded_decoder import open_cpu_decoder
from tests.videos import FRAME_COUNT, run_ffmpeg

H264 = "-c:v libx264 -g 6"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=6"
MP4 = "-movflags +faststart -f mp4"


def decode_video(path, thread_count):
    """Return the items of the video at `path`, audio included, and its error message."""
    with open_video_file(Path(path)) as container:
        open_decoder = partial(open_cpu_decoder, max_frame_threads=thread_count)
        decoder = Decoder(container, include_audio=True, open_packet_decoder=open_decoder)
        return list(decoder), decoder.decode_error


def assert_same_frames(path, thread_count, damaged_count=0):
    """Compare with one thread, and return the frames. A damaged frame has undefined pixels."""
    items, error = decode_video(path, thread_count)
    expected_items, expected_error = decode_video(path, 1)
    assert error == expected_error
    frames = [item for item in items if isinstance(item, Frame)]
    expected_frames = [item for item in expected_items if isinstance(item, Frame)]
    assert [frame.time for frame in frames] == [frame.time for frame in expected_frames]
    pairs = list(zip(frames, expected_frames, strict=True))
    assert all(frame.get_geometry() == expected.get_geometry() for frame, expected in pairs)
    is_different = [(frame.to_rgb() != expected.to_rgb()).any() for frame, expected in pairs]
    assert sum(is_different) <= damaged_count
    return frames


@pytest.mark.parametrize(
    "options",
    [
        f"{H264} {MP4}",
        f"{H264} -x264-params open-gop=1 -f mpegts",
        f"{H264} -f avi",
        f"{H264} -f h264",
        f"{HEVC} {MP4}",
        "-c:v libvpx-vp9 -g 6 -deadline realtime -f webm",
    ],
)
def test_no_frame_before_a_cut_is_lost(clip_path, options):
    run_ffmpeg(f"-i {clip_path} -an -s 96x64 {options} complete")
    assert len(assert_same_frames("complete", 3)) == FRAME_COUNT
    content = Path("complete").read_bytes()
    for index, fraction in enumerate(np.random.default_rng(0).uniform(0.6, 1, 6)):
        Path("partial").write_bytes(content[: int(len(content) * fraction)])
        assert assert_same_frames("partial", (2, 4, 8)[index % 3], damaged_count=1)


@pytest.mark.parametrize("packet_count", [2, 12])
def test_a_truncated_video_keeps_its_rotation(clip_path, packet_count):
    run_ffmpeg(f"-i {clip_path} -an -c copy {MP4} complete")
    with open_video_file(Path("complete")) as container:
        packet = list(container.demux())[packet_count]
    content = bytearray(Path("complete").read_bytes()[: packet.pos + packet.size // 2])
    matrix_offset = content.index(b"tkhd") + 44
    matrix = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    content[matrix_offset : matrix_offset + len(matrix)] = matrix
    Path("partial").write_bytes(content)
    frames = assert_same_frames("partial", 8)
    assert [frame.pixels.size for frame in frames] == [(128, 192)] * packet_count


def test_a_long_interval_between_key_frames_loses_no_frame(clip_path, monkeypatch):
    monkeypatch.setattr(threaded_decoder, "MAX_RETAINED_PACKETS", 4)
    assert len(assert_same_frames(clip_path, 3)) == FRAME_COUNT


def test_an_intact_recording_is_decoded_with_threads_after_its_first_frame(clip_path):
    with open_video_file(clip_path) as container:
        packet_decoder = open_cpu_decoder(container.streams.video[0], 4)
        packets = [packet for packet in container.demux(video=0) if packet.size]
        counts = [len(list(packet_decoder.decode(packet))) for packet in [*packets, None]]
    assert counts[0] == 1
    assert counts[-1] == packet_decoder.delay_packet_count == 3
    assert sum(counts) == FRAME_COUNT


def test_audio_keeps_its_position_between_the_frames(clip_path):
    def list_first_items(thread_count):
        return [(type(item), item.time) for item in decode_video(clip_path, thread_count)[0][:30]]

    assert list_first_items(4) == list_first_items(1)
