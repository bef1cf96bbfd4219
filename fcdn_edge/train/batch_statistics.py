"""Evaluation by the paper's protocol, which normalizes each batch by its own statistics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from fcdn_edge.data.dataset import Sample
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.data.scoring import prepare_scoring
from fcdn_edge.metrics import Scores
from fcdn_edge.model.input_size import select_input_size
from fcdn_edge.model.network import load_network, normalize_images
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.resizing import resize_frame
from fcdn_edge.train.distributed import open_training_context
from fcdn_edge.types import Size
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import iterate_batches

BATCH_SIZE = 10


@torch.no_grad()
def evaluate_with_batch_statistics(
    model: PathLike, data: PathLike, split: str = "val", class_map: PathLike | None = None
) -> Scores:
    """Score the weights `model` on `split` of the dataset `data`, with batch norm in training mode.

    Raises:
        InputError: The weights or the dataset cannot be read, or the model lacks a class.
    """
    weights = load_weights(model)
    metadata = weights.metadata
    dataset, score_masks = prepare_scoring(open_dataset(data, class_map), metadata.classes)
    samples = dataset.get_split(split)

    def predict_batch(batch: list[Sample]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        # Frames of different input sizes cannot share a tensor, so they form separate batches.
        pairs_by_size: dict[Size, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for image, labels in map(dataset.read_pair, batch):
            size = select_input_size(metadata.size, Size.from_image(image))
            pairs_by_size[size].append((resize_frame(image, size), labels))
        for pairs in pairs_by_size.values():
            images, label_maps = zip(*pairs, strict=True)
            pixels = torch.from_numpy(np.stack(images)).to(context.device)
            logits = network(normalize_images(pixels, metadata))
            yield from zip(label_maps, logits.argmax(1).byte().cpu().numpy(), strict=True)

    with open_training_context() as context:
        network = load_network(weights).train().to(context.device)
        batches = list(iterate_batches(iter(samples), BATCH_SIZE))
        progress_bar = create_progress_bar("Scoring", batches, unit=" batches")
        predictions = (pair for batch in progress_bar for pair in predict_batch(batch))
        return score_masks(predictions)
