"""Score a model on a labeled dataset."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import overload

import numpy as np

from fcdn_edge.calib.accuracy_gate import read_resized_sample
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.data.scoring import prepare_scoring
from fcdn_edge.metrics import Scores
from fcdn_edge.runtime.classifier import Classifier
from fcdn_edge.runtime.classifier_evaluation import ClassifierEvaluation, evaluate_classifier
from fcdn_edge.runtime.runner import Runner
from fcdn_edge.runtime.segmenter import Segmenter
from fcdn_edge.types import Size, Task
from fcdn_edge.utils.concurrency import READER_COUNT, map_concurrently
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.progress import create_progress_bar

_ArrayPair = tuple[np.ndarray, np.ndarray]


@overload
def evaluate(
    segmenter: Segmenter, data: PathLike, split: str = ..., class_map: PathLike | None = ...
) -> Scores: ...


@overload
def evaluate(segmenter: Classifier, data: PathLike, split: str = ...) -> ClassifierEvaluation: ...


def evaluate(
    segmenter: Runner, data: PathLike, split: str = "val", class_map: PathLike | None = None
) -> Scores | ClassifierEvaluation:
    """Return the scores of a model on one split. Masks are compared at the labels' size.

    The dataset may have only some of the model's classes; see `prepare_scoring` and
    `ClassificationDataset.align_classes`.

    Args:
        segmenter: The Segmenter or the Classifier to score.
        data: A labeled dataset's directory, or "camvid".
        split: "train", "val" or "test".
        class_map: For a Segmenter, a file that merges, renames or ignores the dataset's classes,
            or "cityscapes".

    Raises:
        InputError: The dataset is unreadable, lacks `split`, or has a class that the model lacks.
    """
    return _EVALUATORS[segmenter.task](segmenter, data, split, class_map)


def _evaluate_segmenter(
    segmenter: Segmenter, data: PathLike, split: str, class_map: PathLike | None
) -> Scores:
    dataset, score_masks = prepare_scoring(open_dataset(data, class_map), segmenter.classes)
    samples = dataset.get_split(split)
    read_pair = partial(read_resized_sample, dataset, metadata=segmenter.model.metadata)

    def get_input_size(pair: _ArrayPair) -> Size:
        frame, _ = pair
        return Size.from_image(frame)

    def predict_mask(pair: _ArrayPair) -> _ArrayPair:
        frame, labels = pair
        return labels, segmenter.backends.infer_batch([frame])[0]

    with closing(map_concurrently(read_pair, samples, READER_COUNT)) as pairs:
        predictions = segmenter.backends.map_items(predict_mask, pairs, get_input_size)
        return score_masks(create_progress_bar("Scoring", predictions, total=len(samples)))


_EVALUATORS: dict[Task, Callable[..., Scores | ClassifierEvaluation]] = {
    "segment": _evaluate_segmenter,
    "classify": evaluate_classifier,
}
