"""The hyperparameters of the image classifiers, and the lists of layers that they define."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from fcdn_edge.errors import InputError
from fcdn_edge.model.layers import (
    IMAGE_SPAN,
    LOGITS_LEVEL,
    MAX_BLOCK_LAYERS,
    MAX_LEVEL,
    VECTOR_LEVEL,
    ActivationPosition,
    Layer,
    LayerBuilder,
    Span,
    check_channel_counts,
    check_layer_counts,
    check_network_size,
    check_squeeze_and_compression,
    order_by_exit,
)
from fcdn_edge.types import Size, Task

SMALL_IMAGE_SIZE = Size(32, 32)
IMAGENET_SIZE = Size(224, 224)
EXIT_CONVOLUTION_COUNT = 2  # each has stride 2
MAX_EXIT_COUNT = 16


class ClassifierArchitecture:
    """The behavior that the classifiers share. Their convolutions have no bias."""

    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}
    task: ClassVar[Task] = "classify"
    keeps_aspect_ratio: ClassVar[bool] = False
    supports_shared_norm: ClassVar[bool] = False
    folds_squeeze_norm: ClassVar[bool] = True

    @property
    def default_size(self) -> Size:
        """The input size that the architecture was designed for."""
        return SMALL_IMAGE_SIZE

    def build_layers(self, class_count: int) -> list[Layer]:
        """Return the layers in execution order. Each exit is a linear layer of `class_count`."""
        layers = LayerBuilder.build_layers(partial(self._add_layers, class_count), has_bias=False)
        exit_indices = [index for index, layer in enumerate(layers) if layer.kind == "linear"]
        return order_by_exit(layers, exit_indices)

    def _add_layers(self, class_count: int, builder: LayerBuilder) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class DenseNet(ClassifierArchitecture):
    """A DenseNet (Huang et al., 2017). The field names are stored keys.

    Attributes:
        growth: The number of channels that each layer adds.
        blocks: The number of layers in each dense block.
        stem: The number of outputs of the first convolution.
        squeeze: The width of DenseNet-B's 1x1 layers as a multiple of `growth`, or 0 for none.
        compression: The fraction of its channels that a transition keeps, rounded down.
        stride: 1 for a 3x3 stem, or 4 for ImageNet's 7x7 stem and max pooling.

    Raises:
        InputError: A field is out of range, or the network exceeds the size limits.
    """

    growth: int
    blocks: tuple[int, ...]
    stem: int
    squeeze: int = 0
    compression: float = 1.0
    stride: Literal[1, 4] = 1
    family: Literal["densenet"] = "densenet"

    def __post_init__(self) -> None:
        max_block_count = MAX_LEVEL + 1 - self._first_level
        if not 1 <= len(self.blocks) <= max_block_count:
            raise InputError(
                f"blocks must have 1 to {max_block_count} elements, got {len(self.blocks)}"
            )
        check_layer_counts("blocks", self.blocks, 1)
        check_channel_counts("growth", [self.growth])
        check_channel_counts("stem", [self.stem])
        check_squeeze_and_compression(self.squeeze, self.compression)
        check_network_size(self.build_layers(class_count=1))

    @property
    def default_size(self) -> Size:
        return IMAGENET_SIZE if self._first_level else SMALL_IMAGE_SIZE

    @property
    def _first_level(self) -> int:
        return self.stride // 2

    def _add_layers(self, class_count: int, builder: LayerBuilder) -> None:
        level = self._first_level
        if level:
            stem = builder.add_layer("stem", "stem7x7", IMAGE_SPAN, 1, self.stem, "after")
            builder.add_layer("stem_pool", "max_pool", stem, level, self.stem, None)
        else:
            builder.add_layer("stem", "stem", IMAGE_SPAN, level, self.stem, None)
        for index, layer_count in enumerate(self.blocks):
            if index:
                level += 1
                self._add_transition(builder, f"transition{index - 1}", level)
            builder.add_dense_block(
                f"block{index}", level, layer_count, self.growth, self.squeeze, "before"
            )
        _add_head(builder, "head", builder.get_stack(level), class_count, "before")

    def _add_transition(self, builder: LayerBuilder, name: str, level: int) -> None:
        """Pool first: the 1x1 convolution then gives the paper's result at a quarter the cost."""
        source = builder.get_stack(level - 1)
        pooled = builder.add_layer(
            f"{name}_pool", "average_pool", source, level, source.channels, "before", True
        )
        out_channels = _compress_channels(source, self.compression)
        builder.add_layer(name, "transition", pooled, level, out_channels, None)


