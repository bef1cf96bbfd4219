"""Select and prepare the images on which a classifier is calibrated and scored."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fcdn_edge.calib.classifier_gate import MIN_GATE_IMAGES
from fcdn_edge.data.classification import ClassificationDataset
from fcdn_edge.errors import InputError
from fcdn_edge.onnx_model.serialization import ModelMetadata
from fcdn_edge.resizing import prepare_classifier_input
from fcdn_edge.utils.concurrency import READER_COUNT, map_concurrently
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import sample_evenly
from fcdn_edge.video.file_source import FileSource

MAX_VALIDATION_IMAGES = 5000
MAX_HELD_OUT_IMAGES = 500
MAX_GATE_PIXELS = 2000 * 224 * 224  # bounds the time and the memory of the gate


@dataclass(frozen=True)
class ImageSet:
    """A classifier's inputs.

    Attributes:
        name: The origin of the images, for messages.
        images: Each image as uint8 RGB [H, W, 3], at the model's size.
        labels: The class index of each image [n], or None.
    """

    name: str
    images: list[np.ndarray]
    labels: np.ndarray | None = None


def limit_image_count(max_count: int, metadata: ModelMetadata) -> int:
    """Return `max_count`, or fewer if that many inputs exceed MAX_GATE_PIXELS."""
    return min(max_count, MAX_GATE_PIXELS // math.prod(metadata.size))


def read_split_images(
    dataset: ClassificationDataset, split_name: str, metadata: ModelMetadata, max_count: int
) -> ImageSet:
    """Return up to `max_count` images of a split, in which each class keeps its share."""
    split = dataset.get_split(split_name)
    indices = sample_evenly(np.argsort(split.labels, kind="stable").tolist(), max_count)

    def read_input(index: int) -> np.ndarray:
        image = split.read_image(index)
        return prepare_classifier_input(image, metadata.size, metadata.crop_fraction)

    images = map_concurrently(read_input, indices, READER_COUNT)
    progress_bar = create_progress_bar("Reading images", images, total=len(indices))
    return ImageSet(f"{dataset.name} {split_name}", list(progress_bar), split.labels[indices])


def read_source_images(
    source: FileSource, name: str, metadata: ModelMetadata, calibration_count: int, hold_out: bool
) -> tuple[ImageSet, ImageSet]:
    """Return evenly spaced frames of `source`: up to `calibration_count`, and others for the gate.

    With `hold_out`, the gate gets at least half of the frames, up to MAX_HELD_OUT_IMAGES.

    Raises:
        InputError: A file cannot be read, or there are too few frames to hold out.
    """
    max_held_out_count = limit_image_count(MAX_HELD_OUT_IMAGES, metadata) if hold_out else 0
    total_count = min(source.count_frames(), calibration_count + max_held_out_count)
    min_count = MIN_GATE_IMAGES * (2 if calibration_count else 1)
    if hold_out and source.count_frames() < min_count:
        raise InputError(
            f"--calib {name} has too few frames: it needs at least {min_count}, got {total_count}",
            remedy="give a longer video or more images",
        )
    held_out_count = min(max(total_count - calibration_count, total_count // 2), max_held_out_count)
    held_out_indices = set(sample_evenly(range(total_count), held_out_count))
    calibration_set = ImageSet(name, [])
    held_out_set = ImageSet(name, [])
    frames = create_progress_bar(
        "Reading images", source.sample_frames(total_count), total=total_count
    )
    for index, frame in enumerate(frames):
        _, pixel_aspect_ratio = frame.get_geometry()
        image = prepare_classifier_input(
            frame.to_rgb(), metadata.size, metadata.crop_fraction, float(pixel_aspect_ratio)
        )
        (held_out_set if index in held_out_indices else calibration_set).images.append(image)
    return calibration_set, held_out_set
