"""The networks as PyTorch modules, with a separate batch normalization in each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fcdn_edge.model.convolution import convolve_with_padding
from fcdn_edge.model.layers import IMAGE_SPAN, LOGITS_LEVEL, Layer, Operator, Resample, Span
from fcdn_edge.model.weights import AnyArchitecture, Weights

# The input of max pooling follows a ReLU, so padding it with zeros does not change the maximum.
_POOLING_FUNCTIONS: dict[Operator, Callable[[Tensor], Tensor]] = {
    "max_pool": lambda x: functional.max_pool2d(functional.pad(x, (1, 0, 1, 0)), 3, 2),
    "average_pool": lambda x: functional.avg_pool2d(x, 2),
    "global_pool": lambda x: x.mean((2, 3), keepdim=True),
}


class FeatureStore:
    """The feature maps [N, C, H, W] of one forward pass, indexed by their channel spans."""

    def __init__(self) -> None:
        self._levels: dict[int, dict[Span, Tensor]] = defaultdict(dict)

    def add(self, span: Span, tensor: Tensor) -> None:
        """Store `tensor` as the channels `span`."""
        self._levels[span.level][span] = tensor

    def get_tensors(self, span: Span) -> list[Tensor]:
        """Return the stored tensors that `span` covers, in insertion order."""
        stored = self._levels[span.level]
        return [tensor for stored_span, tensor in stored.items() if span.covers(stored_span)]

    def concatenate(self, span: Span) -> Tensor:
        """Return the channels `span` as one tensor [N, span.channels, H, W]."""
        return _concatenate_channels(self.get_tensors(span))

    def crop_to_level(self, level: int, upsampled: Tensor) -> Tensor:
        """Return `upsampled`, a transposed convolution's output, cropped to the size of `level`.

        Cropping removes the last rows and columns. The store must contain the image.
        """
        height, width = (side >> level for side in self.concatenate(IMAGE_SPAN).shape[2:])
        # Unlike slicing, negative padding keeps the gradient channels-last.
        padding = (0, width - upsampled.shape[3], 0, height - upsampled.shape[2])
        return functional.pad(upsampled, padding)


def _concatenate_channels(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, 1)


def apply_convolution(
    x: Tensor, weight: Tensor, resample: Resample, bias: Tensor | None = None
) -> Tensor:
    """Return a layer's convolution of `x`, before any pooling or cropping.

    Args:
        x: The input [N, in_channels, H, W].
        weight: The kernel [out_channels, in_channels, k, k]. For "up", the first two axes are
            swapped, as in `nn.ConvTranspose2d`.
        resample: "stride" selects a convolution with stride 2, and "up" a transposed convolution
            with stride 2. The other values preserve H and W.
        bias: The bias [out_channels], if any.
    """
    if resample == "stride":
        padding = weight.shape[-1] // 2
        padded = functional.pad(x, (padding, padding - 1) * 2)
        return functional.conv2d(padded, weight, bias, stride=2)
    if resample == "up":
        # With a bias argument, oneDNN runs BF16 transposed convolutions twenty times slower.
        x = functional.conv_transpose2d(x, weight, stride=2)
        return x if bias is None else x + bias.to(x.dtype)[:, None, None]
    return convolve_with_padding(x, weight, bias)


class ConvLayer(nn.Module):
    """The convolution of `layer` and its batch normalization, if any, which uses `epsilon`."""

    def __init__(self, layer: Layer, epsilon: float) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(layer.normalized_span.channels, epsilon) if layer.norm else None
        self.layer = layer
        conv_type = nn.ConvTranspose2d if layer.kind == "up" else nn.Conv2d
        self.conv = conv_type(
            layer.source.channels, layer.target.channels, layer.kernel_size, bias=layer.has_bias
        )
        nn.init.kaiming_uniform_(self.conv.weight, nonlinearity="relu")
        if self.conv.bias is not None:
            nn.init.zeros_(self.conv.bias)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Apply the layer to `inputs`, concatenated by channel, without pooling or cropping."""
        x = _concatenate_channels(list(inputs))
        if self.norm and self.layer.norm == "before":
            x = self.norm(x).relu_()
        x = apply_convolution(x, self.conv.weight, self.layer.resample, self.conv.bias)
        return self.norm(x).relu_() if self.norm and self.layer.norm == "after" else x