@dataclass(frozen=True)
class MultiScaleDenseNet(ClassifierArchitecture):
    """A Multi-Scale DenseNet (Huang et al., 2018). The field names are stored keys.

    Each layer writes every scale that is still in use, from that scale and from the next finer
    one. The network is divided into one part per scale. After each part, transitions compress the
    stacks, and the finest remaining scale stops growing.

    Attributes:
        growth: The number of channels that a layer adds to each scale, from the finest.
        blocks: The number of layers before each exit, since the previous one.
        stem: The number of initial channels of each scale.
        squeeze: The maximum width of the 1x1 layers as a multiple of the channels that the
            following 3x3 layer adds, or 0 for none.
        compression: The fraction of its channels that a transition keeps, rounded down.
        exit_width: The number of outputs of both convolutions of each exit.

    Raises:
        InputError: A field is out of range, or the network exceeds the size limits.
    """

    growth: tuple[int, ...]
    blocks: tuple[int, ...]
    stem: tuple[int, ...]
    squeeze: int = 4
    compression: float = 0.5
    exit_width: int = 128
    family: Literal["msdnet"] = "msdnet"

    def __post_init__(self) -> None:
        max_scale_count = MAX_LEVEL + 1 - EXIT_CONVOLUTION_COUNT
        if not 1 <= len(self.growth) == len(self.stem) <= max_scale_count:
            raise InputError(
                f"growth and stem must have the same length, from 1 to {max_scale_count}, got "
                f"{len(self.growth)} and {len(self.stem)}"
            )
        if not 1 <= len(self.blocks) <= MAX_EXIT_COUNT:
            raise InputError(
                f"blocks must have 1 to {MAX_EXIT_COUNT} elements, got {len(self.blocks)}"
            )
        check_layer_counts("blocks", self.blocks, 1)
        if sum(self.blocks) > MAX_BLOCK_LAYERS:
            raise InputError(
                f"blocks must sum to at most {MAX_BLOCK_LAYERS} layers, got {sum(self.blocks)}"
            )
        check_channel_counts("growth", self.growth)
        check_channel_counts("stem", self.stem)
        check_channel_counts("exit_width", [self.exit_width])
        check_squeeze_and_compression(self.squeeze, self.compression)
        check_network_size(self.build_layers(class_count=1))

    def _add_layers(self, class_count: int, builder: LayerBuilder) -> None:
        scale_count = len(self.growth)
        features = builder.add_layer("stem", "stem", IMAGE_SPAN, 0, self.stem[0], "after")
        for level, width in enumerate(self.stem[1:], 1):
            features = builder.add_layer(f"stem{level}", "strided", features, level, width, "after")
        layer_index = 0
        finest_level = 0
        for exit_index, layer_count in enumerate(self.blocks):
            for _ in range(layer_count):
                previous_finest_level = finest_level
                finest_level = layer_index * scale_count // sum(self.blocks)
                if finest_level > previous_finest_level:
                    for level in range(finest_level, scale_count):
                        self._add_transition(builder, f"transition{layer_index}_{level}", level)
                # From the coarsest, so that each reads the finer stack before it is extended.
                for level in reversed(range(finest_level, scale_count)):
                    name = f"layer{layer_index}_{level}"
                    self._add_scale(builder, name, level, level > previous_finest_level)
                layer_index += 1
            self._add_exit(builder, f"exit{exit_index}", class_count)

    def _add_transition(self, builder: LayerBuilder, name: str, level: int) -> None:
        source = builder.clear_stack(level)
        out_channels = _compress_channels(source, self.compression)
        builder.add_layer(name, "transition", source, level, out_channels, "after")

    def _add_scale(self, builder: LayerBuilder, name: str, level: int, reads_finer: bool) -> None:
        """Add a layer's outputs at `level`. With `reads_finer`, half are from the finer stack."""
        sources = {name: builder.get_stack(level)}
        if reads_finer:
            sources[f"{name}_down"] = builder.get_stack(level - 1)
        out_channels = self.growth[level] // len(sources)
        for layer_name, source in sources.items():
            squeeze_width = min(self.squeeze * out_channels, source.channels)
            builder.add_dense_layer(layer_name, source, level, out_channels, squeeze_width, "after")

    def _add_exit(self, builder: LayerBuilder, name: str, class_count: int) -> None:
        features = builder.get_stack(len(self.growth) - 1)
        for index in range(EXIT_CONVOLUTION_COUNT):
            level = features.level + 1
            features = builder.add_layer(
                f"{name}_{index}", "strided", features, level, self.exit_width, "after"
            )
        _add_head(builder, name, features, class_count, None)


def _compress_channels(source: Span, compression: float) -> int:
    """Return the output count of a transition, rounded down, ignoring floating-point error."""
    return max(1, math.floor(round(source.channels * compression, 6)))


def _add_head(
    builder: LayerBuilder,
    name: str,
    source: Span,
    class_count: int,
    norm: ActivationPosition | None,
) -> None:
    vector = builder.add_layer(
        f"{name}_pool", "global_pool", source, VECTOR_LEVEL, source.channels, norm
    )
    builder.add_layer(name, "linear", vector, LOGITS_LEVEL, class_count, None)


def _create_small_densenet(depth: int, growth: int, is_bc: bool = False) -> DenseNet:
    """Return the paper's network for 32x32 images."""
    if is_bc:
        return DenseNet(growth, ((depth - 4) // 6,) * 3, 2 * growth, squeeze=4, compression=0.5)
    return DenseNet(growth, ((depth - 4) // 3,) * 3, stem=16)


def _create_imagenet_densenet(growth: int, *blocks: int) -> DenseNet:
    return DenseNet(growth, blocks, stem=2 * growth, squeeze=4, compression=0.5, stride=4)


CLASSIFIERS: dict[str, DenseNet | MultiScaleDenseNet] = {
    "densenet40": _create_small_densenet(40, 12),
    "densenet100": _create_small_densenet(100, 12),
    "densenet-bc22": _create_small_densenet(22, 12, is_bc=True),
    "densenet-bc40": _create_small_densenet(40, 12, is_bc=True),
    "densenet-bc100": _create_small_densenet(100, 12, is_bc=True),
    "densenet-bc190": _create_small_densenet(190, 40, is_bc=True),
    "densenet121": _create_imagenet_densenet(32, 6, 12, 24, 16),
    "densenet161": _create_imagenet_densenet(48, 6, 12, 36, 24),
    "densenet169": _create_imagenet_densenet(32, 6, 12, 32, 32),
    "densenet201": _create_imagenet_densenet(32, 6, 12, 48, 32),
    "densenet264": _create_imagenet_densenet(32, 6, 12, 64, 48),
    "msdnet": MultiScaleDenseNet(growth=(8, 16, 32), blocks=(1, 2, 3, 6), stem=(16, 32, 64)),
}
