"""Opens a classification dataset: a directory per class, CIFAR-10, CIFAR-100 or SVHN."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from natsort import natsorted

from fcdn_edge.data.classification_arrays import read_array_dataset
from fcdn_edge.data.dataset import SPLITS
from fcdn_edge.data.layout import find_directory_split, is_dataset_image
from fcdn_edge.errors import InputError
from fcdn_edge.imaging import list_visible_files, read_rgb
from fcdn_edge.model.densenet_import import IMAGENET_CLASS_COUNT
from fcdn_edge.types import Classes
from fcdn_edge.utils.files import PathLike

log = logging.getLogger(__name__)

VALIDATION_DIVISOR = 10  # One training image in this many is held out.
MAX_VALIDATION_COUNT = 5000


@dataclass(frozen=True, eq=False)
class LabeledImages:
    """The images of one split, each with one label.

    Attributes:
        labels: The class index of each image, as int64 [n].
        images: The path of each image as an object array [n], or the uint8 pixels [n, H, W, 3].
    """

    labels: np.ndarray
    images: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def read_image(self, index: int) -> np.ndarray:
        """Return an image as uint8 RGB [H, W, 3], at its own size. This method is thread-safe.

        Raises:
            InputError: The image's file is unreadable.
        """
        image = self.images[index]
        return read_rgb(image) if isinstance(image, Path) else image.copy()

    def select_images(self, indices: np.ndarray) -> LabeledImages:
        """Return the subset at `indices`, which are integers or a boolean mask."""
        return LabeledImages(self.labels[indices], self.images[indices])


@dataclass(frozen=True, eq=False)
class ClassificationDataset:
    """Images that each have one class.

    Attributes:
        name: Identifies the dataset in messages and in stored results.
        classes: The classes that the labels index.
        splits: The splits that have images, by their name in SPLITS.
        files: The files that the dataset is read from.
    """

    name: str
    classes: Classes
    splits: dict[str, LabeledImages]
    files: list[Path]

    def get_split(self, name: str) -> LabeledImages:
        """Return the split `name`, or raise InputError if it has no images."""
        if name not in self.splits:
            available = ", ".join(split for split in SPLITS if split in self.splits)
            raise InputError(f"{self.name} has no {name} images; its splits are: {available}")
        return self.splits[name]

    def align_classes(self, classes: Classes) -> ClassificationDataset:
        """Return the same images with labels that index a model's `classes`, matched by name.

        ImageNet's 1,000 synset directories match in sorted order, unless `classes` are synsets.

        Raises:
            InputError: The dataset has a class that is not in `classes`.
        """
        label_by_name = {name.casefold(): label for label, name in enumerate(classes.names)}
        names = self.classes.names
        is_imagenet = _count_synsets(names) == len(names) == len(classes) == IMAGENET_CLASS_COUNT
        if is_imagenet and not _count_synsets(classes.names):
            return replace(self, classes=classes)
        if missing_names := [name for name in names if name.casefold() not in label_by_name]:
            raise InputError(
                f"{self.name} has the class {missing_names[0]!r}, which the model lacks "
                f"({len(missing_names)} of its {len(names)} classes are missing)",
                remedy=f"name the directories as the model's classes, such as {classes.names[0]!r}",
            )
        labels = np.array([label_by_name[name.casefold()] for name in names], np.int64)
        splits = {
            name: replace(split, labels=labels[split.labels]) for name, split in self.splits.items()
        }
        return replace(self, classes=classes, splits=splits)


def _count_synsets(names: tuple[str, ...]) -> int:
    return sum(bool(re.fullmatch(r"n\d{8}", name)) for name in names)


def open_classification_dataset(path: PathLike) -> ClassificationDataset:
    """Return the dataset at `path`, a directory or a CIFAR archive. No image file is read.

    Without a val split, a fixed, stratified part of the training images becomes that split.

    Raises:
        InputError: `path` is not a classification dataset, or one of its files is damaged.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"the dataset {path} does not exist")
    files = list_visible_files(path, recursive=True) if path.is_dir() else [path]
    image_files = list(filter(is_dataset_image, files))
    # A directory of images can also hold its own archive, or another file with a published name.
    has_class_directories = len({file.parent for file in image_files}) > 1
    if not has_class_directories and (arrays := read_array_dataset(files)):
        name, class_names = arrays.name, arrays.class_names
        splits = {split: LabeledImages(*pair) for split, pair in arrays.splits.items()}
    else:
        name = path.resolve().name
        class_names, splits = _read_class_directories(path, image_files)
        files = image_files
    if "train" in splits and "val" not in splits:
        is_held_out = _select_validation_images(splits["train"].labels)
        if is_held_out.any():
            splits["val"] = splits["train"].select_images(is_held_out)
            splits["train"] = splits["train"].select_images(~is_held_out)
            log.info(
                "%s has no val split, so %d of its %d training images are used for validation",
                name,
                len(splits["val"]),
                len(is_held_out),
            )
    return ClassificationDataset(name, Classes(class_names), splits, files)


