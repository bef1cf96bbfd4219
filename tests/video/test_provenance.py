"""Outputs are recognized by their content, and other files are not mistaken for them."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fcdn_edge
from fcdn_edge.video.encoding import MUXERS
from fcdn_edge.video.provenance import is_generated_output, is_mask, is_overlay, is_stats_file
from fcdn_edge.video.sinks import IMAGE_FORMATS
from tests.videos import H264_OPTIONS, run_ffmpeg


@pytest.mark.parametrize("suffix", MUXERS)
def test_an_overlay_video_is_recognized_but_a_transcoded_copy_is_not(clip_path, segmenter, suffix):
    path = Path(f"out{suffix}")
    fcdn_edge.segment_video(segmenter, clip_path, output=path, frames=3)
    run_ffmpeg(f"-i {path} {H264_OPTIONS} edited{suffix}")
    renamed_path = path.rename("renamed")
    assert is_generated_output(renamed_path) and is_overlay(renamed_path)
    assert not is_mask(renamed_path)
    assert not is_generated_output(Path(f"edited{suffix}"))


@pytest.mark.parametrize("suffix", IMAGE_FORMATS)
def test_an_overlay_image_is_recognized_and_ffmpeg_decodes_it(image_directory, segmenter, suffix):
    path = Path(f"out{suffix}")
    fcdn_edge.segment_video(segmenter, image_directory / "0.png", output=path)
    assert is_generated_output(path) and is_overlay(path)
    assert not is_mask(path)
    decoded = np.frombuffer(run_ffmpeg(f"-xerror -i {path} -pix_fmt rgb24 -f rawvideo -"), np.uint8)
    assert np.abs(decoded.reshape(128, 192, 3) - np.array(Image.open(path), int)).mean() < 3


def test_masks_and_statistics_are_not_overlays(clip_path, segmenter):
    fcdn_edge.segment_video(segmenter, clip_path, masks=".", stats="stats.csv", frames=1)
    mask_path = Path("000000.png")
    assert is_generated_output(mask_path) and is_mask(mask_path)
    assert not is_overlay(mask_path)
    assert is_stats_file(Path("stats.csv"))
    assert not is_overlay(Path("stats.csv"))


def test_other_files_are_not_recognized(clip_path, image_directory):
    os.mkfifo("pipe")
    Path("short.bmp").write_bytes(b"BM")
    paths = [clip_path, image_directory, image_directory / "0.png", "pipe", "short.bmp", "missing"]
    assert not any(is_generated_output(Path(path)) for path in paths)


@pytest.mark.parametrize(
    "content",
    [
        b"frame,time,speed\n",
        b"frame,time,speed\n0,0.0000,31.5\n",
        b"frame,time,throttle,brake\n0,0.0000,0.25000,0.00000\n",
        b"frame,time,Sky,Road,note\n0,0.0000,0.25000,0.75000\n",
        b"frame,time,Sky,Road,note\n0,0.0000,0.25000,0.75000,tunnel\n",
        bytes(range(256)) * 999,
    ],
    ids=["header", "speed", "sum", "added-header", "added-column", "binary"],
)
def test_another_table_is_not_recognized_as_statistics(content):
    Path("table.csv").write_bytes(content)
    assert not is_stats_file(Path("table.csv"))
