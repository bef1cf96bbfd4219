"""Compare an exported classifier's logits with those of its FP32 reference.

One image is several points of a class's recall, so a measured drop can exceed its bound by chance.
The bounds therefore apply to each drop's lower confidence limit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from fcdn_edge.calib.accuracy_gate import AccuracyBounds
from fcdn_edge.errors import InputError

# The probability of refusing a model whose true drop equals the bound. The classes share it.
SIGNIFICANCE_LEVEL = 0.05
MIN_GATE_IMAGES = 10  # that FP32 classifies correctly
# A sound INT8 DenseNet-121 reverses probabilities of 2:1 on up to 1% of images, but not of 3:1.
MAX_TIE_MARGIN = math.log(3)


@dataclass(frozen=True)
class ScoreDrop:
    """Two models' percentages of correct results on the same images. Field names are stored keys.

    Attributes:
        images: The number of images.
        fp32: The score of the reference.
        exported: The score of the exported model.
        drop: The points that the exported model loses.
        min_drop: The lower confidence limit of `drop`.
    """

    images: int
    fp32: float
    exported: float
    drop: float
    min_drop: float


@dataclass(frozen=True)
class EarlyExitReport:
    """The behavior of an export with a budget, on the gate's images. Field names are stored keys.

    Attributes:
        budget: The largest mean cost that was allowed.
        mean_cost: The mean fraction of the multiply-adds of the network with only its last exit.
        last_exit_top1: That network's top-1 in the exported precision, or None without labels.
        same_as_last_exit: The percentage of images that get the same class from that network.
        exits: The index of each exported exit among those of the weights.
        thresholds: The confidence at which an image stops at each of `exits` but the last.
        costs: The cost of stopping at each of `exits`.
        shares: The fraction of the images that stops at each of `exits`.
    """

    budget: float
    mean_cost: float
    last_exit_top1: float | None
    same_as_last_exit: float
    exits: list[int]
    thresholds: list[float]
    costs: list[float]
    shares: list[float]


@dataclass(frozen=True)
class ClassifierAccuracy:
    """The scores of a classifier and of its FP32 reference. The field names are stored keys.

    Attributes:
        against: What both models were scored against. `_mark_correct` defines the scores.
        data: The name of the images that were scored.
        backend: The name of the backend that ran the exported model.
        top1: The top-1 accuracy, or without labels the agreement with FP32.
        recall: The recall of each class that has enough labeled images to exceed its bound.
        same_top1: The percentage of images to which both models assign exactly the same class.
        bounds: The bounds that `passed` applies.
        early_exit: The exits, if the export has a budget.
    """

    against: Literal["labels", "fp32 classes"]
    data: str
    backend: str
    top1: ScoreDrop
    recall: dict[str, ScoreDrop]
    same_top1: float
    bounds: AccuracyBounds
    early_exit: EarlyExitReport | None = None

    @property
    def failing_classes(self) -> dict[str, ScoreDrop]:
        """The elements of `recall` that exceed `bounds.worst`."""
        bound = self.bounds.worst
        return {name: score for name, score in self.recall.items() if score.min_drop > bound}

    @property
    def passed(self) -> bool:
        """Whether neither `top1` nor any class's recall exceeds its bound."""
        return self.top1.min_drop <= self.bounds.mean and not self.failing_classes


def _mark_correct(
    logits: np.ndarray, reference_logits: np.ndarray, labels: np.ndarray | None
) -> np.ndarray:
    """Return whether the top class of each row of `logits` [n, classes] is correct.

    Without `labels`, a class is correct if `reference_logits` give it a third of the probability
    of their top class, so that either side of a near tie is. A row with NaN or infinity is not.
    """
    classes = logits.argmax(1)
    if labels is None:
        selected_logits = reference_logits[np.arange(len(classes)), classes]
        is_correct = reference_logits.max(1) - selected_logits <= MAX_TIE_MARGIN
    else:
        is_correct = classes == labels
    return is_correct & np.isfinite(logits).all(1)


def compare_logits(
    logits: np.ndarray,
    reference_logits: np.ndarray,
    labels: np.ndarray | None,
    class_names: Sequence[str],
    bounds: AccuracyBounds,
    data_name: str,
    backend_name: str,
) -> ClassifierAccuracy:
    """Return the comparison of `logits` with `reference_logits`, both [n, classes].

    Raises:
        InputError: The reference is correct on too few images to show a broken export.
    """
    is_correct = _mark_correct(logits, reference_logits, labels)
    is_reference_correct = _mark_correct(reference_logits, reference_logits, labels)
    if is_reference_correct.sum() < MIN_GATE_IMAGES:
        raise InputError(
            f"the accuracy gate needs at least {MIN_GATE_IMAGES} images that FP32 classifies "
            f"correctly, and {data_name} has {is_reference_correct.sum()} in {len(logits)}",
            remedy="give more images, and check that their classes are the model's",
        )
    recall = {}
    present_labels: list[int] = [] if labels is None else np.unique(labels).tolist()
    for label in present_labels:
        is_member = labels == label
        reference = is_reference_correct[is_member]
        level = SIGNIFICANCE_LEVEL / len(present_labels)
        if _measure_drop(reference, np.zeros_like(reference), level).min_drop > bounds.worst:
            recall[class_names[label]] = _measure_drop(reference, is_correct[is_member], level)
    return ClassifierAccuracy(
        against="fp32 classes" if labels is None else "labels",
        data=data_name,
        backend=backend_name,
        top1=_measure_drop(is_reference_correct, is_correct, SIGNIFICANCE_LEVEL),
        recall=recall,
        same_top1=100 * float(np.mean(logits.argmax(1) == reference_logits.argmax(1))),
        bounds=bounds,
    )


def _measure_drop(
    is_reference_correct: np.ndarray, is_correct: np.ndarray, significance_level: float
) -> ScoreDrop:
    """Return the drop, with Agresti and Min's (2005) one-sided limit for paired proportions."""
    image_count = len(is_correct)
    lost_count = int((is_reference_correct & ~is_correct).sum())
    gained_count = int((is_correct & ~is_reference_correct).sum())
    net_count = lost_count - gained_count
    adjusted_count = image_count + 2  # each cell of the 2x2 table gains half an image
    deviation = math.sqrt(lost_count + gained_count + 1 - net_count**2 / adjusted_count)
    margin = NormalDist().inv_cdf(1 - significance_level) * deviation
    return ScoreDrop(
        images=image_count,
        fp32=100 * float(is_reference_correct.mean()),
        exported=100 * float(is_correct.mean()),
        drop=100 * net_count / image_count,
        min_drop=100 * (net_count - margin) / adjusted_count,
    )
