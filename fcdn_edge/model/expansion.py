"""Function-preserving initialization of a wider or deeper network from trained weights."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.model.layers import IMAGE_LEVEL, Layer, Span
from fcdn_edge.model.weights import NORM_FIELDS, Weights


def expand_weights(small: Weights, large: Weights) -> Weights:
    """Return weights with the architecture of `large` that compute the same logits as `small`.

    Each layer of `small` is copied into the first output channels of the layer of `large` that
    has the same name. The other output channels keep their values from `large`, and the copied
    channels have zero weights for them. Neither argument is modified.

    Raises:
        InputError: A layer of `small` has no compatible layer in `large`.
    """
    large_layers = {layer.name: layer for layer in large.metadata.layers}
    tensors = {name: tensor.copy() for name, tensor in large.tensors.items()}
    # For each level, the channel index in `large` of each channel index in `small`.
    channel_maps: dict[int, dict[int, int]] = defaultdict(dict, {IMAGE_LEVEL: {0: 0, 1: 1, 2: 2}})

    def map_channels(span: Span) -> np.ndarray:
        channel_map = channel_maps[span.level]
        return np.array([channel_map[channel] for channel in range(span.start, span.stop)])

    layer_pairs = []
    for layer in small.metadata.layers:
        large_layer = large_layers.get(layer.name)
        input_indices = map_channels(layer.source)
        if large_layer is None or not _can_embed(layer, large_layer, input_indices):
            raise InputError(f"the new architecture has no layer that can contain {layer.name}")
        out_channels = layer.target.channels
        channel_maps[layer.target.level] |= {
            layer.target.start + index: large_layer.target.start + index
            for index in range(out_channels)
        }
        large_kernel = tensors[f"{layer.name}.conv.weight"]
        small_kernel = small.tensors[f"{layer.name}.conv.weight"]
        if layer.kind == "up":
            large_kernel = large_kernel.swapaxes(0, 1)
            small_kernel = small_kernel.swapaxes(0, 1)
        large_kernel[:out_channels] = 0
        large_kernel[:out_channels, input_indices - large_layer.source.start] = small_kernel
        bias_name = f"{layer.name}.conv.bias"
        tensors[bias_name][:out_channels] = small.tensors[bias_name]
        layer_pairs.append((layer, large_layer))

    # An added layer copies each channel's normalization from an existing layer, so that shared
    # normalizations stay shared.
    copied_names = {layer.name for layer, _ in layer_pairs}
    added_layers = [
        layer for layer in large_layers.values() if layer.norm and layer.name not in copied_names
    ]
    for layer, large_layer in layer_pairs:
        if layer.norm is None:
            continue
        level = layer.normalized_span.level
        channel_indices = map_channels(layer.normalized_span)
        added_at_level = [added for added in added_layers if added.normalized_span.level == level]
        for destination in (large_layer, *added_at_level):
            offsets = channel_indices - destination.normalized_span.start
            in_span = (offsets >= 0) & (offsets < destination.normalized_span.channels)
            for field in NORM_FIELDS:
                values = small.tensors[f"{layer.name}.norm.{field}"]
                tensors[f"{destination.name}.norm.{field}"][offsets[in_span]] = values[in_span]
    return Weights(replace(small.metadata, architecture=large.metadata.architecture), tensors)


def _can_embed(small: Layer, large: Layer, input_indices: np.ndarray) -> bool:
    """Return whether `large` can compute `small`, whose inputs are now at `input_indices`."""
    return (
        (small.kind, small.norm, small.resample) == (large.kind, large.norm, large.resample)
        and small.source.level == large.source.level
        and small.target.channels <= large.target.channels
        and large.source.start <= input_indices.min()
        and input_indices.max() < large.source.stop
    )