class PoolingLayer(nn.Module):
    """The pooling of `layer`, after its batch normalization, if any, which uses `epsilon`."""

    def __init__(self, layer: Layer, epsilon: float) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(layer.source.channels, epsilon) if layer.norm else None
        self.layer = layer

    def forward(self, *inputs: Tensor) -> Tensor:
        """Apply the layer to `inputs`, concatenated by channel."""
        x = _concatenate_channels(list(inputs))
        return _POOLING_FUNCTIONS[self.layer.operator](self.norm(x).relu_() if self.norm else x)


class Network(nn.Module):
    """A network with randomly initialized parameters.

    Args:
        architecture: The network's hyperparameters.
        class_count: The number of output channels.
        epsilon: The epsilon of every batch normalization.
        dropout: The dropout probability after each convolution except the stem, "up" layers
            and head.
        recompute: Whether to use gradient checkpointing. The backward pass then recomputes each
            layer's concatenated, activated input, so memory is linear in the number of features
            instead of quadratic.
    """

    def __init__(
        self,
        architecture: AnyArchitecture,
        class_count: int,
        epsilon: float = 1e-5,
        dropout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.layers = architecture.build_layers(class_count)
        self.epsilon = epsilon
        self.dropout = dropout
        self.recompute = recompute
        for layer in self.layers:
            module_type = ConvLayer if layer.has_weight else PoolingLayer
            self.add_module(layer.name, module_type(layer, epsilon))

    def get_conv_layer(self, layer: Layer) -> ConvLayer:
        """Return the submodule that holds the parameters of `layer`."""
        return cast(ConvLayer, getattr(self, layer.name))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [N, class_count, H, W] of normalized `images` [N, 3, H, W]."""
        return self.compute_exits(images)[-1]

    def compute_exits(self, images: Tensor) -> list[Tensor]:
        """Return the logits of each exit, in order. Those of a classifier have H = W = 1."""
        exit_logits = []
        features = FeatureStore()
        features.add(IMAGE_SPAN, images)
        for layer in self.layers:
            module = self.get_submodule(layer.name)
            inputs = features.get_tensors(layer.source)
            is_inner_layer = layer.kind not in ("stem", "stem7x7", "up", "head", "linear")
            if self.recompute and is_inner_layer and torch.is_grad_enabled():
                x = checkpoint(module, *inputs, use_reentrant=False)
            else:
                x = module(*inputs)
            if is_inner_layer and layer.has_weight and self.dropout:
                x = functional.dropout(x, self.dropout, self.training)
            if layer.kind == "down":
                x = functional.max_pool2d(x, 2)
            elif layer.kind == "up":
                x = features.crop_to_level(layer.target.level, x)
            features.add(layer.target, x)
            if layer.target.level == LOGITS_LEVEL:
                exit_logits.append(x)
        return exit_logits

    def export_state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that a weights file stores, by name."""
        state = self.state_dict()
        return {name: tensor for name, tensor in state.items() if "num_batches" not in name}

    def import_state_dict(self, state: dict[str, Tensor]) -> None:
        """Load `state`, keyed as in a weights file. Tensors that it omits keep their values."""
        self.load_state_dict(state, strict=False)


def load_network(weights: Weights) -> Network:
    """Return a network in evaluation mode, on the CPU, with a copy of `weights`."""
    metadata = weights.metadata
    network = Network(metadata.architecture, len(metadata.classes), metadata.epsilon)
    network.import_state_dict(
        {name: torch.tensor(array) for name, array in weights.tensors.items()}
    )
    return network.eval()


class InputStatistics(Protocol):
    """The per-channel mean and standard deviation of a network's RGB input, from 0 to 255."""

    @property
    def mean(self) -> tuple[float, float, float]: ...

    @property
    def std(self) -> tuple[float, float, float]: ...


def normalize_images(pixels: Tensor, statistics: InputStatistics) -> Tensor:
    """Convert RGB `pixels` [N, H, W, 3], from 0 to 255, to a network's float32 input [N, 3, H, W].

    The result is channels-last in memory. Nothing is copied from the host, which a CUDA graph
    would not allow.
    """
    channels = zip(pixels.float().unbind(3), statistics.mean, statistics.std, strict=True)
    normalized = [(channel - mean) / std for channel, mean, std in channels]
    return torch.stack(normalized, 3).permute(0, 3, 1, 2)
