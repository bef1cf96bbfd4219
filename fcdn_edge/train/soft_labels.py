"""Compute a fitted teacher's soft labels, and cache them by the content of each frame.

Soft labels are uint8 [3, H, W]: the most probable class, the second most probable class, and the
first one's share of their total probability, where 255 is all of it.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import torch
from filelock import FileLock

from fcdn_edge.model.network import normalize_images
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.frames import LabeledImage
from fcdn_edge.train.teacher_network import load_teacher_network
from fcdn_edge.types import IGNORE_INDEX
from fcdn_edge.utils.cache import get_cache_directory, get_cache_path, read_cache, write_cache
from fcdn_edge.utils.concurrency import count_usable_cores, map_concurrently
from fcdn_edge.utils.sequences import iterate_batches

CACHE_NAME = "soft-labels"
GPU_BATCH_SIZE = 8
MIN_LABELED_FRACTION = 2 / 3


class SoftLabeler:
    """Supplies the soft labels of the teacher file at `path`, which runs on `context`'s device.

    Attributes:
        metadata: The teacher's metadata.

    Raises:
        InputError: The teacher is missing or damaged.
    """

    def __init__(self, path: Path, context: TrainingContext) -> None:
        network, self._digest = load_teacher_network(path)
        self._network = network.to(context.device)
        self._context = context
        self.metadata = network.metadata
        cache_directory = get_cache_directory(CACHE_NAME)
        cache_directory.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(cache_directory / f"{self._digest.hex()[:32]}.lock")

    def read_soft_labels(self, labeled_images: list[LabeledImage]) -> list[np.ndarray]:
        """Return the soft labels of each of `labeled_images`.

        A frozen teacher is less accurate than exact labels, so a frame that has
        MIN_LABELED_FRACTION of them gets those instead of a prediction.
        """
        soft_labels = {}
        for index, (_, labels) in enumerate(labeled_images):
            is_exact = labels < len(self.metadata.classes)
            if self.metadata.is_frozen and is_exact.mean() >= MIN_LABELED_FRACTION:
                classes = np.where(is_exact, labels, np.uint8(IGNORE_INDEX))
                soft_labels[index] = np.stack([classes, classes, np.full_like(classes, 255)])
        indices = range(len(labeled_images))
        images = [labeled_images[index][0] for index in indices if index not in soft_labels]
        predictions = iter(self.read_predictions(images))
        return [soft_labels[i] if i in soft_labels else next(predictions) for i in indices]

    def read_predictions(self, images: list[np.ndarray]) -> list[np.ndarray]:
        """Return the teacher's soft labels for each of the uint8 RGB `images` [H, W, 3].

        This method is thread-safe, and concurrent runs compute each frame's labels once.
        """
        thread_count = max(1, min(len(images), count_usable_cores()))
        paths = list(map_concurrently(self._get_entry_path, images, thread_count))
        labels = _read_entries(paths, thread_count)
        if missing_images := {
            path: image for path, image in zip(paths, images, strict=True) if path not in labels
        }:
            labels |= self._compute_entries(missing_images, thread_count)
        return [labels[path] for path in paths]

    def _get_entry_path(self, image: np.ndarray) -> Path:
        key = self._digest + str(image.shape).encode() + image.tobytes()
        return get_cache_path(CACHE_NAME, key)

    def _compute_entries(
        self, images: dict[Path, np.ndarray], thread_count: int
    ) -> dict[Path, np.ndarray]:
        """Return the soft labels of `images` by their entries' paths, and write those entries."""
        with self._lock:
            labels = _read_entries(images, thread_count)  # Another run may have written some.
            missing_paths = [path for path in images if path not in labels]
            batch_size = GPU_BATCH_SIZE if self._context.is_cuda else 1
            for _, group in groupby(missing_paths, lambda path: images[path].shape):
                for paths in iterate_batches(group, batch_size):
                    predictions = self._predict_batch(np.stack([images[path] for path in paths]))
                    labels.update(zip(paths, predictions, strict=True))
            entries = [(path, labels[path]) for path in missing_paths]
            list(map_concurrently(_write_entry, entries, thread_count))
        return labels

    @torch.no_grad()
    def _predict_batch(self, images: np.ndarray) -> np.ndarray:
        """Return the soft labels [N, 3, H, W] of the uint8 RGB `images` [N, H, W, 3]."""
        pixels = torch.from_numpy(images).to(self._context.device)
        with self._context.autocast():
            logits = self._network(normalize_images(pixels, self.metadata)).float()
        first_logit, first_class = logits.max(1, keepdim=True)
        second_logit, second_class = logits.scatter(1, first_class, -torch.inf).max(1, keepdim=True)
        first_share = (255 * (first_logit - second_logit).sigmoid()).round()
        second_class = torch.where(first_share == 255, first_class, second_class)  # It compresses.
        planes = (first_class, second_class, first_share)
        return torch.cat([plane.to(torch.uint8) for plane in planes], 1).cpu().numpy()


def _read_entries(paths: Collection[Path], thread_count: int) -> dict[Path, np.ndarray]:
    """Return the soft labels in each of the entries at `paths` that exists and is intact."""
    entries = zip(paths, map_concurrently(_read_entry, paths, thread_count), strict=True)
    return {path: soft_labels for path, soft_labels in entries if soft_labels is not None}


def _read_entry(path: Path) -> np.ndarray | None:
    """Return the soft labels in the cache entry at `path`, or None if it is missing or damaged."""
    content = read_cache(path)
    if content is None:
        return None
    rows = np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE))
    return rows.reshape(3, -1, rows.shape[1])


def _write_entry(entry: tuple[Path, np.ndarray]) -> None:
    """Store soft labels at a path, as one grayscale PNG with the planes below one another."""
    path, soft_labels = entry
    _, content = cv2.imencode(".png", soft_labels.reshape(-1, soft_labels.shape[2]))
    write_cache(path, content.tobytes())
