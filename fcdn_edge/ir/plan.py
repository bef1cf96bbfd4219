"""The plan: the intermediate representation that the ONNX builder and the fused backends read.

There is one feature buffer per level, each with half the width and height of the previous one. A
step reads a span of channels, applies `relu(x * scale + shift)`, pads with zeros, applies its
operator, and writes another span.

A quantized step uses integer arithmetic. It rounds its activated input to 0..127, sums the int8
products exactly, adds an int32 bias, multiplies by `weight_scale`, and rounds to -128..127. The
image is shifted by integers, and is not clamped. Logits and the results of global pooling are
float32, and are not rounded, so a linear step multiplies float32 inputs by int8 weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fcdn_edge.model.layers import (
    IMAGE_LEVEL,
    IMAGE_SPAN,
    POOLING_OPERATORS,
    VECTOR_LEVEL,
    Operator,
    Resample,
    Span,
)
from fcdn_edge.types import Size, Task

Precision = Literal["fp32", "fp16", "int8"]
# A float32 output in addition to the mask: the winning class's softmax probability [H, W], or the
# logits [classes, H, W].
ExtraOutput = Literal["confidence", "logits"]

MAX_ACTIVATION = 127
# A quantized step's activation is floor((x * multiplier + addend) / FIXED_POINT_SCALE).
FIXED_POINT_SCALE = 256


@dataclass(frozen=True)
class Step:
    """One operator, with the activation before it.

    Attributes:
        name: The name of the layer, or of the merged layers, that the step computes.
        source: The channels that the step reads.
        target: The channels that the step writes.
        weight: The kernel [out_channels, in_channels, k, k]: int8 if quantized, else float32. A
            pooling step has [channels, 1, 1, 1], which multiplies each pooled channel.
        bias: The bias [out_channels]: int32 if quantized, else float32.
        scale: The input's float32 multiplier [in_channels], or None for no affine and no ReLU.
        shift: The input's float32 addend [in_channels], or None if `scale` is None.
        resample: What follows a convolution. "pool" is 2x2 max pooling. "up" is a transposed
            convolution with stride 2, cropped to the target level. "stride" keeps the even rows and
            columns that fit the target level.
        accumulate: Whether the result is added to the target channels instead of replacing them.
        weight_scale: The float32 multiplier [out_channels] of the integer sums, or None in a
            floating-point step.
        operator: "max_pool" has a 3x3 window, centered like a convolution's with "stride".
            "average_pool" has a 2x2 window and stride 2. "global_pool" writes each channel's mean
            to VECTOR_LEVEL, which "linear" reads.
        exit_threshold: In a linear step before the last step, the softmax probability from which
            its logits are the network's result.
    """

    name: str
    source: Span
    target: Span
    weight: np.ndarray
    bias: np.ndarray
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None
    resample: Resample = "none"
    accumulate: bool = False
    weight_scale: np.ndarray | None = None
    operator: Operator = "convolution"
    exit_threshold: float | None = None

    @property
    def is_pooling(self) -> bool:
        """Whether each output channel depends only on the same input channel."""
        return self.operator in POOLING_OPERATORS

    @property
    def is_quantized(self) -> bool:
        """Whether the step uses integer arithmetic."""
        return self.weight_scale is not None

    @property
    def kernel_size(self) -> int:
        """The height and width of the kernel."""
        return int(self.weight.shape[-1])

    @property
    def has_relu(self) -> bool:
        """Whether the step applies ReLU to its input. The stem never does."""
        return self.scale is not None and self.source.level != IMAGE_LEVEL

    @property
    def has_plain_relu(self) -> bool:
        """Whether the step applies ReLU to its input with a scale of 1 and a shift of 0."""
        scale, shift = self.get_affine()
        return self.has_relu and bool((scale == 1).all()) and not shift.any()

    def align_inputs(self, values: np.ndarray) -> np.ndarray:
        """Return `values` [in_channels] in a shape that broadcasts to `weight.shape[:2]`."""
        return values[:, None] if self.is_pooling else values[None]

    def get_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(scale, shift)`, each [in_channels], or ones and zeros if the step has none."""
        if self.scale is None or self.shift is None:
            return np.ones(self.source.channels, "f4"), np.zeros(self.source.channels, "f4")
        return self.scale, self.shift

    def get_fixed_point(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a quantized step's `(multiplier, addend)`, each int32 [in_channels].

        This is the inverse of `decode_fixed_point`.
        """
        scale, shift = self.get_affine()
        multiplier = np.rint(scale * FIXED_POINT_SCALE)
        addend = np.floor((shift + 0.5) * FIXED_POINT_SCALE)
        return multiplier.astype(np.int32), addend.astype(np.int32)

    def get_stem_zero_point(self) -> np.ndarray:
        """Return the pixel value that represents zero padding in a quantized stem, as int32 [3]."""
        _, shift = self.get_affine()
        return (-np.rint(shift).clip(-255, 0)).astype(np.int32)


Plan = tuple[Step, ...]


def decode_fixed_point(multiplier: np.ndarray, addend: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 `(scale, shift)` that represent a fixed-point `multiplier` and `addend`.

    For an integer `x`, `rint(x * scale + shift)` has no ties and is exactly
    `floor((x * multiplier + addend) / FIXED_POINT_SCALE)`.
    """
    scale = multiplier / FIXED_POINT_SCALE
    shift = (addend + 0.5) / FIXED_POINT_SCALE - 0.5
    return scale.astype("f4"), shift.astype("f4")


def compute_winograd_magnitude(weight: np.ndarray) -> np.ndarray:
    """Return `|top + bottom| + |middle|` for each column of the 3x3 kernels in `weight`.

    The result is [out_channels, in_channels, 1, 3]. If it fits int8, the CPU backend can use the
    Winograd transform F(2, 3), which computes two rows exactly with 4 multiplications instead of 6.
    """
    return abs(weight[:, :, :1] + weight[:, :, 2:]) + abs(weight[:, :, 1:2])


def can_fuse_relu(plan: Plan, span: Span) -> bool:
    """Return whether the step that writes `span` can apply ReLU on behalf of its consumers.

    It can if every consumer in `plan` applies a plain ReLU and no step accumulates into `span`.
    The result is the convolution-ReLU pair that accelerators fuse.
    """
    return (
        span.level >= 0
        and all(step.has_plain_relu for step in plan if step.source.overlaps(span))
        and not any(step.accumulate for step in plan if step.target.overlaps(span))
    )


def get_level_size(size: Size, level: int) -> Size:
    """Return the size of the feature maps at `level`, for an input of `size`."""
    if level == VECTOR_LEVEL:
        return Size(1, 1)
    return Size(size.width >> max(level, 0), size.height >> max(level, 0))


def get_target_size(step: Step, size: Size) -> Size:
    """Return the size of the feature maps that `step` writes, for an input of `size`."""
    return get_level_size(size, VECTOR_LEVEL if step.operator == "linear" else step.target.level)


def get_plan_task(plan: Plan) -> Task:
    """Return the task of `plan`, which its last operator determines."""
    return "classify" if plan[-1].operator == "linear" else "segment"


def count_level_channels(plan: Plan) -> dict[int, int]:
    """Return the channel count of each level's buffer, including the image and the logits."""
    channel_counts = {IMAGE_LEVEL: IMAGE_SPAN.channels}
    for step in plan:
        level = step.target.level
        channel_counts[level] = max(channel_counts.get(level, 0), step.target.stop)
    return channel_counts


def get_output_shape(name: ExtraOutput, class_count: int, size: Size) -> tuple[int, ...]:
    """Return the shape of the extra output `name` for one frame of `size`."""
    width, height = size
    return (class_count, height, width) if name == "logits" else (height, width)


def count_output_planes(name: ExtraOutput | None, class_count: int) -> int:
    """Return the number of values per pixel in the extra output `name`."""
    return {None: 0, "confidence": 1, "logits": class_count}[name]


def count_multiply_adds(plan: Plan, size: Size) -> int:
    """Return the number of multiply-adds for one frame of `size`, with direct convolution."""
    # The kernel is applied at each source pixel, except that a stride skips three in four.
    spans = [step.target if step.resample == "stride" else step.source for step in plan]
    return sum(
        int(np.prod(get_level_size(size, span.level))) * step.weight.size
        for step, span in zip(plan, spans, strict=True)
    )
