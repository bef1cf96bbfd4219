"""A faster parameterization, in which all consumers of a feature share its batch normalization.

Each feature is then normalized and activated once, and a dense block's input passes through one
wide convolution for all of its layers instead of one narrow convolution per layer. The parameters
are a special case of the published network's, and are saved in its layout.
"""

from __future__ import annotations

from itertools import groupby, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fcdn_edge.model.convolution import convolve_with_padding
from fcdn_edge.model.layers import IMAGE_LEVEL, Layer, Span
from fcdn_edge.model.network import FeatureStore, Network, apply_convolution
from fcdn_edge.model.weights import NORM_FIELDS, AnyArchitecture, Weights


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class _ChannelConcatenation(torch.autograd.Function):
    """Channel concatenation with contiguous, channels-last gradients.

    The gradients of `torch.cat` are strided slices, which PyTorch accumulates slowly.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.channel_counts = [tensor.shape[1] for tensor in tensors]
        return torch.cat(tensors, 1)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(_to_channels_last, output_gradients[0].split(ctx.channel_counts, 1)))


def _concatenate_channels(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else _ChannelConcatenation.apply(*tensors)


class FoldedNorm(nn.BatchNorm2d):
    """Batch normalization that treats 8 adjacent pixels as one pixel with 8 times the channels.

    Twelve channels do not fill a SIMD vector, and PyTorch's CPU kernel is five times slower on
    them. Each of the 8 interleaved pixel grids gets its own statistics, which are nearly equal on a
    large feature map. Small maps, GPU tensors and multiples of 16 channels are not folded.
    """

    FOLD_FACTOR = 8
    MIN_PIXEL_COUNT = 16_384

    def forward(self, input: Tensor) -> Tensor:
        """Return the normalized `input` [N, C, H, W]. Training updates the running statistics."""
        batch_size, channel_count, height, width = input.shape
        pixel_count = batch_size * height * width
        fold_factor = self.FOLD_FACTOR
        if (
            input.is_cuda
            or channel_count % 16 == 0
            or pixel_count % fold_factor
            or pixel_count < self.MIN_PIXEL_COUNT
        ):
            return super().forward(input)
        weight, bias, mean, variance = (
            getattr(self, field).repeat(fold_factor) for field in NORM_FIELDS
        )
        folded = input.permute(0, 2, 3, 1).reshape(-1, fold_factor * channel_count)
        folded = functional.batch_norm(
            folded, mean, variance, weight, bias, self.training, self.momentum or 0.0, self.eps
        )
        if self.training:
            self.get_buffer("running_mean").copy_(mean.view(fold_factor, -1).mean(0))
            self.get_buffer("running_var").copy_(variance.view(fold_factor, -1).mean(0))
        return folded.view(batch_size, height, width, channel_count).permute(0, 3, 1, 2)


class SharedNormNetwork(Network):
    """A network with one batch normalization per feature, instead of one per consuming layer.

    Args:
        architecture: An architecture for which `supports_shared_norm` is true.
        class_count: The number of output channels.
        epsilon: The epsilon of batch normalization.

    Attributes:
        consumers: The layers that normalize their input in the published network.
        norms: The normalization of each feature, by the name of the layer that produces it.
        layer_groups: Runs of consecutive layers: each is a dense block or a single layer.
    """

    def __init__(
        self, architecture: AnyArchitecture, class_count: int, epsilon: float = 1e-5
    ) -> None:
        super().__init__(architecture, class_count, epsilon)
        self.consumers = [layer for layer in self.layers if layer.norm]
        for consumer in self.consumers:
            self.get_conv_layer(consumer).norm = None
        # Normalization or the head's bias makes every other bias redundant, so they stay zero.
        for layer in self.layers[:-1]:
            self.get_parameter(f"{layer.name}.conv.bias").requires_grad_(False)
        self.norms = nn.ModuleDict(
            {
                layer.name: FoldedNorm(layer.target.channels, epsilon)
                for layer in self.layers
                if any(consumer.source.covers(layer.target) for consumer in self.consumers)
            }
        )
        groups = groupby(self.layers, lambda layer: (layer.kind, layer.source.level))
        self.layer_groups = [list(group) for _, group in groups]

    def forward(self, image: Tensor) -> Tensor:
        """Return the logits [N, classes, H, W] for the normalized `image` [N, 3, H, W]."""
        features = FeatureStore()
        activations = FeatureStore()  # The same features after normalization and ReLU.
        features.add(Span(IMAGE_LEVEL, 0, 3), image)
        for group in self.layer_groups[:-1]:
            layer = group[0]
            if layer.kind == "dense":
                self._run_dense_block(group, features, activations)
                continue
            inputs = activations if layer.norm else features
            x = _concatenate_channels(inputs.get_tensors(layer.source))
            x = apply_convolution(x, self.get_conv_layer(layer).conv.weight, layer.resample)
            if layer.kind == "up":
                x = features.crop_to_level(layer.target.level, x)
            elif layer.kind == "down":
                x = functional.max_pool2d(x, 2)
            self._store_output(layer, _to_channels_last(x), features, activations)
        head = self.layers[-1]
        return self.get_conv_layer(head)(_concatenate_channels(features.get_tensors(head.source)))

    def _run_dense_block(
        self, block: list[Layer], features: FeatureStore, activations: FeatureStore
    ) -> None:
        """Convolve the block's input once for all layers, then add each layer's other inputs."""
        source = block[0].source
        kernels = [self.get_conv_layer(layer).conv.weight for layer in block]
        input_kernel = torch.cat([kernel[:, : source.stop] for kernel in kernels])
        block_input = _concatenate_channels(activations.get_tensors(source))
        partial_sums = convolve_with_padding(block_input, input_kernel).chunk(len(block), 1)
        for layer, kernel, partial_sum in zip(block, kernels, partial_sums, strict=True):
            x = _to_channels_last(partial_sum)
            preceding_span = Span(source.level, source.stop, layer.source.stop)
            if preceding_outputs := activations.get_tensors(preceding_span):
                layer_input = _concatenate_channels(preceding_outputs)
                x = x + convolve_with_padding(layer_input, kernel[:, source.stop :])
            self._store_output(layer, x, features, activations)

    def _store_output(
        self, layer: Layer, output: Tensor, features: FeatureStore, activations: FeatureStore
    ) -> None:
        features.add(layer.target, output)
        if layer.name in self.norms:
            activations.add(layer.target, self.norms[layer.name](output).relu())

    def export_state_dict(self) -> dict[str, Tensor]:
        """Return the tensors in the published layout, with a normalization for each consumer."""
        state_dict = {
            key: tensor
            for key, tensor in super().export_state_dict().items()
            if not key.startswith("norms.")
        }
        for consumer in self.consumers:
            producers = [layer for layer in self.layers if consumer.source.covers(layer.target)]
            for field in NORM_FIELDS:
                tensors = [getattr(self.norms[layer.name], field).detach() for layer in producers]
                state_dict[f"{consumer.name}.norm.{field}"] = torch.cat(tensors)
        return state_dict

    def import_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        """Load `state_dict`, which has the published layout.

        Each feature takes the normalization of its last consumer, which is exact if all of its
        consumers have the same one.
        """
        shared_state = {key: tensor for key, tensor in state_dict.items() if ".norm." not in key}
        for consumer, producer, field in product(self.consumers, self.layers, NORM_FIELDS):
            if consumer.source.covers(producer.target):
                tensor = state_dict[f"{consumer.name}.norm.{field}"]
                channels = slice(producer.target.start, producer.target.stop)
                shared_state[f"norms.{producer.name}.{field}"] = tensor[channels]
        super().import_state_dict(shared_state)


def has_shared_norms(weights: Weights) -> bool:
    """Return whether a SharedNormNetwork can represent `weights` exactly."""
    if not weights.metadata.architecture.supports_shared_norm:
        return False
    layers = weights.metadata.layers
    tensors = weights.tensors
    if any(tensors[f"{layer.name}.conv.bias"].any() for layer in layers[:-1]):
        return False
    consumers = [layer for layer in layers if layer.norm]
    # The last consumer at each level reads the most channels.
    last_consumers = {consumer.source.level: consumer for consumer in consumers}
    for consumer, field in product(consumers, NORM_FIELDS):
        last_consumer = last_consumers[consumer.source.level]
        expected = tensors[f"{last_consumer.name}.norm.{field}"][: consumer.source.stop]
        if not np.array_equal(tensors[f"{consumer.name}.norm.{field}"], expected):
            return False
    return True
