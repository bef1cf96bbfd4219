"""Conversion of checkpoints in the layout of bfortuner/pytorch_tiramisu."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.model.architecture import PUBLISHED_ARCHITECTURES
from fcdn_edge.model.layers import Layer
from fcdn_edge.model.weights import Tensors, Weights, WeightsMetadata, get_tensor_shapes
from fcdn_edge.types import CAMVID_CLASSES, CAMVID_SIZE

TIRAMISU_MEAN = (255 * 0.41189490, 255 * 0.42513281, 255 * 0.43267071)
TIRAMISU_STD = (255 * 0.27413550, 255 * 0.28506257, 255 * 0.28284674)
DEEPEST_DECODER_LEVEL = 4  # pytorch_tiramisu numbers its decoder blocks from this level
TIRAMISU_FIRST_KEY = "firstconv.weight"


def import_tiramisu_weights(state: Tensors, path: Path) -> Weights:
    """Return the weights in a pytorch_tiramisu checkpoint of FC-DenseNet56, 67 or 103 for CamVid.

    A twelfth output channel is dropped. It is the void class, which is never a training target.

    Raises:
        InputError: `state`, which was read from `path`, is not such a checkpoint.
    """
    for architecture in PUBLISHED_ARCHITECTURES.values():
        metadata = WeightsMetadata(
            architecture, CAMVID_CLASSES, CAMVID_SIZE, TIRAMISU_MEAN, TIRAMISU_STD
        )
        shapes = get_tensor_shapes(metadata.layers)
        if {get_tiramisu_key(key) for key in shapes} == state.keys():
            break
    else:
        raise InputError(
            f"{path} is not a pytorch_tiramisu checkpoint of FC-DenseNet56, 67 or 103: the names "
            f"of its {len(state)} tensors match none of them"
        )
    tensors = {key: state[get_tiramisu_key(key)] for key in shapes}
    for key in ("head.conv.weight", "head.conv.bias"):
        if tensors[key].shape[:1] == (12,):
            tensors[key] = tensors[key][:11]
    for key, shape in shapes.items():
        if tensors[key].shape != shape:
            raise InputError(
                f"{path}: {get_tiramisu_key(key)} must have shape {shape} in a CamVid model with "
                f"11 or 12 outputs, got {tensors[key].shape}"
            )
    reorder_stacks(metadata.layers, tensors)
    try:
        return Weights(metadata, tensors)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def get_tiramisu_key(key: str) -> str:
    """Return pytorch_tiramisu's name for the tensor `key`, such as "encoder0_1.conv.weight"."""
    layer_name, submodule, field = key.split(".")
    role = re.split(r"[\d_]", layer_name)[0]
    numbers = [int(digits) for digits in re.findall(r"\d+", layer_name)] or [0]
    level = numbers[0]
    index = numbers[-1]
    decoder_index = DEEPEST_DECODER_LEVEL - level
    module = {
        "stem": "firstconv",
        "encoder": f"denseBlocksDown.{level}.layers.{index}.{submodule}",
        "down": f"transDownBlocks.{level}.{submodule}",
        "bottleneck": f"bottleneck.bottleneck.layers.{index}.{submodule}",
        "up": f"transUpBlocks.{decoder_index}.convTrans",
        "decoder": f"denseBlocksUp.{decoder_index}.layers.{index}.{submodule}",
        "head": "finalConv",
    }[role]
    return f"{module}.{field}"


def reorder_stacks(layers: list[Layer], tensors: Tensors, to_tiramisu: bool = False) -> None:
    """Permute the input channels of every layer that reads upsampled features.

    pytorch_tiramisu orders a stack as [upsampled, skip, new], and this package as
    [skip, upsampled, new].

    Args:
        layers: The network's layers.
        tensors: The network's tensors, under this package's names. Entries are replaced in place.
        to_tiramisu: Whether to convert to pytorch_tiramisu's order, instead of from it.
    """
    for upsampled in (layer.target for layer in layers if layer.kind == "up"):
        shift = upsampled.channels if to_tiramisu else -upsampled.channels
        for consumer in (layer for layer in layers if layer.source.covers(upsampled)):
            order = np.arange(consumer.source.channels)
            order[: upsampled.stop] = np.roll(order[: upsampled.stop], shift)
            for key in tensors:
                if key.startswith(f"{consumer.name}.norm."):
                    tensors[key] = tensors[key][order]
            weight_key = f"{consumer.name}.conv.weight"
            tensors[weight_key] = tensors[weight_key][:, order]
