"""The layers of a network, and the builder that every architecture uses to list them.

Each resolution, called a level, has one append-only stack of channels. Every layer reads one
contiguous span and appends another, so concatenation is implicit. Temporary features, such as the
outputs of DenseNet-B's 1x1 layers, are not part of the stack. They use the channels before it.
"""

from __future__ import annotations

import builtins
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

from fcdn_edge.errors import InputError

LayerKind = Literal[
    "stem",
    "stem7x7",
    "dense",
    "squeeze",
    "plain",
    "strided",
    "transition",
    "down",
    "up",
    "head",
    "max_pool",
    "average_pool",
    "global_pool",
    "linear",
]
Operator = Literal["convolution", "max_pool", "average_pool", "global_pool", "linear"]
ActivationPosition = Literal["before", "after"]
Resample = Literal["none", "stride", "pool", "up"]

POOLING_OPERATORS: tuple[Operator, ...] = ("max_pool", "average_pool", "global_pool")

# Sentinel levels for the network's input and output, and for the results of global pooling.
IMAGE_LEVEL = -1
LOGITS_LEVEL = -2
VECTOR_LEVEL = -3

MAX_LEVEL = 5
MAX_CHANNELS = 16_384
MAX_BLOCK_LAYERS = 64
MAX_SQUEEZE = 8
MAX_WEIGHTS = 100_000_000

# The operator and the kernel size of each kind of layer.
_LAYER_KINDS: dict[LayerKind, tuple[Operator, int]] = {
    "stem": ("convolution", 3),
    "stem7x7": ("convolution", 7),
    "dense": ("convolution", 3),
    "squeeze": ("convolution", 1),
    "plain": ("convolution", 3),
    "strided": ("convolution", 3),
    "transition": ("convolution", 1),
    "down": ("convolution", 1),
    "up": ("convolution", 3),
    "head": ("convolution", 1),
    "max_pool": ("max_pool", 1),
    "average_pool": ("average_pool", 1),
    "global_pool": ("global_pool", 1),
    "linear": ("linear", 1),
}


class Span(NamedTuple):
    """The channels from `start` to `stop`, exclusive, of one level's stack."""

    level: int
    start: int
    stop: int

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self.stop - self.start

    @property
    def slice(self) -> builtins.slice:
        """The slice that selects the channels from the level's stack."""
        return slice(self.start, self.stop)

    def overlaps(self, other: Span) -> bool:
        """Return whether this span and `other` have a channel in common."""
        return self.level == other.level and self.start < other.stop and other.start < self.stop

    def covers(self, other: Span) -> bool:
        """Return whether this span contains every channel of `other`."""
        return self.level == other.level and self.start <= other.start and other.stop <= self.stop


IMAGE_SPAN = Span(IMAGE_LEVEL, 0, 3)


@dataclass(frozen=True)
class Layer:
    """One operator of a network, with its normalization.

    Attributes:
        name: The prefix of the layer's tensor names.
        kind: The layer's role. A "down" layer max-pools its output, and an "up" layer is a
            transposed convolution with stride 2. Any other convolution that writes the next level
            has stride 2.
        source: The channels that the layer reads.
        target: The channels that the layer writes.
        norm: Whether batch normalization and ReLU come before or after the operator, or None if
            the layer has neither.
        has_bias: Whether the layer has a bias tensor.
    """

    name: str
    kind: LayerKind
    source: Span
    target: Span
    norm: ActivationPosition | None
    has_bias: bool = True

    @property
    def operator(self) -> Operator:
        """The operator that the layer computes."""
        return _LAYER_KINDS[self.kind][0]

    @property
    def has_weight(self) -> bool:
        """Whether the layer has a weight tensor."""
        return self.operator not in POOLING_OPERATORS

    @property
    def kernel_size(self) -> int:
        """The height and width of the weight tensor."""
        return _LAYER_KINDS[self.kind][1]

    @property
    def resample(self) -> Resample:
        """The way in which a convolution changes the resolution between `source` and `target`."""
        if self.kind == "down":
            return "pool"
        if self.kind == "up":
            return "up"
        is_strided = self.has_weight and self.target.level > max(self.source.level, 0)
        return "stride" if is_strided else "none"

    @property
    def normalized_span(self) -> Span:
        """The channels that the layer's batch normalization applies to."""
        return self.source if self.norm == "before" else self.target


