"""Read a classifier's images, select those of each batch, and crop them on the training device.

A batch depends only on its seed, so a resumed run gets the same batches as an uninterrupted one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from fcdn_edge.data.classification import LabeledImages
from fcdn_edge.model.weights import WeightsMetadata
from fcdn_edge.resizing import prepare_classifier_input, resize_frame
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.frames import read_with_progress
from fcdn_edge.types import Classes, Size

MAX_SMALL_SIDE = 64  # Inputs up to this size are shifted. Larger ones get random resized crops.
MAX_SHIFT_FRACTION = 1 / 8  # 4 pixels of 32, as in the papers
WINDOW_SCALE = 1.5  # The size of a stored large image, relative to the input size.
CROP_AREA_RANGE = (0.35, 1.0)
MAX_CROP_STRETCH = 4 / 3
# Mirroring changes the class of a digit, and of a direction.
_ASYMMETRIC_NAME_PATTERN = re.compile(r"^\d+$|(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)


class ClassifierBatch(NamedTuple):
    """The input of one training step.

    Attributes:
        windows: The uint8 RGB images [N, H, W, 3].
        transforms: float32 [N, 2, 3], which map a crop to its window. Both span -1 to 1.
        labels: int64 [N].
        crop_size: The size of the crops.
    """

    windows: Tensor
    transforms: Tensor
    labels: Tensor
    crop_size: Size

    def to_device(self, device: torch.device) -> ClassifierBatch:
        """Return this batch on `device`. A copy from pinned memory is asynchronous."""
        windows, transforms, labels = (tensor.to(device, non_blocking=True) for tensor in self[:3])
        return ClassifierBatch(windows, transforms, labels, self.crop_size)


def crop_windows(batch: ClassifierBatch) -> tuple[Tensor, Tensor]:
    """Return the crops as float32 RGB [N, H, W, 3], padded by reflection, and their labels."""
    width, height = batch.crop_size
    shape = [len(batch.labels), 3, height, width]
    grid = functional.affine_grid(batch.transforms, shape, align_corners=False)
    windows = batch.windows.permute(0, 3, 1, 2).float()
    crops = functional.grid_sample(windows, grid, padding_mode="reflection", align_corners=False)
    return crops.permute(0, 2, 3, 1), batch.labels


def is_small_size(size: Size) -> bool:
    """Return whether images of `size` are as small as CIFAR's, rather than photographs."""
    return max(size) <= MAX_SMALL_SIDE


def is_mirror_invariant(classes: Classes) -> bool:
    """Return whether a mirrored image keeps its class, as far as the class names show."""
    return not any(map(_ASYMMETRIC_NAME_PATTERN.search, classes.names))


class ImageCache:
    """The images of a split, converted to one size.

    Args:
        split: The images. The constructor reads all of them, so that errors precede training.
        resize: Converts an image to uint8 [H, W, 3].
        max_bytes: The size of the images to keep in memory. The others are read on each access.

    Attributes:
        sizes: The original width and height of each image, [n, 2].

    Raises:
        InputError: A file is unreadable.
    """

    def __init__(
        self, split: LabeledImages, resize: Callable[[np.ndarray], np.ndarray], max_bytes: int
    ) -> None:
        self.split = split
        self._resize = resize
        self._cached_images: list[np.ndarray] = []
        self.sizes = np.zeros((len(split), 2))
        for index, (image, size) in enumerate(read_with_progress(self._read, range(len(split)))):
            self.sizes[index] = size
            if (index + 1) * image.nbytes <= max_bytes:
                self._cached_images.append(image.copy())  # A view would keep the original alive.

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> np.ndarray:
        if index < len(self._cached_images):
            return self._cached_images[index]
        return self._read(index)[0]

    def _read(self, index: int) -> tuple[np.ndarray, Size]:
        image = self.split.read_image(index)
        return self._resize(image), Size.from_image(image)


class ClassifierSampler:
    """Samples batches from `split` for a network with `metadata`, each image once per epoch.

    Raises:
        InputError: A file is unreadable.
    """

    def __init__(
        self,
        split: LabeledImages,
        metadata: WeightsMetadata,
        batch_size: int,
        context: TrainingContext,
    ) -> None:
        self.metadata = metadata
        self.batch_size = batch_size
        self.context = context
        self.is_small = is_small_size(metadata.size)
        self.mirror_probability = 0.5 if is_mirror_invariant(metadata.classes) else 0.0
        self.images = ImageCache(split, self._create_window, context.frame_cache_bytes)

    def sample_batch(self, seed: tuple[int, ...]) -> ClassifierBatch:
        """Return the batch that `seed`, the run's seed, the rank and the step, determines."""
        run_seed, rank, step = seed
        image_count = len(self.images)
        start = (step * self.context.world_size + rank) * self.batch_size
        positions = (divmod(start + offset, image_count) for offset in range(self.batch_size))
        indices = [_shuffle_indices(run_seed, epoch, image_count)[row] for epoch, row in positions]
        arrays = (
            np.stack([self.images[index] for index in indices]),
            self._sample_transforms(np.random.default_rng(seed), self.images.sizes[indices]),
            self.images.split.labels[indices],
        )
        windows, transforms, labels = (
            self.context.allocate_host_tensor(tensor.shape, tensor.dtype).copy_(tensor)
            for tensor in map(torch.from_numpy, arrays)
        )
        return ClassifierBatch(windows, transforms, labels, self.metadata.size)

    def _create_window(self, image: np.ndarray) -> np.ndarray:
        size = self.metadata.size
        if self.is_small:
            return prepare_classifier_input(image, size, self.metadata.crop_fraction)
        return resize_frame(image, Size(*(round(WINDOW_SCALE * side) for side in size)))

    def _sample_transforms(self, rng: Generator, image_sizes: np.ndarray) -> np.ndarray:
        """Return the `transforms` of a batch, given the images' original sizes [N, 2]."""
        size = np.array(self.metadata.size)
        shape = image_sizes.shape
        extents = np.ones(shape)  # each crop's share of its window's width and height
        if self.is_small:
            max_shifts = (MAX_SHIFT_FRACTION * size).astype(int)
            centers = 2 * rng.integers(-max_shifts, max_shifts + 1, shape) / size
        else:
            if self.metadata.crop_fraction:  # Inference then keeps the aspect ratio.
                extents = size / image_sizes
                extents /= extents.max(1, keepdims=True)
            areas = rng.uniform(*CROP_AREA_RANGE, (len(extents), 1))
            stretches = MAX_CROP_STRETCH ** (rng.uniform(-1, 1, (len(extents), 1)) * [1, -1])
            extents = np.minimum(extents * np.sqrt(areas * stretches), 1)
            centers = rng.uniform(-1, 1, shape) * (1 - extents)
        extents[rng.random(len(extents)) < self.mirror_probability, 0] *= -1
        return np.dstack([extents[:, :, None] * np.eye(2), centers]).astype(np.float32)


@lru_cache(maxsize=2)
def _shuffle_indices(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch, count)).permutation(count)
