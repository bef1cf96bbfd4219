"""The classifier's gate, on logits whose true drop is known."""

import numpy as np
import pytest

from fcdn_edge.calib.accuracy_gate import AccuracyBounds
from fcdn_edge.calib.classifier_gate import compare_logits
from fcdn_edge.errors import InputError

CLASS_NAMES = [f"c{index}" for index in range(10)]


def compare(logits, reference_logits, labels, **bounds):
    return compare_logits(
        logits, reference_logits, labels, CLASS_NAMES, AccuracyBounds(**bounds), "data", "cpu"
    )


def create_logits(classes):
    return 5 * np.eye(len(CLASS_NAMES))[classes]


@pytest.mark.parametrize(("lost_count", "expected_classes"), [(1, []), (2, []), (10, ["c0"])])
def test_a_class_fails_only_by_more_than_chance(lost_count, expected_classes):
    labels = np.repeat([0, 1, 2], [20, 2000, 2000])
    classes = labels.copy()
    classes[:lost_count] = 1
    accuracy = compare(create_logits(classes), create_logits(labels), labels)
    assert accuracy.recall["c0"].drop == pytest.approx(5 * lost_count)
    assert list(accuracy.failing_classes) == expected_classes
    assert accuracy.passed == (not expected_classes)


def test_a_class_is_unchecked_if_losing_all_its_images_could_be_chance():
    labels = np.repeat([0, 1, 2], [2, 30, 30])
    classes = np.minimum(labels, 1)  # the reference never finds class 2
    accuracy = compare(create_logits(classes), create_logits(classes), labels)
    assert list(accuracy.recall) == ["c1"]


@pytest.mark.parametrize(
    ("image_count", "true_drop", "min_failures", "max_failures"),
    [(200, 0.5, 0, 24), (2000, 0.5, 0, 24), (2000, 3, 290, 300), (30, 50, 295, 300)],
)
def test_the_failure_rate_follows_the_true_drop(image_count, true_drop, min_failures, max_failures):
    rng = np.random.default_rng(0)
    labels = np.zeros(image_count, int)
    lost_share = 0.02 + true_drop / 100  # near ties move 2% of the images in each direction
    failure_count = 0
    for _ in range(300):
        cells = rng.choice(3, image_count, p=[0.98 - lost_share, lost_share, 0.02])
        logits, reference_logits = (create_logits(1 * (cells == cell)) for cell in (1, 2))
        failure_count += not compare(logits, reference_logits, labels, worst=100).passed
    assert min_failures <= failure_count <= max_failures


@pytest.mark.parametrize(("probability_ratio", "expected_agreement"), [(2.9, 100), (3.1, 0)])
def test_without_labels_either_class_of_a_near_tie_agrees(probability_ratio, expected_agreement):
    reference_logits = create_logits([0] * 20)
    reference_logits[:, 1] = 5 - np.log(probability_ratio)
    accuracy = compare(create_logits([1] * 20), reference_logits, None)
    assert (accuracy.top1.exported, accuracy.same_top1) == (expected_agreement, 0)
    assert accuracy.passed == bool(expected_agreement)


def test_logits_that_are_not_finite_fail():
    reference_logits = create_logits([0] * 20)
    assert not compare(reference_logits * np.nan, reference_logits, None).passed


def test_labels_that_the_reference_never_matches_are_refused():
    logits = create_logits([0] * 50)
    with pytest.raises(InputError, match="data has 0 in 50"):
        compare(logits, logits, np.ones(50, int))
