"""Read samples at the network's input size, and cache the training frames."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fcdn_edge.data.dataset import Sample
from fcdn_edge.errors import InputError
from fcdn_edge.model.input_size import select_input_size
from fcdn_edge.resizing import resize_frame, resize_mask
from fcdn_edge.train.mixture import Mixture
from fcdn_edge.types import IGNORE_INDEX, Size
from fcdn_edge.utils.concurrency import Item, Output, count_usable_cores, map_concurrently
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import iterate_batches

logger = logging.getLogger(__name__)

# `(image, labels)`: uint8 RGB [H, W, 3] and uint8 class indices [H, W].
LabeledImage = tuple[np.ndarray, np.ndarray]
# Returns the soft labels, uint8 [3, H, W], of each image. `soft_labels.py` has their layout.
SoftLabelReader = Callable[[list[LabeledImage]], list[np.ndarray]]

# A frame is a uint8 array [planes, H, W]: RGB, the labels, and then any soft labels.
LABEL_PLANE = 3
SOFT_LABEL_PLANE = 4

# Bounds memory use, because each thread holds a frame at its original size.
MAX_READER_THREADS = 8
SOFT_LABEL_BATCH_SIZE = 16
# A class is rare if its frequency is below this fraction of the mean class frequency.
RARE_CLASS_THRESHOLD = 0.33


@dataclass(frozen=True)
class FrameReader:
    """Reads samples with `read_pair`, at the network's input size.

    With `keep_aspect_ratio`, that size has the sample's aspect ratio and the area of `base_size`.
    Otherwise it is exactly `base_size`.
    """

    read_pair: Callable[[Sample], LabeledImage]
    base_size: Size
    keep_aspect_ratio: bool

    def read_sample(self, sample: Sample) -> LabeledImage:
        """Return the resized image and labels of `sample`. Raise InputError for an invalid file."""
        image, labels = self.read_pair(sample)
        size = self.base_size
        if self.keep_aspect_ratio:
            size = select_input_size(size, Size.from_image(image))
        return resize_frame(image, size), resize_mask(labels, size)

    def read_samples(self, samples: list[Sample]) -> Iterable[LabeledImage]:
        """Yield `read_sample` of each element of `samples` in order, with a progress bar."""
        return read_with_progress(self.read_sample, samples)


def read_with_progress(read: Callable[[Item], Output], items: Sequence[Item]) -> Iterable[Output]:
    """Yield `read(item)` for each of `items` in order, computed on threads, with a progress bar."""
    outputs = map_concurrently(read, items, min(count_usable_cores(), MAX_READER_THREADS))
    return create_progress_bar("Reading the data", outputs, total=len(items))


def get_median_size(sizes: Iterable[Size]) -> Size:
    """Return the element of `sizes` that has the median aspect ratio."""
    sorted_sizes = sorted(sizes, key=lambda size: size.width / size.height)
    return sorted_sizes[len(sorted_sizes) // 2]


class FrameCache:
    """The sequence of training frames, each at its own input size.

    Args:
        reader: Reads the samples of `mixture`.
        mixture: Supplies the samples and their weights. The constructor reads all of them.
        max_bytes: The size of the frames to keep in memory. The others are read on each access.
        read_soft_labels: Supplies a teacher's soft labels, or None.

    Attributes:
        sizes: The input size of each frame.
        median_size: The element of `sizes` with the median aspect ratio.
        pixel_counts: The number of pixels of each class in each frame, [frames, classes].
        class_frequencies: Each class's fraction of the sampled, labeled pixels, [classes].
        rare_classes: The indices of the classes that occur, but below RARE_CLASS_THRESHOLD.

    Raises:
        InputError: A file is invalid, or the masks contain fewer than two classes.
    """

    def __init__(
        self,
        reader: FrameReader,
        mixture: Mixture,
        max_bytes: int,
        read_soft_labels: SoftLabelReader | None = None,
    ) -> None:
        self.reader = reader
        self.mixture = mixture
        self.read_soft_labels = read_soft_labels
        self.sizes: list[Size] = []
        self._cached_frames: list[np.ndarray] = []
        class_count = len(mixture.classes)
        self.pixel_counts = np.zeros((len(self), class_count))
        cached_bytes = 0
        for index, frame in enumerate(self._stack_planes(reader.read_samples(mixture.samples))):
            histogram = np.bincount(self.get_class_plane(frame).ravel(), minlength=class_count)
            self.pixel_counts[index] = histogram[:class_count]
            self.sizes.append(Size.from_image(frame[0]))
            if cached_bytes < max_bytes:
                self._cached_frames.append(frame)
                cached_bytes += frame.nbytes
        self.median_size = get_median_size(self.sizes)

        class_totals = mixture.sample_weights @ self.pixel_counts
        _check_class_coverage(mixture, class_totals)
        self.class_frequencies = class_totals / class_totals.sum()
        is_rare = self.class_frequencies < RARE_CLASS_THRESHOLD / class_count
        self.rare_classes = np.flatnonzero(is_rare & (class_totals > 0))

    def __len__(self) -> int:
        return len(self.mixture.samples)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self._cached_frames):
            return self._cached_frames[index]
        return next(self._stack_planes([self.reader.read_sample(self.mixture.samples[index])]))

    def get_class_plane(self, frame: np.ndarray) -> np.ndarray:
        """Return the labels [H, W] of `frame`, with the teacher's class where none is exact."""
        labels = frame[LABEL_PLANE]
        if not self.read_soft_labels:
            return labels
        return np.where(labels < len(self.mixture.classes), labels, frame[SOFT_LABEL_PLANE])

    def _stack_planes(self, labeled_images: Iterable[LabeledImage]) -> Iterator[np.ndarray]:
        """Yield the frame of each of `labeled_images`."""
        for batch in iterate_batches(iter(labeled_images), SOFT_LABEL_BATCH_SIZE):
            planes = [[*image.transpose(2, 0, 1), labels] for image, labels in batch]
            if self.read_soft_labels:
                soft_labels = self.read_soft_labels(batch)
                planes = [[*own, *soft] for own, soft in zip(planes, soft_labels, strict=True)]
            yield from map(np.stack, planes)


def _check_class_coverage(mixture: Mixture, class_totals: np.ndarray) -> None:
    """Raise InputError if fewer than two classes have pixels, and log the classes with none."""
    class_names = mixture.classes.names
    absent_names = [class_names[index] for index in np.flatnonzero(class_totals == 0)]
    if len(class_names) - len(absent_names) < 2:
        raise InputError(
            f"the training masks of {mixture.name} contain fewer than two classes",
            remedy=f"use the values 0 and 1 in a two-class mask, because {IGNORE_INDEX} marks "
            "pixels to ignore",
        )
    if absent_names:
        logger.warning("no training mask contains the classes: %s", ", ".join(absent_names))
