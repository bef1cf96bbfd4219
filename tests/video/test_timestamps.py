"""The times of frames in recordings with pauses, B-frames and faulty timestamps."""

from pathlib import Path

import av
import numpy as np
import pytest

from fcdn_edge.video.containers import open_video_file
from fcdn_edge.video.decoding import Decoder
from fcdn_edge.video.timestamps import Timeline
from tests.video.helpers import decode_frames, read_audio
from tests.videos import AUDIO_OPTIONS, H264_OPTIONS, get_frame_times, run_ffmpeg

VIDEO_INPUT = "-f lavfi -i testsrc2=s=96x64:r=25:d=1.6"
FRAME_TIMES = np.arange(40) / 25


def decode_times(path):
    return [frame.time for frame in decode_frames(path)]


def format_pause_options(pause_seconds):
    """Return the `ffmpeg` options that insert a pause before frame 10."""
    return f"-vf setpts=PTS+gte(N\\,10)*{pause_seconds}/TB -fps_mode passthrough"


@pytest.mark.parametrize("b_frame_count", [2, 16])
def test_b_frames_without_presentation_timestamps_keep_their_times(b_frame_count):
    run_ffmpeg(f"{VIDEO_INPUT} -c:v libx264 -bf {b_frame_count} -b_strategy 0 input.avi")
    run_ffmpeg("-i input.avi -c copy remuxed.mp4")
    assert decode_times("input.avi") == pytest.approx(FRAME_TIMES, abs=1e-3)
    assert decode_times("remuxed.mp4") == pytest.approx(FRAME_TIMES, abs=1e-3)


@pytest.mark.parametrize(
    ("suffix", "pause_seconds"), [("mp4", 30), ("mkv", 7200), ("ts", 3), ("ts", 600), ("avi", 30)]
)
def test_a_pause_is_preserved(suffix, pause_seconds):
    path = Path(f"input.{suffix}")
    run_ffmpeg(f"{VIDEO_INPUT} {format_pause_options(pause_seconds)} -c:v libx264 {path}")
    expected_times = FRAME_TIMES + pause_seconds * (np.arange(40) >= 10)
    with open_video_file(path) as container:
        decoder = Decoder(container)
        assert [frame.time for frame in decoder] == pytest.approx(expected_times, abs=1e-3)
        assert decoder.decode_error is None


def test_the_overlay_and_its_audio_keep_a_pause(run_video_cli):
    audio_options = "-af asetpts=PTS+gte(T\\,0.4)*12/TB -c:a pcm_s16le"
    run_ffmpeg(
        f"{VIDEO_INPUT} {AUDIO_OPTIONS} {format_pause_options(12)} {audio_options} "
        f"{H264_OPTIONS} input.mkv"
    )
    run_video_cli("input.mkv", "-o", "out.mp4")
    assert get_frame_times("out.mp4") == pytest.approx(get_frame_times("input.mkv"), abs=1e-3)
    audible_times = np.flatnonzero(np.abs(read_audio("out.mp4", 8000)) > 0.05) / 8000
    assert audible_times[audible_times > 1][[0, -1]] == pytest.approx([12.4, 12.8], abs=0.06)


def test_a_live_source_has_no_gap_longer_than_its_read_timeout():
    run_ffmpeg(f"{VIDEO_INPUT} {format_pause_options(30)} {H264_OPTIONS} input.ts")
    with open_video_file(Path("input.ts")) as container:
        times = [frame.time for frame in Decoder(container, is_live=True)]
    assert times == pytest.approx(FRAME_TIMES, abs=1e-3)


@pytest.mark.parametrize("error_seconds", [-500, 500])
def test_one_corrupt_timestamp_does_not_shift_the_other_frames(error_seconds):
    run_ffmpeg(f"{VIDEO_INPUT} {H264_OPTIONS} -output_ts_offset 1000 input.ts")
    with av.open("input.ts") as container:
        packet = list(container.demux())[20]
    content = bytearray(Path("input.ts").read_bytes())
    # Bits 29 to 15 of the PTS, followed by a marker bit, are at offset 10 of the PES header.
    offset = content.index(b"\0\0\1\xe0", packet.pos) + 10
    high_bits = (packet.pts + error_seconds * 90_000) >> 15
    content[offset : offset + 2] = (high_bits << 1 | 1).to_bytes(2, "big")
    Path("input.ts").write_bytes(content)
    assert np.ptp(get_frame_times("input.ts")) > 400
    assert decode_times("input.ts") == pytest.approx(FRAME_TIMES, abs=1e-3)


@pytest.mark.parametrize(
    ("timestamps", "expected_times"),
    [
        ([5, 6, 6, 8, 9], [0, 1, 1.001, 3, 4]),
        ([5, 6, 8, 7, 9], [0, 1, 3, 3.001, 4]),
        ([5, 5, 5, 5, 5], [0, 1, 2, 3, 4]),
        ([5, 6, 7, 0, 1], [0, 1, 2, 3, 4]),
    ],
)
def test_times_increase_and_jitter_does_not_accumulate(timestamps, expected_times):
    timeline = Timeline(0, 10)
    times = [timeline.map_timestamp(timestamp, 1) for timestamp in timestamps]
    assert times == pytest.approx(expected_times)
