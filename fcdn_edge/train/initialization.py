"""Adapt the weights that a run starts from to its architecture and its classes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from fcdn_edge.data.class_map import ClassMap
from fcdn_edge.model.architecture import Architecture
from fcdn_edge.model.expansion import expand_weights
from fcdn_edge.model.layers import LOGITS_LEVEL
from fcdn_edge.model.network import Network
from fcdn_edge.model.weights import Tensors, Weights, WeightsMetadata, get_tensor_shapes
from fcdn_edge.types import Classes


def create_weights(metadata: WeightsMetadata, state_dict: dict[str, torch.Tensor]) -> Weights:
    """Return the weights that have `metadata` and the tensors of `state_dict`."""
    return Weights(metadata, {name: tensor.cpu().numpy() for name, tensor in state_dict.items()})


def expand_to_architecture(weights: Weights, architecture: Architecture, seed: int) -> Weights:
    """Return `weights` expanded to `architecture`, with new parameters initialized from `seed`."""
    torch.manual_seed(seed)
    metadata = replace(weights.metadata, architecture=architecture)
    network = Network(architecture, len(metadata.classes))
    return expand_weights(weights, create_weights(metadata, network.export_state_dict()))


def remap_head(weights: Weights, classes: Classes, class_map: ClassMap | None) -> Tensors:
    """Return the tensors of `weights`, with each head adapted to `classes`.

    A class takes the mean of the head rows that `class_map` maps to it, or else the row of the
    same name. A new class takes the mean of all rows, whose logit is never the highest, so the
    known classes keep their predictions. If no class is known, the result has no head.
    """
    old_names = weights.metadata.classes.names
    mapped_names = [class_map.map_name(name) if class_map else name for name in old_names]

    def find_rows(names: list[str | None], expected_name: str) -> list[int]:
        key = expected_name.casefold()
        return [index for index, name in enumerate(names) if name and name.casefold() == key]

    class_rows = [
        find_rows(mapped_names, name) or find_rows(list(old_names), name) for name in classes.names
    ]
    tensors = dict(weights.tensors)
    heads = [layer for layer in weights.metadata.layers if layer.target.level == LOGITS_LEVEL]
    for tensor_name in filter(lambda name: ".conv." in name, get_tensor_shapes(heads)):
        head = tensors.pop(tensor_name)
        if any(class_rows):
            rows = [(head[indices] if indices else head).mean(0) for indices in class_rows]
            tensors[tensor_name] = np.stack(rows)
    return tensors
