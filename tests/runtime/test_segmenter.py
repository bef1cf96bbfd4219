"""Tests of the Segmenter: single frames, and streams that end early."""

import threading
from pathlib import Path

import numpy as np
import pytest

import fcdn_edge
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import Size
from fcdn_edge.video.frames import Frame, Source
from tests.helpers import get_cli_error, run_cli_json


def test_uint8_rgb_frames_of_any_size_and_stride_are_accepted_and_others_rejected(segmenter):
    frame = StreetScene(0).render(0, Size(333, 201))[0]
    assert segmenter(frame).shape == (201, 333)
    assert segmenter(frame[:1, :1]).shape == (1, 1)
    assert (segmenter(frame[:, ::-1]) == segmenter(frame[:, ::-1].copy())).all()
    for invalid_frame in (frame / 255, frame[..., 0], frame[:0], None):
        with pytest.raises(fcdn_edge.InputError, match="uint8 RGB"):
            segmenter(invalid_frame)


def test_closing_a_stream_early_releases_its_threads_and_files(clip_path, segmenter):
    for result in segmenter.stream([clip_path] * 50):
        if result.index == 3:
            break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fcdn-infer")]
    assert clip_path not in {path.resolve() for path in Path("/proc/self/fd").glob("*")}


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_frames_read_before_a_source_error_are_all_yielded(segmenter, monkeypatch, batch):
    class FailingSource(Source):
        def read(self, include_audio=False):
            yield from (Frame(np.zeros((8, 8, 3), np.uint8), time, 1) for time in range(5))
            raise OSError("the device was removed")

    monkeypatch.setattr(segmenter.backends, "batch_size", batch)
    timestamps = []
    with pytest.raises(OSError, match="was removed"):
        for result in segmenter.stream(FailingSource()):
            timestamps.append(result.time)
    assert timestamps == [0, 1, 2, 3, 4]


def test_size_and_precision_can_be_overridden_for_weights_but_not_for_an_export(
    clip_path, small_model
):
    options = "--video", clip_path, "--frames", 2, "--size", "64x32", "--fp32"
    assert run_cli_json("run", *options)["backend"] == "onnxruntime"
    assert "is int8 at 96x64" in get_cli_error("run", *options, "--model", small_model)


@pytest.mark.parametrize("size", [Size(96, 64), Size(50, 70), Size(401, 263)])
def test_a_channel_reversed_view_gives_the_same_mask_as_a_contiguous_array(segmenter, size):
    rgb = StreetScene(0).render(0, size)[0]
    bgr = rgb[..., ::-1].copy()
    assert (segmenter(bgr[..., ::-1]) == segmenter(rgb)).all()
