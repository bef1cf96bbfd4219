"""Scores masks and classifications.

Intersection over union (IoU) is accumulated over a whole split, as in the paper.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.resizing import resize_mask
from fcdn_edge.types import Size


@dataclass(frozen=True)
class Scores:
    """The accuracy of predicted masks. The field names are stored keys.

    Attributes:
        miou: The mean of the values of `iou` that are not None, in percent.
        pixel_accuracy: The percentage of labelled pixels that were predicted correctly.
        iou: Each class's IoU in percent, or None if the class is absent from the labels.
        frames: The number of frames scored.
    """

    miou: float
    pixel_accuracy: float
    iou: dict[str, float | None]
    frames: int


class ConfusionMatrix:
    """Accumulates pixel counts in `counts[label, prediction]` for the classes `class_names`."""

    def __init__(self, class_names: tuple[str, ...]) -> None:
        self.class_names = class_names
        self.counts = np.zeros((len(class_names), len(class_names)), np.int64)
        self.frame_count = 0

    def update(self, labels: np.ndarray, mask: np.ndarray) -> None:
        """Add one frame's `labels` and predicted `mask`, which are uint8 arrays of one shape.

        Pixels whose label is not a class index, such as IGNORE_INDEX, are not counted.
        """
        class_count = len(self.class_names)
        labels = labels.ravel()
        mask = mask.ravel()
        # Both have long runs of one value, so each run is counted once, weighted by its length.
        is_run_start = np.r_[True, (labels[1:] != labels[:-1]) | (mask[1:] != mask[:-1])]
        run_starts = np.flatnonzero(is_run_start)
        cell_indices = labels[run_starts].astype(np.intp) * class_count + mask[run_starts]
        run_lengths = np.diff(run_starts, append=len(labels))
        counts = np.bincount(cell_indices, run_lengths, class_count**2).astype(np.int64)
        self.counts += counts[: class_count**2].reshape(class_count, class_count)
        self.frame_count += 1

    def compute_scores(self, min_class_fraction: float = 0) -> Scores:
        """Return the scores of the frames added so far.

        A class with at most `min_class_fraction` of the labelled pixels counts as absent.

        Raises:
            InputError: No pixel is labelled.
        """
        intersections = self.counts.diagonal()
        label_counts = self.counts.sum(1)
        if not label_counts.any():
            raise InputError(
                f"the {self.frame_count} frames to be scored have no labelled pixel",
                remedy="check that their masks contain classes other than void",
            )
        unions = label_counts + self.counts.sum(0) - intersections
        iou = 100 * intersections / np.maximum(unions, 1)
        is_present = label_counts > min_class_fraction * label_counts.sum()
        return Scores(
            miou=float(iou[is_present].mean()),
            pixel_accuracy=float(100 * intersections.sum() / label_counts.sum()),
            iou={
                name: float(iou[index]) if is_present[index] else None
                for index, name in enumerate(self.class_names)
            },
            frames=self.frame_count,
        )


def score_masks(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]],
    class_names: tuple[str, ...],
    min_class_fraction: float = 0,
) -> Scores:
    """Score predicted masks against their labels, at the labels' size.

    Args:
        pairs: `(labels, mask)` for each frame, both uint8 [height, width] arrays of class
            indices. Each mask is resized to the size of its labels.
        class_names: The name of each class, in index order.
        min_class_fraction: A class is scored only if it has more than this fraction of the
            labelled pixels.

    Raises:
        InputError: No pixel is labelled.
    """
    matrix = ConfusionMatrix(class_names)
    for labels, mask in pairs:
        matrix.update(labels, resize_mask(mask, Size.from_image(labels)))
    return matrix.compute_scores(min_class_fraction)


@dataclass(frozen=True)
class ClassificationScores:
    """The accuracy of a classifier, in percent. The field names are stored keys.

    Attributes:
        top1: The percentage of images whose label has the highest logit.
        top5: The percentage of images whose label has one of the five highest logits.
        recall: The top-1 accuracy on the images of each class, or None if it has none.
        confusion: The image counts `confusion[label][prediction]`.
        images: The number of images scored.
    """

    top1: float
    top5: float
    recall: dict[str, float | None]
    confusion: list[list[int]] = field(repr=False)
    images: int


def rank_classes(logits: np.ndarray) -> np.ndarray:
    """Return class indices by descending logit, on the last axis. Ties break as in `argmax`."""
    return np.argsort(-logits, axis=-1, kind="stable")


def score_logits(
    labels: np.ndarray, logits: np.ndarray, class_names: tuple[str, ...]
) -> ClassificationScores:
    """Score `logits` [n, classes] against the class indices `labels` [n].

    Raises:
        InputError: `labels` is empty.
    """
    if not len(labels):
        raise InputError("there are no images to score")
    top_classes = np.array([rank_classes(row)[:5].tolist() for row in logits])
    is_correct = top_classes == np.asarray(labels)[:, None]
    confusion = np.zeros((len(class_names), len(class_names)), np.int64)
    np.add.at(confusion, (labels, top_classes[:, 0]), 1)
    counts = zip(class_names, confusion.diagonal().tolist(), confusion.sum(1).tolist(), strict=True)
    return ClassificationScores(
        top1=float(100 * is_correct[:, 0].sum() / len(labels)),
        top5=float(100 * is_correct.sum() / len(labels)),
        recall={name: 100 * correct / total if total else None for name, correct, total in counts},
        confusion=confusion.tolist(),
        images=len(labels),
    )
