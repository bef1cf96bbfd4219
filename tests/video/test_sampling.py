"""Counting and sampling the frames that a video presents."""

from pathlib import Path

import pytest

from fcdn_edge.video.file_source import FileSource
from tests.videos import probe_video, run_ffmpeg

FRAME_COUNT = 600


@pytest.fixture(scope="module")
def ramp_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ramp") / "ramp.mp4"
    run_ffmpeg(
        f"-f lavfi -i color=s=32x32,geq=16+N*219/{FRAME_COUNT}:128:128 -frames:v {FRAME_COUNT} "
        f"-x264-params keyint=20:scenecut=0:b-adapt=0 -qp 4 {path}"
    )
    return path


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("-ss 10.1 -i {} -c copy", "edit-list.mp4"),
        ("-ss 22.1 -i {} -c copy", "short.mp4"),
        ("-i {} -c copy", "b-frames.avi"),
        ("-i {} -c copy", "raw.h264"),
        ("-i {} -f lavfi -i sine=d=60:r=8000 -c:v copy -c:a pcm_u8", "long-audio.mkv"),
        ("-i {} -ss 0.2 -c copy -copyinkf", "no-first-key-frame.ts"),
    ],
)
def test_the_frame_count_equals_that_of_ffprobe(ramp_path, arguments, name):
    run_ffmpeg(f"{arguments} {name}", ramp_path)
    expected_count = int(probe_video(name, "stream=nb_read_frames")[0]["nb_read_frames"])
    source = FileSource([Path(name)])
    assert source.count_frames() == expected_count
    assert len(list(source.sample_frames(1000))) == expected_count


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("-c copy", "a.mp4"),
        ("-c copy", "a.mkv"),
        ("-c copy", "a.ts"),
        ("-c copy", "a.avi"),
        ("-c copy", "a.h264"),
        ("-c copy -hls_list_size 0 -hls_time 4", "a.m3u8"),
        ("-x264-params keyint=1000:scenecut=0", "one-key-frame.mp4"),
    ],
)
def test_sparse_samples_are_evenly_spaced(ramp_path, options, name):
    run_ffmpeg(f"-i {ramp_path} {options} {name}")
    frames = FileSource([Path(name)]).sample_frames(3)
    indices = [frame.to_rgb().mean() / 255 * FRAME_COUNT for frame in frames]
    assert indices == pytest.approx([100, 300, 500], abs=8)
