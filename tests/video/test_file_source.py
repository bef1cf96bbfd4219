"""File names, directories, still images and the synthetic drive as sources."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from fcdn_edge.errors import InputError
from fcdn_edge.video.file_source import FileSource
from tests.helpers import run_cli
from tests.video.helpers import read_audio
from tests.videos import FRAME_COUNT, H264_OPTIONS, get_frame_times, run_ffmpeg


@pytest.mark.parametrize(
    "filename",
    [
        "12:30 (front).mp4",
        "-x %03d.mp4",
        "http:a",
        "0",
        "çà 動画.MP4",
        "concat:a|b",
        os.fsdecode(b"\xff.mp4"),
    ],
)
def test_any_valid_filename_is_read_as_a_file(clip_path, run_video_cli, filename):
    shutil.copy(clip_path, filename)
    (output_path,) = run_video_cli(filename)["outputs"]
    assert len(get_frame_times(output_path)) == FRAME_COUNT


def test_a_directory_is_read_in_natural_order_and_its_incomplete_clip_is_reported(
    clip_path, run_video_cli
):
    Path("card/DCIM").mkdir(parents=True)
    run_ffmpeg(f"-i {clip_path} -an -frames:v 5 {H264_OPTIONS} card/DCIM/clip2.mp4")
    shutil.copy(clip_path, "card/DCIM/clip10.mp4")
    Path("card/DCIM/clip11.mp4").write_bytes(Path("card/DCIM/clip2.mp4").read_bytes()[:9000])
    Path("card/gps.txt").write_text("$GPRMC,123519,A,4807.038,N\n" * 500)

    summary = run_video_cli("card", "-o", "out.mp4", expected_status=1)
    assert summary["frames"] == 5 + FRAME_COUNT
    assert "clip11.mp4 is incomplete" in summary["problems"][0]
    # Only clip10.mp4 has audio, so the output starts with 200 ms of silence.
    amplitudes = np.abs(read_audio("out.mp4", sample_rate=1000))
    assert amplitudes[:150].max() < 0.01 < amplitudes[250:].mean()


def test_still_images_keep_their_names_and_exif_orientation(image_directory, run_video_cli):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(image_directory / "0.png").rotate(90, expand=True).save("street.png", exif=exif)
    assert run_video_cli("street.png")["outputs"] == ["street-segmented.png"]
    run_video_cli("street.png", image_directory / "0.png", "--masks", "masks")
    assert np.array_equal(Image.open("masks/street.png"), Image.open("masks/0.png"))


def test_the_demo_is_labeled_as_synthetic():
    assert "synthetic" in run_cli("run", "--demo", "--frames", 2).stderr
    assert len(get_frame_times("synthetic-drive-segmented.mp4")) == 2


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://user:secret@127.0.0.1/x",
        "rtsp://127.0.0.1/user=a&password=secret",
        "rtsp//user:secret@127.0.0.1/x",
        "127.0.0.1:80/x?password=secret",
    ],
)
def test_a_url_is_rejected_without_its_password(url):
    with pytest.raises(InputError, match=r"got a URL|does not exist") as error:
        FileSource([Path(url)])
    assert "secret" not in str(error.value)
