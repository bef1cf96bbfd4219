"""Run arrays in host memory through a pool of backends, and resize the outputs to each array."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fcdn_edge.backends.base import Outputs
from fcdn_edge.backends.pool import BackendPool
from fcdn_edge.ir.plan import ExtraOutput
from fcdn_edge.resizing import measure_mask_indices, resize_frame, resize_mask
from fcdn_edge.types import Size
from fcdn_edge.utils.sequences import iterate_index_batches
from fcdn_edge.utils.timing import StageTimer


@dataclass(frozen=True)
class Prediction:
    """The outputs for one array, at its size. One that was not requested is None.

    Attributes:
        mask: The class index of each pixel, as uint8 [H, W].
        confidence: The softmax probability of each pixel's class in `mask`, as float32 [H, W].
        probabilities: The softmax probability of every class, as float32 [classes, H, W].
    """

    mask: np.ndarray
    confidence: np.ndarray | None = None
    probabilities: np.ndarray | None = None


def has_batch_axis(frame: Any) -> bool:
    """Return whether `frame` has four axes. A list of rows is one frame."""
    if isinstance(frame, list | tuple):
        return not frame or len(getattr(frame[0], "shape", None) or np.shape(frame[0])) == 3
    return len(getattr(frame, "shape", ())) == 4


def predict_images(
    backends: BackendPool,
    images: list[np.ndarray],
    input_sizes: list[Size],
    extra_output: ExtraOutput | None,
    confidence: bool,
) -> list[Prediction]:
    """Return the prediction of each RGB image, which runs at its element of `input_sizes`.

    The `extra_output` "logits" gives probabilities, from which any `confidence` is then taken.
    """
    batches = list(iterate_index_batches(input_sizes, backends.batch_size))

    def get_input_size(indices: list[int]) -> Size:
        return input_sizes[indices[0]]

    def predict_batch(indices: list[int]) -> dict[int, Prediction]:
        input_size = get_input_size(indices)
        batch = [np.ascontiguousarray(resize_frame(images[index], input_size)) for index in indices]
        outputs = backends.compute_outputs(batch, StageTimer(), extra_output)
        return {
            index: _create_prediction(
                frame_outputs, Size.from_image(images[index]), extra_output, confidence
            )
            for index, frame_outputs in zip(indices, outputs, strict=True)
        }

    if len(batches) == 1:
        return list(predict_batch(batches[0]).values())
    predictions: dict[int, Prediction] = {}
    for batch_predictions in backends.map_items(
        predict_batch, batches, get_input_size, extra_output=extra_output
    ):
        predictions |= batch_predictions
    return [predictions[index] for index in range(len(images))]


def _create_prediction(
    outputs: Outputs, size: Size, extra_output: ExtraOutput | None, confidence: bool
) -> Prediction:
    """Return `outputs` at `size`, with probabilities if `extra_output` is "logits".

    Every output is resized like the mask, so each pixel keeps the probability of its own class.
    """
    network_confidence = outputs.get("confidence")
    probabilities = None
    if extra_output == "logits":
        logits = outputs["logits"]
        probabilities = np.exp(logits - logits.max(0))
        probabilities /= probabilities.sum(0)
        network_confidence = probabilities.max(0) if confidence else None
        if Size.from_image(outputs["mask"]) != size:
            rows, columns = measure_mask_indices(Size.from_image(outputs["mask"]), size)
            probabilities = probabilities.take(columns, 2).take(rows, 1)
    return Prediction(
        resize_mask(outputs["mask"], size),
        None if network_confidence is None else resize_mask(network_confidence, size),
        probabilities,
    )
