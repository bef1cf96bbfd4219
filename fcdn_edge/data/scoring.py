"""Scores a model on a dataset that may label only some of the model's classes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from fcdn_edge.data.dataset import BACKGROUND_NAME, Dataset
from fcdn_edge.errors import InputError
from fcdn_edge.metrics import Scores, score_masks
from fcdn_edge.types import IGNORE_INDEX, Classes

# Takes `(labels, mask)` for each frame, as `score_masks` does.
MaskScorer = Callable[[Iterable[tuple[np.ndarray, np.ndarray]]], Scores]


def prepare_scoring(dataset: Dataset, classes: Classes) -> tuple[Dataset, MaskScorer]:
    """Return `dataset` with labels that index a model's `classes`, and the scorer of its masks.

    A class that the dataset lacks has no IoU, and is not part of the mean. If the dataset has a
    background, those classes are taken to be part of it: predicting one of them on the background
    is correct, and predicting one of the dataset's own classes there is a false positive. The
    returned dataset then has the background after `classes`, unless it is one of them.

    Raises:
        InputError: The dataset has a class that the model lacks.
    """
    dataset_names = {name.casefold() for name in dataset.classes.names}
    model_names = [name.casefold() for name in classes.names]
    lacking_indices = [index for index, name in enumerate(model_names) if name not in dataset_names]
    aligned_dataset = dataset.align_classes(classes)
    if BACKGROUND_NAME not in dataset_names or not lacking_indices or len(classes) == IGNORE_INDEX:
        return aligned_dataset, partial(score_masks, class_names=classes.names)

    if BACKGROUND_NAME not in model_names:
        model_names.append(BACKGROUND_NAME)
        aligned_dataset = dataset.align_classes(
            Classes((*classes.names, BACKGROUND_NAME), (*classes.colours, (0, 0, 0)))
        )
    lookup_table = np.arange(256, dtype=np.uint8)
    lookup_table[lacking_indices] = model_names.index(BACKGROUND_NAME)

    def score_merged_masks(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> Scores:
        merged_pairs = ((labels, cv2.LUT(mask, lookup_table)) for labels, mask in pairs)
        scores = score_masks(merged_pairs, aligned_dataset.classes.names)
        iou = {name: scores.iou[name] for name in classes.names}
        present_ious = [value for value in iou.values() if value is not None]
        if not present_ious:
            raise InputError(
                f"the {scores.frames} frames to be scored have only background pixels",
                remedy="check their masks and --class-map",
            )
        return replace(scores, miou=float(np.mean(present_ious)), iou=iou)

    return aligned_dataset, score_merged_masks
