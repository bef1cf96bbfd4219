"""The hyperparameters of an FC-DenseNet, and the list of layers that they define.

The stack of each level is:

    [block input | down block's features | upsampled features | up block's features]
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from fcdn_edge.errors import InputError
from fcdn_edge.model.layers import (
    IMAGE_SPAN,
    LOGITS_LEVEL,
    MAX_BLOCK_LAYERS,
    MAX_LEVEL,
    ActivationPosition,
    Layer,
    LayerBuilder,
    LayerKind,
    Span,
    check_channel_counts,
    check_layer_counts,
    check_network_size,
    check_squeeze_and_compression,
)
from fcdn_edge.types import Task

CLASSIC_LAYERS_PER_LEVEL = 3


@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of an FC-DenseNet. docs/variants.md describes each field.

    Tuples are ordered from full resolution to the lowest. The field names are stored keys.

    Raises:
        InputError: A field is out of range, or the network exceeds the size limits.
    """

    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}
    task: ClassVar[Task] = "segment"
    keeps_aspect_ratio: ClassVar[bool] = True
    # Stored calibrations describe the outputs of 1x1 layers before the next normalization.
    folds_squeeze_norm: ClassVar[bool] = False

    growth: int | tuple[int, ...]
    blocks: tuple[int, ...]
    bottleneck: int
    stem: int = 48
    up_blocks: tuple[int, ...] | None = None
    activation: ActivationPosition = "before"
    squeeze: int = 0
    compression: float = 1.0
    classic: tuple[int, ...] | None = None
    stride: int = 1

    def __post_init__(self) -> None:
        self._check_lengths()
        self._check_ranges()
        check_network_size(self.build_layers(class_count=1))

    @property
    def growth_rates(self) -> tuple[int, ...]:
        """The growth rate of each level, ending with the bottleneck's."""
        if isinstance(self.growth, int):
            return (self.growth,) * (len(self.blocks) + 1)
        return self.growth

    @property
    def supports_shared_norm(self) -> bool:
        """Whether the blocks are those of the paper, whose layers can share normalizations."""
        return self.activation == "before" and not self.squeeze and not self.classic

    def build_layers(self, class_count: int) -> list[Layer]:
        """Return the layers in execution order, ending in `class_count` logits."""
        return LayerBuilder.build_layers(partial(_add_layers, self, class_count), has_bias=True)

    def _check_lengths(self) -> None:
        depth = len(self.blocks)
        if not 1 <= depth <= MAX_LEVEL:
            raise InputError(f"blocks must have 1 to {MAX_LEVEL} elements, got {depth}")
        if len(self.growth_rates) != depth + 1:
            raise InputError(
                f"growth must be one number, or {depth + 1}: one for each block and one for the "
                f"bottleneck, got {len(self.growth_rates)}"
            )
        for name, values in (("up_blocks", self.up_blocks), ("classic", self.classic)):
            if values is not None and len(values) != depth:
                raise InputError(
                    f"{name} must have as many elements as blocks ({depth}), got {len(values)}"
                )
        if self.classic and self.up_blocks:
            raise InputError("classic and up_blocks are mutually exclusive", remedy="remove one")

    def _check_ranges(self) -> None:
        check_layer_counts("blocks", self.blocks, 0)
        check_layer_counts("up_blocks", self.up_blocks or (), 0)
        if not 1 <= self.bottleneck <= MAX_BLOCK_LAYERS:
            raise InputError(
                f"bottleneck must be 1 to {MAX_BLOCK_LAYERS} layers, got {self.bottleneck}"
            )
        check_channel_counts("growth", self.growth_rates)
        check_channel_counts("stem", [self.stem])
        check_channel_counts("classic", self.classic or ())
        if self.stride != 1 and (self.stride, self.blocks[0]) != (2, 0):
            raise InputError(
                "stride must be 1, or 2 if blocks starts with 0, "
                f"got stride={self.stride} and blocks={list(self.blocks)}"
            )
        check_squeeze_and_compression(self.squeeze, self.compression)


def _add_layers(architecture: Architecture, class_count: int, builder: LayerBuilder) -> None:
    depth = len(architecture.blocks)
    growth_rates = architecture.growth_rates
    activation = architecture.activation
    classic_widths = architecture.classic
    up_blocks = architecture.up_blocks or architecture.blocks

    def add_layer(name: str, kind: LayerKind, source: Span, level: int, out_channels: int) -> Span:
        has_norm = activation == "after" or kind not in ("stem", "up")
        norm = activation if has_norm else None
        return builder.add_layer(name, kind, source, level, out_channels, norm)

    def add_dense_block(name: str, level: int, layer_count: int) -> Span:
        return builder.add_dense_block(
            name, level, layer_count, growth_rates[level], architecture.squeeze, activation
        )

    def add_transition(name: str, kind: LayerKind, source: Span, level: int) -> Span:
        out_channels = source.channels
        if architecture.compression < 1:
            # Round up to a positive multiple of the growth rate, ignoring floating-point error.
            multiple = round(out_channels * architecture.compression / growth_rates[level], 6)
            out_channels = math.ceil(multiple or 1) * growth_rates[level]
        return add_layer(name, kind, source, level, out_channels)

    stem_level = architecture.stride - 1
    add_layer("stem", "stem", IMAGE_SPAN, stem_level, architecture.stem)
    for level in range(stem_level, depth):
        add_dense_block(f"encoder{level}", level, architecture.blocks[level])
        add_transition(f"down{level}", "down", builder.get_stack(level), level + 1)
    features = add_dense_block("bottleneck", depth, architecture.bottleneck)
    for level in reversed(range(depth)):
        features = add_transition(f"up{level}", "up", features, level)
        if classic_widths:
            features = builder.get_stack(level)
            for index in range(CLASSIC_LAYERS_PER_LEVEL):
                name = f"decoder{level}_{index}"
                features = add_layer(name, "plain", features, level, classic_widths[level])
        elif up_blocks[level]:
            features = add_dense_block(f"decoder{level}", level, up_blocks[level])
    head_source = features if classic_widths else builder.get_stack(0)
    builder.add_layer("head", "head", head_source, LOGITS_LEVEL, class_count, None)


PUBLISHED_ARCHITECTURES = {
    "fcdn56": Architecture(growth=12, blocks=(4, 4, 4, 4, 4), bottleneck=4),
    "fcdn67": Architecture(growth=16, blocks=(5, 5, 5, 5, 5), bottleneck=5),
    "fcdn103": Architecture(growth=16, blocks=(4, 5, 7, 10, 12), bottleneck=15),
}
ARCHITECTURES = {
    **PUBLISHED_ARCHITECTURES,
    "fcdn-lite": Architecture(
        growth=(16, 32, 32, 32, 32, 32),
        blocks=(0, 1, 4, 5, 5),
        bottleneck=4,
        stem=32,
        up_blocks=(0, 1, 2, 3, 3),
        activation="after",
        compression=0.5,
        stride=2,
    ),
    "fcdn-nano": Architecture(
        growth=(16, 16, 16, 32, 32, 32),
        blocks=(0, 1, 3, 4, 5),
        bottleneck=4,
        stem=16,
        up_blocks=(0, 1, 2, 2, 3),
        activation="after",
        compression=0.5,
        stride=2,
    ),
    "fcdn-classic": Architecture(
        growth=16, blocks=(4, 5, 7, 10, 12), bottleneck=15, classic=(64, 128, 128, 256, 512)
    ),
}
