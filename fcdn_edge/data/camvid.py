"""Reads CamVid, in any of its published layouts, as the standard split with 11 classes."""

from __future__ import annotations

import logging
import re
from pathlib import Path

import numpy as np

from fcdn_edge.data.dataset import SPLITS, Dataset, Sample, read_sample_image, require_pairs
from fcdn_edge.data.directory import find_native_class_lists
from fcdn_edge.data.masks import (
    UNKNOWN_LABEL,
    map_colors_to_labels,
    map_indices_to_labels,
    read_mask,
)
from fcdn_edge.errors import InputError
from fcdn_edge.imaging import is_image
from fcdn_edge.resizing import resize_frame, resize_mask
from fcdn_edge.types import CAMVID_CLASSES, CAMVID_SIZE, IGNORE_INDEX, Color, Size

log = logging.getLogger(__name__)

STANDARD_FRAME_COUNTS = {"train": 367, "val": 101, "test": 233}
_ORIGINAL_SIZE = Size(960, 720)
_MAX_LISTED_PATHS = 5
_STEM_PATTERN = re.compile(
    r"(?P<name>(?P<sequence>0001TP|0006R0|0016E5|Seq05VD)_f?(?P<number>\d+))(?P<suffix>_L|_P)?"
)
_SPLIT_DIRECTORY_PATTERN = re.compile(r"(train|val|test)(annot|_labels)?")
_CORRUPT_MASK_REMEDY = "restore the file from an unmodified copy of CamVid"

# The colors of the 32 original classes, and the standard class that each is merged into. They are
# in alphabetical order of class name, which is fast.ai's index order. As in SegNet's labels,
# Archway, CartLuggagePram, Child and OtherMoving are void.
_CLASS_NAME_BY_COLOR: dict[Color, str | None] = {
    (64, 128, 64): "Pedestrian",  # Animal
    (192, 0, 128): None,  # Archway
    (0, 128, 192): "Bicyclist",
    (0, 128, 64): "Building",  # Bridge
    (128, 0, 0): "Building",
    (64, 0, 128): "Car",
    (64, 0, 192): None,  # CartLuggagePram
    (192, 128, 64): None,  # Child
    (192, 192, 128): "Pole",
    (64, 64, 128): "Fence",
    (128, 0, 192): "Road",  # LaneMkgsDriv
    (192, 0, 64): "Road",  # LaneMkgsNonDriv
    (128, 128, 64): "Sign",  # Misc_Text
    (192, 0, 192): "Bicyclist",  # MotorcycleScooter
    (128, 64, 64): None,  # OtherMoving
    (64, 192, 128): "Sidewalk",  # ParkingBlock
    (64, 64, 0): "Pedestrian",
    (128, 64, 128): "Road",
    (128, 128, 192): "Sidewalk",  # RoadShoulder
    (0, 0, 192): "Sidewalk",
    (192, 128, 128): "Sign",
    (128, 128, 128): "Sky",
    (64, 128, 192): "Car",  # SUVPickupTruck
    (0, 0, 64): "Pole",  # TrafficCone
    (0, 64, 64): "Sign",  # TrafficLight
    (192, 64, 128): "Car",  # Train
    (128, 128, 0): "Tree",
    (192, 128, 192): "Car",  # Truck_Bus
    (64, 0, 64): "Building",  # Tunnel
    (192, 192, 0): "Tree",  # VegetationMisc
    (0, 0, 0): None,  # Void
    (64, 192, 0): "Building",  # Wall
}
_LABEL_BY_COLOR = {
    color: IGNORE_INDEX if name is None else CAMVID_CLASSES.names.index(name)
    for color, name in _CLASS_NAME_BY_COLOR.items()
}
_LABEL_BY_FASTAI_INDEX = dict(enumerate(_LABEL_BY_COLOR.values()))
_LABEL_BY_SEGNET_INDEX = {
    **{index: index for index in range(11)},
    11: IGNORE_INDEX,
    IGNORE_INDEX: IGNORE_INDEX,
}


def get_standard_split(sequence: str, frame_number: int) -> str:
    """Return the name of the standard split that contains frame `frame_number` of `sequence`."""
    if sequence == "Seq05VD" or (sequence == "0001TP" and frame_number >= 8550):
        return "test"
    return "val" if sequence == "0016E5" and 7959 <= frame_number <= 8159 else "train"


def is_camvid(directory: Path, files: list[Path]) -> bool:
    """Return whether `files` include a mask of CamVid by name, and no class list of the user's."""
    has_masks = any(_is_mask(path) for path in files if _STEM_PATTERN.match(path.name))
    return has_masks and not find_native_class_lists(directory, files)


def _is_mask(path: Path) -> bool:
    match = _STEM_PATTERN.fullmatch(path.stem)
    return bool(
        match and is_image(path) and (match["suffix"] or path.parent.name.endswith("annot"))
    )


