"""Deinterlacing, against the progressive original and the `ffmpeg` program."""

from pathlib import Path

import numpy as np
import pytest

from tests.video.helpers import decode_frames, read_ffmpeg_frames
from tests.videos import H264_OPTIONS, run_ffmpeg

# Vertical bars have no detail that a single field lacks.
PANNING_INPUT = "-f lavfi -i pal75bars=s=96x64:r=50:d=0.4,scroll=h=0.03"
INTERLACED_OPTIONS = "-flags +ilme+ildct"


@pytest.mark.parametrize(
    ("first_field", "encoding_options"),
    [
        ("top", f"{H264_OPTIONS} -f mp4"),
        ("bottom", f"{H264_OPTIONS} -f h264"),
        ("top", "-c:v mpeg2video -q:v 1 -bf 2 -f mpegts"),
    ],
)
def test_each_interlaced_frame_becomes_its_first_field(first_field, encoding_options):
    filters = f"tinterlace=interleave_{first_field}"
    run_ffmpeg(f"{PANNING_INPUT} -vf {filters} {INTERLACED_OPTIONS} {encoding_options} input")
    run_ffmpeg(f"{PANNING_INPUT} -vf framestep=2 {H264_OPTIONS} progressive.mp4")
    progressive = read_ffmpeg_frames("progressive.mp4", "null", (64, 96, 3))
    combed = read_ffmpeg_frames("input", "null", (64, 96, 3))

    frames = decode_frames("input")
    assert [frame.time for frame in frames] == pytest.approx(np.arange(10) / 25, abs=1e-3)
    assert [frame.duration for frame in frames] == pytest.approx([1 / 25] * 10, abs=1e-3)
    images = np.array([frame.to_rgb() for frame in frames])
    assert np.abs(images - progressive).mean() < np.abs(combed - progressive).mean() / 2
    expected_images = read_ffmpeg_frames("input", "bwdif=send_frame", (64, 96, 3))
    assert np.abs(images - expected_images).mean() < 1.5


def test_a_change_of_size_or_scan_type_loses_no_frame_and_alters_no_progressive_frame():
    options = f"{H264_OPTIONS} -f h264 -"
    interlaced = f"tinterlace=interleave_top {INTERLACED_OPTIONS} {options}"
    segments = [
        run_ffmpeg(f"{PANNING_INPUT} -vf {interlaced}"),
        run_ffmpeg(f"{PANNING_INPUT} -vf framestep=2 {options}"),
        run_ffmpeg(f"{PANNING_INPUT} -vf scale=64:32,{interlaced}"),
        run_ffmpeg(f"{PANNING_INPUT} -vf scale=4:4,{interlaced}"),
    ]
    Path("input.h264").write_bytes(b"".join(segments))
    Path("progressive.h264").write_bytes(segments[1])

    images = [frame.to_rgb() for frame in decode_frames("input.h264")]
    assert [len(image) for image in images] == [64] * 20 + [32] * 10 + [4] * 10
    expected_images = [frame.to_rgb() for frame in decode_frames("progressive.h264")]
    np.testing.assert_array_equal(images[10:20], expected_images)
