"""Tests scoring masks and logits against labels."""

import numpy as np
import pytest

from fcdn_edge.errors import InputError
from fcdn_edge.metrics import ConfusionMatrix, Scores, score_logits, score_masks


def test_masks_are_scored_at_the_size_of_their_labels():
    labels = np.array([[0, 0, 0, 1], [0, 0, 255, 255]], np.uint8)
    mask = np.array([[0, 1]], np.uint8)
    class_names = ("a", "b", "c")
    scores = score_masks([(labels, mask)] * 2, class_names)
    assert scores == Scores(65, 500 / 6, {"a": 80, "b": 50, "c": None}, 2)
    scores = score_masks([(labels, mask)], class_names, min_class_fraction=0.2)
    assert scores == Scores(80, 500 / 6, {"a": 80, "b": None, "c": None}, 1)


def test_iou_accumulates_over_frames_and_excludes_void_pixels_and_absent_classes():
    matrix = ConfusionMatrix(("a", "b", "c"))
    matrix.update(np.array([0, 0, 1, 255], np.uint8), np.array([0, 1, 1, 2], np.uint8))
    matrix.update(np.array([0, 1], np.uint8), np.array([0, 2], np.uint8))
    scores = matrix.compute_scores()
    assert scores.iou == pytest.approx({"a": 200 / 3, "b": 100 / 3, "c": None})
    assert (scores.miou, scores.pixel_accuracy) == pytest.approx((50, 60))


@pytest.mark.parametrize("seed", range(5))
def test_counts_equal_those_of_each_pixel(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(np.uint8([0, 1, 199, 255]), (7, 5)).repeat(3, axis=1)
    mask = rng.choice(np.uint8([0, 1, 199]), (7, 3)).repeat(5, axis=1)
    expected = np.zeros((256, 200), int)
    np.add.at(expected, (labels, mask), 1)
    matrix = ConfusionMatrix(tuple(map(str, range(200))))
    matrix.update(labels, mask)
    assert np.array_equal(matrix.counts, expected[:200])


@pytest.mark.parametrize("class_count", [3, 12])
def test_classification_scores_equal_those_of_each_image(class_count):
    rng = np.random.default_rng(class_count)
    labels = rng.integers(1, class_count, 200)
    logits = rng.integers(0, 4, (200, class_count)).astype("f4")  # with many ties
    names = tuple(map(str, range(class_count)))
    scores = score_logits(labels, logits, names)
    pairs = list(zip(labels, logits, strict=True))
    ranks = np.array([(row > row[i]).sum() + (row[:i] == row[i]).sum() for i, row in pairs])
    assert (scores.top1, scores.top5) == ((ranks < 1).sum() / 2, (ranks < 5).sum() / 2)
    assert scores.images == 200
    assert scores.recall["0"] is None
    assert scores.recall["2"] == pytest.approx(100 * (ranks[labels == 2] == 0).mean())
    assert scores.confusion[2] == [(logits[labels == 2].argmax(1) == int(i)).sum() for i in names]


def test_scoring_no_images_is_an_error():
    with pytest.raises(InputError, match="no images"):
        score_logits(np.zeros(0, int), np.zeros((0, 2)), ("a", "b"))