def _read_class_directories(
    directory: Path, image_files: list[Path]
) -> tuple[tuple[str, ...], dict[str, LabeledImages]]:
    """Return the class names and the splits of [SPLIT/]CLASS/**/IMAGE files in `directory`."""
    depth = len(directory.parts)
    files_by_parents: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for path in image_files:
        files_by_parents[path.parts[depth:-1][:2]].append(path)
    split_by_name = _find_split_directories(directory, files_by_parents)
    class_depth = 1 if split_by_name else 0

    name_by_key: dict[str, str] = {}
    samples: dict[str, list[tuple[str, Path]]] = defaultdict(list)
    unlabeled_files = []
    for parents, paths in files_by_parents.items():
        split = split_by_name.get(parents[0]) if split_by_name and parents else "train"
        if split and len(parents) > class_depth:
            class_name = parents[class_depth]
            class_name = name_by_key.setdefault(class_name.casefold(), class_name)
            samples[split] += [(class_name, path) for path in paths]
        else:
            unlabeled_files += paths
    if len(name_by_key) < 2:
        raise InputError(
            f"{directory} is not a classification dataset: it has images of {len(name_by_key)} "
            "classes, and needs at least 2",
            remedy="pass a directory of CLASS/IMAGE or SPLIT/CLASS/IMAGE files, or the published "
            "files of CIFAR-10, CIFAR-100 or SVHN",
        )
    if unlabeled_files:
        log.warning(
            "ignoring %d images that are in no class directory, such as %s",
            len(unlabeled_files),
            unlabeled_files[0],
        )
    class_names = tuple(natsorted(name_by_key.values()))
    label_by_name = {name: label for label, name in enumerate(class_names)}
    return class_names, {
        split: LabeledImages(
            np.array([label_by_name[name] for name, _ in pairs], np.int64),
            np.fromiter((path for _, path in pairs), object),
        )
        for split, pairs in samples.items()
    }


def _find_split_directories(
    directory: Path, image_parents: Collection[tuple[str, ...]]
) -> dict[str, str]:
    """Return the split of each subdirectory that is one, or {} if the subdirectories are classes.

    `image_parents` has the first two directory names on the path to each image. A single split
    name among other names can be a class, such as the vehicle "train".
    """
    names = {parents[0] for parents in image_parents if parents}
    splits = {name: find_directory_split(directory, directory / name / "image") for name in names}
    split_by_name = {name: split for name, split in splits.items() if split}
    if len(split_by_name) != 1 or len(names) == 1:
        return split_by_name
    (name,) = split_by_name
    if any(parents[0] == name for parents in image_parents if len(parents) > 1):
        raise InputError(
            f"{directory / name} can be a split, or a class like {min(names - {name})!r}",
            remedy=f"if it is a split, pass {directory / name}; otherwise move all class "
            "directories into a new directory named train",
        )
    return {}


def _select_validation_images(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the same fraction of each class: at least 1 image, unless it has only 1."""
    # Unlike Generator's, the stream of RandomState is the same in every version of NumPy.
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    class_sizes = np.bincount(labels)
    counts = np.minimum(
        class_sizes // VALIDATION_DIVISOR, class_sizes * MAX_VALIDATION_COUNT // len(labels)
    )
    counts = np.maximum(counts, class_sizes > 1)
    is_held_out = np.zeros(len(labels), bool)
    for start, count in zip(np.cumsum(class_sizes) - class_sizes, counts, strict=True):
        is_held_out[order[start : start + count]] = True
    return is_held_out