class LayerBuilder:
    """Appends layers, and allocates their channels. `build_layers` creates it.

    Args:
        stack_starts: The number of channels that each level reserves for temporary features.
        has_bias: Whether convolutions have a bias. Linear layers always do.
    """

    def __init__(self, stack_starts: Counter[int], has_bias: bool) -> None:
        self.layers: list[Layer] = []
        self.temporary_stops: Counter[int] = Counter()
        self._stack_starts = stack_starts.copy()
        self._stack_stops = stack_starts.copy()
        self._has_bias = has_bias

    @classmethod
    def build_layers(
        cls, add_layers: Callable[[LayerBuilder], None], has_bias: bool
    ) -> list[Layer]:
        """Return the layers that `add_layers` adds. A first call counts the temporary channels."""
        counter = cls(Counter(), has_bias)
        add_layers(counter)
        builder = cls(counter.temporary_stops, has_bias)
        add_layers(builder)
        return builder.layers

    def get_stack(self, level: int) -> Span:
        """Return the channels of the stack at `level`."""
        return Span(level, self._stack_starts[level], self._stack_stops[level])

    def clear_stack(self, level: int) -> Span:
        """Start an empty stack at `level`, and return the previous one."""
        stack = self.get_stack(level)
        self._stack_starts[level] = stack.stop
        return stack

    def add_layer(
        self,
        name: str,
        kind: LayerKind,
        source: Span,
        level: int,
        out_channels: int,
        norm: ActivationPosition | None,
        is_temporary: bool = False,
    ) -> Span:
        """Add a layer that writes `out_channels` new channels at `level`, and return them.

        Every layer that writes LOGITS_LEVEL writes the same channels.
        """
        stops = self.temporary_stops if is_temporary else self._stack_stops
        target = Span(level, stops[level], stops[level] + out_channels)
        if level != LOGITS_LEVEL:
            stops[level] = target.stop
        has_bias = self._has_bias or kind == "linear"
        self.layers.append(Layer(name, kind, source, target, norm, has_bias))
        return target

    def add_dense_layer(
        self,
        name: str,
        source: Span,
        level: int,
        out_channels: int,
        squeeze_width: int,
        norm: ActivationPosition,
    ) -> None:
        """Add a 3x3 layer that writes `level`, after a 1x1 layer unless `squeeze_width` is 0."""
        if squeeze_width:
            source = self.add_layer(
                f"{name}_squeeze", "squeeze", source, source.level, squeeze_width, norm, True
            )
        kind: LayerKind = "dense" if level == source.level else "strided"
        self.add_layer(name, kind, source, level, out_channels, norm)

    def add_dense_block(
        self,
        name: str,
        level: int,
        layer_count: int,
        growth_rate: int,
        squeeze: int,
        norm: ActivationPosition,
    ) -> Span:
        """Add `layer_count` dense layers, each of which reads the stack, and return their outputs.

        The 1x1 layers have `squeeze * growth_rate` outputs.
        """
        start = self._stack_stops[level]
        for index in range(layer_count):
            source = self.get_stack(level)
            self.add_dense_layer(
                f"{name}_{index}", source, level, growth_rate, squeeze * growth_rate, norm
            )
        return Span(level, start, self._stack_stops[level])


class Node(Protocol):
    """A layer, or a step of a plan."""

    @property
    def source(self) -> Span: ...

    @property
    def target(self) -> Span: ...


NodeT = TypeVar("NodeT", bound=Node)


def order_by_exit(nodes: Sequence[NodeT], exit_indices: Sequence[int]) -> list[NodeT]:
    """Return the `nodes` that those at `exit_indices` depend on, each as late as possible.

    The result has every dependency of the first exit, then that exit, then the remaining
    dependencies of the second, and so on.
    """
    indices: dict[int, None] = {}  # an ordered set
    for exit_index in exit_indices:
        required = [exit_index]
        sources = {nodes[exit_index].source}
        for index in reversed(range(exit_index)):
            if any(nodes[index].target.overlaps(source) for source in sources):
                required.append(index)
                sources.add(nodes[index].source)
        indices |= dict.fromkeys(reversed(required))
    return [nodes[index] for index in indices]


def check_channel_counts(name: str, channel_counts: Sequence[int]) -> None:
    """Raise InputError unless each of `channel_counts`, from the field `name`, is valid."""
    for channel_count in channel_counts:
        if not 0 < channel_count <= MAX_CHANNELS or channel_count % 4:
            raise InputError(
                f"{name} must be a multiple of 4 from 4 to {MAX_CHANNELS}, got {channel_count}"
            )


def check_layer_counts(name: str, layer_counts: Sequence[int], minimum: int) -> None:
    """Raise InputError unless each of `layer_counts`, from the field `name`, is valid."""
    for layer_count in layer_counts:
        if not minimum <= layer_count <= MAX_BLOCK_LAYERS:
            raise InputError(
                f"each element of {name} must be {minimum} to {MAX_BLOCK_LAYERS} layers, "
                f"got {layer_count}"
            )


def check_squeeze_and_compression(squeeze: int, compression: float) -> None:
    """Raise InputError if either hyperparameter is out of range."""
    if not 0 <= squeeze <= MAX_SQUEEZE:
        raise InputError(f"squeeze must be from 0 to {MAX_SQUEEZE}, got {squeeze}")
    if not 0 < compression <= 1:
        raise InputError(f"compression must be above 0 and at most 1, got {compression}")


def check_network_size(layers: Sequence[Layer]) -> None:
    """Raise InputError if `layers` exceed MAX_CHANNELS or MAX_WEIGHTS."""
    remedy = "reduce the widths or the number of layers"
    channel_count = max(layer.target.stop for layer in layers)
    if channel_count > MAX_CHANNELS:
        raise InputError(
            f"a level can have at most {MAX_CHANNELS} channels, got {channel_count}", remedy=remedy
        )
    weight_count = sum(
        layer.source.channels * layer.target.channels * layer.kernel_size**2
        for layer in layers
        if layer.has_weight
    )
    if weight_count > MAX_WEIGHTS:
        raise InputError(
            f"a network can have at most {MAX_WEIGHTS:,} weights, got {weight_count:,}",
            remedy=remedy,
        )
