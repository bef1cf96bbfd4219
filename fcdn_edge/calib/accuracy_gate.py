"""Compare an exported model with its FP32 reference, on frames that calibration did not use."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fcdn_edge import defaults
from fcdn_edge.backends.base import Backend, Outputs
from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.backends.pool import WORKER_COUNT, BackendPool
from fcdn_edge.data.dataset import Dataset, Sample
from fcdn_edge.data.scoring import MaskScorer
from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import count_level_channels, get_level_size
from fcdn_edge.metrics import Scores, score_masks
from fcdn_edge.model.weights import Weights
from fcdn_edge.onnx_model.serialization import Model, ModelMetadata
from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import IGNORE_INDEX, Size
from fcdn_edge.utils.concurrency import READER_COUNT, count_usable_cores, map_concurrently
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import sample_evenly

# Up to this number of feature values per frame, running two FP32 frames concurrently is faster and
# needs little memory.
MAX_CONCURRENT_FEATURE_COUNT = 2**25
MAX_VALIDATION_FRAMES = 256
# Without labels, the FP32 masks are pseudo-labels. Where the probabilities of the top two classes
# are closer than 2:1, either class is acceptable, so the pixel is ignored, up to 10% of a frame.
MIN_LOGIT_MARGIN = float(np.log(2))
MAX_IGNORED_PERCENT = 10
# A class with at most this fraction of the pseudo-labels is noise, and counts as absent.
MIN_PSEUDO_LABEL_FRACTION = 2e-3

# Returns a frame, uint8 RGB [H, W, 3] at the network's input size, and its labels, uint8 at their
# original size. The labels are None for unlabeled frames.
SampleReader = Callable[[], tuple[np.ndarray, np.ndarray | None]]
Output = TypeVar("Output")


@dataclass(frozen=True)
class AccuracyBounds:
    """The largest IoU drops, in points, that an export may have. The field names are stored keys.

    Attributes:
        mean: The bound on the drop in mean IoU.
        worst: The bound on the drop of each class.

    Raises:
        InputError: A bound is negative or NaN.
    """

    mean: float = defaults.MAX_DROP
    worst: float = defaults.MAX_CLASS_DROP

    def __post_init__(self) -> None:
        for name, bound in (("max_drop", self.mean), ("max_class_drop", self.worst)):
            if not bound >= 0:
                raise InputError(f"{name} must be at least 0, got {bound}")


@dataclass(frozen=True)
class AccuracyResult:
    """The scores of a model and of its FP32 reference. The field names are stored keys.

    Attributes:
        against: What both models were scored against.
        data: The name of the frames that were scored.
        backend: The name of the backend that ran the exported model.
        size: The model's base size.
        fp32: The scores of the reference.
        exported: The scores of the exported model.
        drop: The points of mean IoU that the exported model loses.
        class_drops: The points of IoU lost by each class, or None if the class is absent.
        same_pixels: The percentage of pixels to which both models assign the same class.
        bounds: The bounds that `passed` applies.
        input_sizes: The sizes at which the frames ran. It is empty in older files, whose frames all
            ran at `size`.
    """

    against: Literal["labels", "fp32 masks"]
    data: str
    backend: str
    size: Size
    fp32: Scores
    exported: Scores
    drop: float
    class_drops: dict[str, float | None]
    same_pixels: float
    bounds: AccuracyBounds
    input_sizes: tuple[Size, ...] = ()

    @property
    def failing_classes(self) -> dict[str, float]:
        """The drop of each class that exceeds `bounds.worst`, by class name."""
        return {name: drop for name, drop in self._list_scored_drops() if drop > self.bounds.worst}

    @property
    def passed(self) -> bool:
        """Whether the mean drop and the drop of every class are within `bounds`."""
        return self.drop <= self.bounds.mean and not self.failing_classes

    @property
    def worst_class(self) -> tuple[str, float]:
        """The name and the drop of the class with the largest drop."""
        return max(self._list_scored_drops(), key=lambda item: item[1])

    def get_input_sizes(self) -> tuple[Size, ...]:
        """Return the sizes at which the frames ran, also for a result from an older file."""
        return self.input_sizes or (self.size,)

    def describes_model(self, metadata: ModelMetadata) -> bool:
        """Return whether this result of fully quantized weights applies to a model of them.

        It does if the model has no floating-point steps, and would run the scored frames at the
        sizes at which they ran.
        """
        if metadata.float_steps:
            return False
        if metadata.keep_aspect_ratio:
            return metadata.size == self.size
        return self.get_input_sizes() == (metadata.size,)

    def _list_scored_drops(self) -> list[tuple[str, float]]:
        return [(name, drop) for name, drop in self.class_drops.items() if drop is not None]


def get_recorded_accuracy(weights: Weights) -> AccuracyResult:
    """Return the INT8 accuracy that was measured with the calibration stored in `weights`.

    Every weights file that has a calibration also has this result.

    Raises:
        InputError: The result is missing or malformed.
    """
    try:
        return TypeAdapter(AccuracyResult).validate_python(weights.metadata.notes.get("int8"))
    except ValidationError as error:
        raise InputError(
            "the INT8 accuracy recorded in the weights is damaged", remedy="export with --data"
        ) from error


def read_resized_sample(
    dataset: Dataset, sample: Sample, metadata: ModelMetadata
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame of `sample` at the input size that `metadata` selects, and its labels.

    The frame is uint8 RGB [H, W, 3]. The labels are uint8, and keep their original size.
    """
    frame, labels = dataset.read_pair(sample)
    return resize_frame(frame, metadata.select_input_size(Size.from_image(frame))), labels


