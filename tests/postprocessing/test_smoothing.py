"""Temporal smoothing, on a textured scene whose true masks are known."""

import cv2
import numpy as np
import pytest

from fcdn_edge.postprocessing.smoothing import TemporalSmoother
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.postprocessor import Postprocessor
from fcdn_edge.video.results import Result

SHAPE = (96, 160)


def generate_texture(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (12, 30, 1), np.uint8).repeat(3, 2)
    return cv2.resize(noise, (240, 96), interpolation=cv2.INTER_CUBIC)


def create_outputs(class_index, confidence):
    return np.full(SHAPE, class_index, np.uint8), np.full(SHAPE, confidence, np.float32)


@pytest.mark.parametrize("pixels_per_frame", [0, 4])
def test_uncertain_errors_are_corrected_without_a_trail(pixels_per_frame):
    rng = np.random.default_rng(0)
    texture = generate_texture(0)
    labels = np.tile(np.arange(240, dtype=np.uint8) // 12 % 3, (96, 1))
    smoother = TemporalSmoother()
    for index in range(10):
        columns = slice(index * pixels_per_frame, index * pixels_per_frame + 160)
        expected = labels[:, columns]
        is_wrong = rng.random(SHAPE) < 0.2
        mask = np.where(is_wrong, np.uint8(7), expected)
        confidence = np.where(is_wrong, 0.5, 0.65).astype(np.float32)
        actual = smoother.smooth_mask(texture[:, columns], mask, confidence)
        assert np.array_equal(mask == 7, is_wrong)
    assert (actual != expected).mean() < 0.05


def test_a_confident_class_is_immediate_and_a_persistent_class_follows():
    frame = generate_texture(0)[:, :160]
    smoother = TemporalSmoother()
    inputs = [(1, 1.0), (1, 1.0), (2, 0.76), (2, 1.0), *[(3, 0.65)] * 4]
    classes = [smoother.smooth_mask(frame, *create_outputs(*pair))[40, 40] for pair in inputs]
    assert classes == [1, 1, 2, 2, 2, 2, 3, 3]


@pytest.mark.parametrize("brightness", [1, 0.15])
def test_a_cut_or_another_size_leaves_nothing_of_earlier_frames(brightness):
    first, second = ((generate_texture(seed) * brightness).astype(np.uint8) for seed in (0, 1))
    smoother = TemporalSmoother()
    smoother.smooth_mask(first, *create_outputs(1, 1.0))
    assert (smoother.smooth_mask(second, *create_outputs(2, 0.3)) == 2).all()
    mask, confidence = create_outputs(3, 0.3)
    assert (smoother.smooth_mask(second, mask[:32, :32], confidence[:32, :32]) == 3).all()


@pytest.mark.parametrize(
    "file_names, interval, is_smoothed",
    [
        (["a.mp4", "a.mp4"], 0.04, True),
        (["a.mp4", "b.mp4"], 0.04, False),
        (["a.mp4", "a.mp4"], 1, False),
        (["1.png", "2.png"], 0.04, True),
        (["a.mp4", "1.png"], 0.04, False),
    ],
)
def test_smoothing_restarts_between_recordings(file_names, interval, is_smoothed):
    image = generate_texture(0)[:, :160]
    postprocessor = Postprocessor(smooth=True, keep_confidence=True)
    for index, (file_name, probability) in enumerate(zip(file_names, [0.9, 0.6], strict=True)):
        frame = Frame(image, index * interval, 0.04, "still" if ".png" in file_name else None)
        frame.source_name = file_name
        mask, confidence = create_outputs(index, probability)
        outputs = {"mask": mask, "confidence": confidence}
        result = postprocessor.process_result(Result(frame, index, outputs))
    assert (result.mask == (0 if is_smoothed else 1)).all()
    assert result.confidence == pytest.approx(0.4 if is_smoothed else 0.6)
