"""Score a classifier on a labeled dataset."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from fcdn_edge.data.classification import (
    LabeledImages,
    open_classification_dataset,
)
from fcdn_edge.errors import InputError
from fcdn_edge.metrics import ClassificationScores, score_logits
from fcdn_edge.runtime.classifier import Classifier
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.progress import create_progress_bar


@dataclass(frozen=True)
class ClassifierEvaluation(ClassificationScores):
    """A classifier's scores, and in `exit_shares` the fraction of the images at each exit."""

    exit_shares: list[float]


def evaluate_classifier(
    classifier: Classifier, data: PathLike, split: str, class_map: PathLike | None
) -> ClassifierEvaluation:
    """Return the scores of `classifier` on one split. `evaluate` describes the arguments."""
    if class_map is not None:
        raise InputError("class_map cannot be used with a classifier")
    dataset = open_classification_dataset(data).align_classes(classifier.classes)
    return score_images(classifier, dataset.get_split(split))


def score_images(classifier: Classifier, images: LabeledImages) -> ClassifierEvaluation:
    """Return the scores of `classifier` on `images`, whose labels index its classes."""

    def read_input(index: int) -> np.ndarray:
        return classifier.prepare_input(images.read_image(index))

    with closing(classifier.classify_items(range(len(images)), read_input)) as classifications:
        results = list(
            create_progress_bar("Scoring", classifications, total=len(images), unit=" images")
        )
    logits = np.stack([result.logits for result in results])
    scores = score_logits(images.labels, logits, classifier.classes.names)
    exit_counts = np.bincount(
        [result.exit_index for result in results], None, classifier.exit_count
    )
    return ClassifierEvaluation(**vars(scores), exit_shares=(exit_counts / len(images)).tolist())
