"""Defines the dataset that every format's reader returns, and checks that the readers share."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import read_rgb
from fcdn_edge.resizing import resize_frame, resize_mask
from fcdn_edge.types import IGNORE_INDEX, Classes, Size
from fcdn_edge.utils.concurrency import READER_COUNT, map_concurrently

SPLITS = ("train", "val", "test")
BACKGROUND_NAME = "background"  # the class of the pixels outside all annotations
Key = TypeVar("Key")


class Sample(NamedTuple):
    """The paths of an image and of its mask or annotation file."""

    image: Path
    mask: Path


@dataclass(frozen=True)
class Dataset:
    """Labelled frames, which are read from disk on demand.

    Attributes:
        name: Identifies the dataset in messages and in stored results.
        classes: The classes that the labels index.
        splits: The samples of each of SPLITS. A split may be empty.
        read_pair: Returns a sample's RGB image [height, width, 3] and labels [height, width], both
            uint8, with IGNORE_INDEX for void pixels. It raises InputError for an invalid file.
            It is thread-safe.
        source_names: The class names before the class map. `open_dataset` sets them.
        optional_names: The classes that `open_dataset` ignores unless the class map lists them.
    """

    name: str
    classes: Classes
    splits: dict[str, list[Sample]]
    read_pair: Callable[[Sample], tuple[np.ndarray, np.ndarray]]
    source_names: tuple[str, ...] = ()
    optional_names: frozenset[str] = frozenset()

    def get_split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`, or raise InputError if it has none."""
        if not self.splits.get(name):
            available = ", ".join(split for split in SPLITS if self.splits.get(split))
            raise InputError(f"{self.name} has no {name} frames; its splits are: {available}")
        return self.splits[name]

    @property
    def files(self) -> list[Path]:
        """The paths of all images, masks and annotation files."""
        samples = [sample for samples in self.splits.values() for sample in samples]
        return list(dict.fromkeys(path for sample in samples for path in sample))

    def read_resized_pair(self, sample: Sample, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the image and labels that `read_pair` returns for `sample`, resized to `size`."""
        image, labels = self.read_pair(sample)
        return resize_frame(image, size), resize_mask(labels, size)

    def compute_sha256(self, split: str) -> str:
        """Return a hexadecimal digest of the pixels and labels in `split`.

        File names, file formats and the order of the samples do not affect it.

        Raises:
            InputError: The split is empty, or has an invalid file.
        """

        def hash_sample(sample: Sample) -> bytes:
            image, labels = self.read_pair(sample)
            content = str(Size.from_image(image)).encode() + image.tobytes() + labels.tobytes()
            return hashlib.sha256(content).digest()

        digests = map_concurrently(hash_sample, self.get_split(split), READER_COUNT)
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

    def relabel(self, classes: Classes, labels: Sequence[int]) -> Dataset:
        """Return the same frames with `classes`, and each label `i` replaced by `labels[i]`."""
        if list(labels) == list(range(len(labels))):
            return replace(self, classes=classes)
        lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
        lookup_table[: len(labels)] = labels
        read_pair = partial(_read_relabeled_pair, self.read_pair, lookup_table)
        return replace(self, classes=classes, read_pair=read_pair)

    def align_classes(self, classes: Classes) -> Dataset:
        """Return the same frames with labels that index a model's `classes`, matched by name.

        The dataset may have only some of `classes`. Its background is ignored if they have none.

        Raises:
            InputError: The dataset has another class that is not in `classes`.
        """
        if classes.has_same_names(self.classes):
            return self
        label_by_name = {name.casefold(): label for label, name in enumerate(classes.names)}
        label_by_name.setdefault(BACKGROUND_NAME, IGNORE_INDEX)
        names = self.classes.names
        if missing_names := [name for name in names if name.casefold() not in label_by_name]:
            raise InputError(
                f"{self.name} has classes that the model lacks: {', '.join(missing_names)} (the "
                f"model's classes are {', '.join(classes.names)})",
                remedy="rename, merge or ignore them with --class-map",
            )
        return self.relabel(classes, [label_by_name[name.casefold()] for name in names])


def _read_relabeled_pair(
    read_pair: Callable[[Sample], tuple[np.ndarray, np.ndarray]],
    lookup_table: np.ndarray,
    sample: Sample,
) -> tuple[np.ndarray, np.ndarray]:
    image, labels = read_pair(sample)
    return image, cv2.LUT(labels, lookup_table)


def require_pairs(images: Mapping[Key, Path], masks: Mapping[Key, Path]) -> None:
    """Raise InputError, naming the first unpaired file, unless both mappings have the same keys."""
    unpaired = [f"{path} has no mask" for key, path in images.items() if key not in masks]
    unpaired += [f"{path} has no image" for key, path in masks.items() if key not in images]
    if unpaired:
        raise InputError(
            f"{unpaired[0]} (unpaired files: {len(unpaired)})",
            remedy="give each image a mask of the same name, or remove the unpaired files",
        )


def read_sample_image(sample: Sample, labels: np.ndarray) -> np.ndarray:
    """Return the image of `sample` as uint8 RGB [height, width, 3].

    Raises:
        InputError: The image is unreadable, or its size differs from that of `labels`.
    """
    image = read_rgb(sample.image)
    image_size = Size.from_image(image)
    mask_size = Size.from_image(labels)
    if image_size != mask_size:
        raise InputError(
            f"{sample.mask} is {mask_size}, but its image {sample.image} is {image_size}",
            remedy="export the mask at the image's size",
        )
    return image