def read_camvid(directory: Path, files: list[Path]) -> Dataset:
    """Return the CamVid dataset in `files`, which are all visible files below `directory`.

    Images and masks are paired, and assigned to the standard splits, by their file names. Samples
    are read at 480x360.

    Raises:
        InputError: A frame is duplicated or unpaired, or an image among the frames does not have
            a CamVid file name.
    """
    images: dict[str, Path] = {}
    masks: dict[str, Path] = {}
    split_by_name: dict[str, str] = {}
    unrecognized_paths: list[Path] = []
    for path in filter(is_image, files):
        match = _STEM_PATTERN.fullmatch(path.stem)
        if not match:
            unrecognized_paths.append(path)
            continue
        name = match["name"]
        first_path = (masks if _is_mask(path) else images).setdefault(name, path)
        if first_path != path:
            raise InputError(
                f"{first_path} and {path} are the same frame",
                remedy="pass a directory that contains only one copy of CamVid",
            )
        split_by_name[name] = get_standard_split(match["sequence"], int(match["number"]))
    frame_directories = {path.parent for path in (*images.values(), *masks.values())}
    _check_unrecognized_images(directory, unrecognized_paths, frame_directories)
    require_pairs(images, masks)
    splits: dict[str, list[Sample]] = {split: [] for split in SPLITS}
    for name in sorted(images):
        splits[split_by_name[name]].append(Sample(images[name], masks[name]))

    if any(path.stem != name for name, path in masks.items()):
        log.info("CamVid: regrouping the original 32 classes into the standard 11, at 480x360")
    reassigned_count = sum(
        path.parent.name in SPLITS and path.parent.name != split_by_name[name]
        for name, path in images.items()
    )
    if reassigned_count:
        log.info(
            "CamVid: re-split by file name; %d frames are in another split's directory",
            reassigned_count,
        )
    frame_counts = {split: len(samples) for split, samples in splits.items()}
    if frame_counts == STANDARD_FRAME_COUNTS:
        return Dataset("CamVid", CAMVID_CLASSES, splits, _read_pair)
    log.warning(
        "%s is part of CamVid: its frame counts are %s, and CamVid's are %s",
        directory,
        frame_counts,
        STANDARD_FRAME_COUNTS,
    )
    return Dataset("part of CamVid", CAMVID_CLASSES, splits, _read_pair)


def _check_unrecognized_images(
    directory: Path, paths: list[Path], frame_directories: set[Path]
) -> None:
    """Raise InputError if any of `paths`, the images without CamVid names, may be a user's frame.

    That applies below `frame_directories` and below directories named after a split. Images
    elsewhere, such as the figures in SegNet's repository, are skipped with a warning.
    """
    added_paths = [
        path
        for path in paths
        if frame_directories.intersection(path.parents)
        or any(map(_SPLIT_DIRECTORY_PATTERN.fullmatch, path.relative_to(directory).parts))
    ]
    if added_paths:
        raise InputError(
            f"{directory} has no class list, so it is read as CamVid, but these images do not have "
            f"CamVid file names: {_format_paths(added_paths)}",
            remedy="remove them, or make this a custom dataset: add classes.txt (for SegNet's "
            f"masks, one per line: {', '.join(CAMVID_CLASSES.names)}, void) and move each split's "
            "files to images/ and masks/, such as train/images/ and train/masks/",
        )
    if paths:
        log.warning("CamVid: skipping images outside its directories: %s", _format_paths(paths))


def _format_paths(paths: list[Path]) -> str:
    text = ", ".join(map(str, paths[:_MAX_LISTED_PATHS]))
    omitted_count = len(paths) - _MAX_LISTED_PATHS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _read_pair(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    labels = _read_labels(sample.mask)
    image = read_sample_image(sample, labels)
    if Size.from_image(labels) == _ORIGINAL_SIZE:
        labels = labels[1::2, 0::2]  # the positions that SegNet's labels were sampled at
    return resize_frame(image, CAMVID_SIZE), resize_mask(labels.astype(np.uint8), CAMVID_SIZE)


def _read_labels(path: Path) -> np.ndarray:
    """Return int16 labels [height, width]. The suffix _L marks colors, and _P fast.ai's indices."""
    indices, colors = read_mask(path)
    if path.stem.endswith("_L") and colors is not None:
        labels = map_colors_to_labels(colors, _LABEL_BY_COLOR)
    elif indices is not None:
        is_fastai = path.stem.endswith("_P")
        label_by_index = _LABEL_BY_FASTAI_INDEX if is_fastai else _LABEL_BY_SEGNET_INDEX
        labels = map_indices_to_labels(indices, label_by_index)
    else:
        raise InputError(
            f"{path} is a color mask, but a CamVid mask without the suffix _L must contain class "
            "indices",
            remedy=_CORRUPT_MASK_REMEDY,
        )
    is_unknown = labels == UNKNOWN_LABEL
    if unknown_count := int(is_unknown.sum()):
        # One published color mask has a few blended pixels. A mask with more is not CamVid's.
        if colors is None or unknown_count > labels.size // 1000:
            raise InputError(
                f"{path} has {unknown_count} pixels that match no CamVid class",
                remedy=_CORRUPT_MASK_REMEDY,
            )
        log.info("%s: %d pixels that match no CamVid color are void", path.name, unknown_count)
        labels[is_unknown] = IGNORE_INDEX
    return labels
