"""A random classifier with three exits, its dataset, and its results without the runtime."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.ir.exits import select_exits
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.onnx_model.serialization import create_model
from fcdn_edge.types import Size
from tests.helpers import generate_random_classifier

IMAGE_COUNT = 24


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@cache
def generate_case():
    """Return the weights, the images, and the expected results of an export with early exits.

    The input is the central 32x32 pixels of each 64x64 image, so no resizing is involved.
    """
    weights, _ = generate_random_classifier(14)
    classes = weights.metadata.classes
    names = tuple(f"={name}" for name in classes.names)  # A spreadsheet would evaluate these.
    metadata = replace(
        weights.metadata,
        classes=replace(classes, names=names),
        size=Size(32, 32),
        crop_fraction=0.5,
    )
    weights = replace(weights, metadata=metadata)
    rng = np.random.default_rng(0)
    colors = rng.integers(0, 200, (IMAGE_COUNT, 1, 1, 3), np.uint8)
    images = colors + rng.integers(0, 56, (IMAGE_COUNT, 64, 64, 3), np.uint8)
    plan = lower_weights(weights)
    exit_logits = []
    for index in range(3):
        backend = OnnxRuntimeBackend(
            create_model(weights, select_exits(plan, {}, index), "fp32").graph
        )
        exit_logits.append([backend.infer(x[16:48, 16:48].copy())["logits"] for x in images])
    exit_logits = np.array(exit_logits)
    confidences = compute_softmax(exit_logits).max(-1)
    thresholds = np.array([*np.quantile(confidences[:2], 0.7, axis=1), 0])
    exits = (confidences >= thresholds[:, None]).argmax(0)
    assert set(exits) == {0, 1, 2}
    plan = select_exits(plan, dict(enumerate(thresholds[:2].tolist())))
    return SimpleNamespace(
        weights=weights,
        exported=create_model(weights, plan, "fp32").serialize({}),
        names=names,
        images=images,
        exits=exits,
        logits=exit_logits[exits, np.arange(IMAGE_COUNT)],
        last_logits=exit_logits[-1],
    )


def write_case():
    """Write weights.safetensors and model.onnx to the working directory, and return their case."""
    case = generate_case()
    case.weights.save(Path("weights.safetensors"))
    Path("model.onnx").write_bytes(case.exported)
    return case


def write_images(images, directory_names):
    """Write each image to its directory, as a PNG file that is named after its index."""
    for index, (image, name) in enumerate(zip(images, directory_names, strict=True)):
        Path(name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(name, f"{index}.png"))
