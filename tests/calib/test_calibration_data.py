"""Tests for the selection of calibration frames and held-out frames."""

from pathlib import Path

import numpy as np
import pytest

from fcdn_edge.calib.calibration_data import CalibrationFrames
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.video.file_source import FileSource
from tests.helpers import SMALL_SIZE
from tests.videos import H264_OPTIONS, run_ffmpeg


def test_held_out_frames_are_disjoint_from_calibration_frames(synthetic_dataset):
    metadata = load_model("fcdn-lite", size=SMALL_SIZE).metadata
    frames = CalibrationFrames([synthetic_dataset / "train/images"], metadata, 5, hold_out=True)
    calibration_frames = [frame.tobytes() for frame in frames]
    held_out_frames = [read()[0].tobytes() for read in frames.get_sample_readers()]
    assert len(calibration_frames) == 5
    assert len(held_out_frames) == 3
    assert len({*calibration_frames, *held_out_frames}) == 8


@pytest.mark.parametrize("frame_count", [50, 2050])
def test_frames_are_sampled_evenly_from_all_videos(frame_count):
    run_ffmpeg(
        f"-f lavfi -i color=s=32x32,geq=16+N*200/{frame_count}:128:128 -frames:v {frame_count} "
        f"{H264_OPTIONS} -g 20 ramp.mkv"
    )
    frames = FileSource([Path("ramp.mkv")] * 2).sample_frames(8)
    gray_levels = [frame.to_rgb().mean() for frame in frames]
    assert gray_levels == pytest.approx(np.tile([29, 87, 146, 204], 2), abs=7)