def get_validation_readers(dataset: Dataset, metadata: ModelMetadata) -> list[SampleReader]:
    """Return readers for up to `MAX_VALIDATION_FRAMES` evenly spaced samples of the val split."""
    samples = sample_evenly(dataset.get_split("val"), MAX_VALIDATION_FRAMES)
    return [partial(read_resized_sample, dataset, sample, metadata) for sample in samples]


class AccuracyGate:
    """Scores an FP32 model once, and then compares any number of candidate models with it.

    Args:
        reference: The FP32 model, which the constructor runs on ONNX Runtime.
        sample_readers: One reader for each frame. Either all frames have labels, or none has.
        data_name: The name of the frames, for `AccuracyResult.data`.
        threads: The number of CPU threads for the reference, or None for all usable cores.
        scorer: The result of `prepare_scoring`, if the labels may lack some of the classes.

    Attributes:
        size: The base size of `reference`.
        input_sizes: The size at which each frame runs.
        reference_scores: The scores of `reference`.
        changed_pixel_fractions: For each frame, the fraction of pixels in which the most recently
            evaluated candidate differs from `reference`.
    """

    def __init__(
        self,
        reference: Model,
        sample_readers: Sequence[SampleReader],
        data_name: str,
        threads: int | None = None,
        scorer: MaskScorer | None = None,
    ) -> None:
        self.reference = reference
        self.size = reference.metadata.size
        self.input_sizes: list[Size] = []
        self.changed_pixel_fractions: list[float] = []
        self._sample_readers = sample_readers
        self._data_name = data_name
        self._class_names = reference.metadata.classes.names
        _, first_labels = sample_readers[0]()
        self._has_labels = first_labels is not None
        self._score_masks = scorer or partial(
            score_masks,
            class_names=self._class_names,
            min_class_fraction=0 if self._has_labels else MIN_PSEUDO_LABEL_FRACTION,
        )
        self._reference_masks: list[bytes] = []  # compressed, as are the pseudo-labels
        self._pseudo_labels: list[bytes] = []
        self.reference_scores = self._score_reference(threads or count_usable_cores())

    def get_frame(self, index: int) -> np.ndarray:
        """Read frame `index`, and return it as uint8 RGB [H, W, 3] at its input size."""
        frame, _ = self._sample_readers[index]()
        return frame

    def get_reference_mask(self, index: int) -> np.ndarray:
        """Return the FP32 mask of frame `index`, as read-only uint8 [H, W] at its input size."""
        return _decompress_mask(self._reference_masks[index], self.input_sizes[index])

    def evaluate_backend(self, backends: BackendPool, bounds: AccuracyBounds) -> AccuracyResult:
        """Score the model that `backends` runs, and return its comparison with the reference.

        This also replaces `changed_pixel_fractions`. A model that exceeds `bounds` raises no error:
        the result's `passed` is false.
        """
        self.changed_pixel_fractions = []
        pairs = self._infer_candidate(backends)
        scores = self._score_masks(pairs)
        class_drops: dict[str, float | None] = dict.fromkeys(self._class_names)
        for name, reference_iou in self.reference_scores.iou.items():
            candidate_iou = scores.iou[name]
            if reference_iou is not None and candidate_iou is not None:
                class_drops[name] = reference_iou - candidate_iou
        return AccuracyResult(
            against="labels" if self._has_labels else "fp32 masks",
            data=self._data_name,
            backend=backends.name,
            size=self.size,
            fp32=self.reference_scores,
            exported=scores,
            drop=self.reference_scores.miou - scores.miou,
            class_drops=class_drops,
            same_pixels=100 * (1 - float(np.mean(self.changed_pixel_fractions))),
            bounds=bounds,
            input_sizes=tuple(dict.fromkeys(self.input_sizes)),
        )

    def _score_reference(self, core_count: int) -> Scores:
        feature_count = sum(
            channel_count * math.prod(get_level_size(self.size, level))
            for level, channel_count in count_level_channels(self.reference.plan).items()
        )
        worker_count = min(core_count, 2 if feature_count <= MAX_CONCURRENT_FEATURE_COUNT else 1)

        def open_backend(model: Model, _name: str) -> Backend:
            return OnnxRuntimeBackend(model.graph, core_count - worker_count + 1)

        metadata = replace(self.reference.metadata, logits=not self._has_labels)
        model = replace(self.reference, metadata=metadata)
        with closing(BackendPool(model, open_backend, OnnxRuntimeBackend.name)) as backends:
            pairs = self._infer_reference(backends, worker_count)
            return self._score_masks(pairs)

    def _infer_reference(
        self, backends: BackendPool, worker_count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(labels, mask)` for each frame, and store its size, mask and pseudo-labels."""

        def infer_frame(frame: np.ndarray) -> Outputs:
            with backends.acquire_backend(Size.from_image(frame)) as backend:
                return backend.infer(frame)

        results = self._map_samples(infer_frame, backends, worker_count)
        frame_count = len(self._sample_readers)
        for labels, outputs in create_progress_bar("Scoring FP32", results, total=frame_count):
            mask = outputs["mask"]
            if labels is None:
                labels = _compute_pseudo_labels(mask, outputs["logits"])
                self._pseudo_labels.append(_compress_mask(labels))
            self.input_sizes.append(Size.from_image(mask))
            self._reference_masks.append(_compress_mask(mask))
            yield labels, mask

    def _infer_candidate(self, backends: BackendPool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(labels, mask)` for each frame, and store its fraction of changed pixels."""
        results = self._map_samples(
            lambda frame: backends.infer_batch([frame])[0], backends, WORKER_COUNT
        )
        frame_count = len(self._sample_readers)
        progress_bar = create_progress_bar("Scoring the export", results, total=frame_count)
        for index, (labels, mask) in enumerate(progress_bar):
            if labels is None:
                labels = _decompress_mask(self._pseudo_labels[index], self.input_sizes[index])
            is_changed = mask != self.get_reference_mask(index)
            self.changed_pixel_fractions.append(float(is_changed.mean()))
            yield labels, mask

    def _map_samples(
        self, function: Callable[[np.ndarray], Output], backends: BackendPool, worker_count: int
    ) -> Iterator[tuple[np.ndarray | None, Output]]:
        """Yield `(labels, function(frame))` for each sample, in order."""
        samples = map_concurrently(lambda read: read(), self._sample_readers, READER_COUNT)
        with closing(samples):
            yield from backends.map_items(
                lambda sample: (sample[1], function(sample[0])),
                samples,
                lambda sample: Size.from_image(sample[0]),
                worker_count,
            )


def _compute_pseudo_labels(mask: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return `mask` [H, W], with `IGNORE_INDEX` where the top two `logits` [C, H, W] are close."""
    top_logit = logits[0]
    second_logit = np.full_like(top_logit, -np.inf)
    for plane in logits[1:]:  # np.partition is slow along the first axis
        second_logit = np.maximum(second_logit, np.minimum(top_logit, plane))
        top_logit = np.maximum(top_logit, plane)
    margins = top_logit - second_logit
    threshold = min(MIN_LOGIT_MARGIN, np.percentile(margins, MAX_IGNORED_PERCENT))
    return np.where(margins < threshold, np.uint8(IGNORE_INDEX), mask)


def _compress_mask(mask: np.ndarray) -> bytes:
    return zlib.compress(mask.tobytes(), 1)


def _decompress_mask(content: bytes, size: Size) -> np.ndarray:
    return np.frombuffer(zlib.decompress(content), np.uint8).reshape(size.height, size.width)
