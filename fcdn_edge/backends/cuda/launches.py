"""Convert a quantized plan to kernel launches: buffers, packed constants and arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fcdn_edge.backends.outputs import TASKS
from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import (
    ExtraOutput,
    Plan,
    Step,
    can_fuse_relu,
    count_level_channels,
    get_level_size,
    get_plan_task,
    get_target_size,
)
from fcdn_edge.ir.validation import check_integer_plan
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL, VECTOR_LEVEL, Operator
from fcdn_edge.types import Size

VECTOR_BYTES = 16  # a thread loads this many bytes at once, so reads are aligned to it
MAX_TILE_CHANNELS = 64  # limits a tile's inputs, and its outputs in every step except the head
MAX_HEAD_TILE_CHANNELS = 256  # the argmax needs all classes in one tile
MAX_BATCH_PIXELS = 1 << 28
_FLOAT_BYTES = 4


class Variant(NamedTuple):
    """The compile-time properties of a step.

    Attributes:
        operator: The step's operator, which selects the kernel.
        mode: "head" for a convolution that writes the mask, "stem" or "strided_stem" for the first
            step, and otherwise the step's `resample`.
        kernel_size: The height and width of the convolution kernel.
        activate: Whether the kernel applies the affine transform and ReLU to its inputs.
        accumulate: Whether the kernel adds its results to the target's contents.
        store_alignment: A divisor of the target's address, pitch and channel count. It is the same
            in all steps that write int8 features, so that they share kernels.
        extra_output: The output that the head writes in addition to the mask, or "none".
    """

    operator: Operator
    mode: str
    kernel_size: int
    activate: bool
    accumulate: bool
    store_alignment: int
    extra_output: str = "none"

    @property
    def is_stem(self) -> bool:
        """Whether the step reads the image."""
        return self.mode in ("stem", "strided_stem")


class Arguments(NamedTuple):
    """The run-time arguments: seven device addresses, then 32-bit integers.

    A kernel takes those that it has parameters for.

    `weights` is int8 [kernel column, kernel row, output, input]. `activation` is the int32
    multipliers followed by the addends. Both are padded with zeros, which cancel the excess
    channels that a tile reads. A stem has one kernel column and row, whose inputs are the bytes of
    an RGB patch, and its `activation` is their zero points. A pooling step's `weights` is float32
    [output], divided by the number of pixels that it averages. `extra_target` receives the head's
    float32 extra output, and is 0 in a launch that has none.

    Pitches are in elements: between pixels for `source_pitch` and `target_pitch`, between outputs
    for `weight_pitch`, and between kernel rows for `weight_plane_pitch`. The multipliers and the
    addends are also `weight_pitch` apart. A frame has `row_count` by `column_count` positions.
    Results are clamped to `min_output`..127. The first `ready_input_count` inputs are complete
    before the previous launch starts.
    """

    source: int
    target: int
    weights: int
    bias: int
    scales: int
    activation: int
    extra_target: int
    source_pitch: int
    target_pitch: int
    weight_pitch: int
    weight_plane_pitch: int
    output_count: int
    input_count: int
    source_width: int
    source_height: int
    target_width: int
    target_height: int
    column_count: int
    row_count: int
    frame_count: int
    min_output: int
    ready_input_count: int

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The arguments that are not addresses, which are the same in every process."""
        return self[self._fields.index("source_pitch") :]


class Launch(NamedTuple):
    """The kernel launch of one step, for any of its candidate tiles."""

    variant: Variant
    arguments: Arguments


class _FeatureBuffer(NamedTuple):
    address: int
    pitch: int  # elements per pixel
    element_bytes: int = 1

    def get_address(self, channel: int) -> int:
        return self.address + channel * self.element_bytes


class _Layout(NamedTuple):
    """The parts of a launch that depend on the operator.

    Attributes:
        constants: The weights, bias, scales and activation, as `Arguments` describes them.
        column_count: See `Arguments`.
        row_count: See `Arguments`.
        input_padding: The number of unused input channels before the step's own, to align reads.
    """

    constants: list[np.ndarray]
    column_count: int
    row_count: int
    input_padding: int = 0


def validate_batch_size(size: Size, batch_size: int) -> None:
    """Raise InputError unless `size` is valid and the batch has 1 frame to MAX_BATCH_PIXELS."""
    size.validate()
    max_batch_size = MAX_BATCH_PIXELS // (size.width * size.height)
    if not 1 <= batch_size <= max_batch_size:
        raise InputError(f"batch must be 1 to {max_batch_size} at size {size}, got {batch_size}")


def build_launches(
    plan: Plan,
    size: Size,
    batch_size: int,
    image_address: int,
    output_address: int,
    allocate_memory: Callable[[int], int],
    upload_array: Callable[[np.ndarray], int],
    extra_output: ExtraOutput | None = None,
    extra_address: int = 0,
) -> list[Launch]:
    """Allocate the feature buffers, upload the constants, and return one launch per step.

    Args:
        plan: A plan in which every step is quantized.
        size: The size of a frame.
        batch_size: The number of frames per launch.
        image_address: The address of the input, uint8 [batch_size, height, width, 3].
        output_address: The address of the task's main output, for `batch_size` frames. Every exit
            of a classifier writes its logits there.
        allocate_memory: Returns the address of a new buffer of the given number of bytes.
        upload_array: Returns the address of a copy of the given array.
        extra_output: The output to compute in addition to the mask.
        extra_address: The address of that output, float32 [batch_size, planes, height, width].

    Raises:
        InputError: `plan` is malformed.
    """
    class_count = plan[-1].target.channels
    check_integer_plan(plan, class_count)
    output_type = TASKS[get_plan_task(plan)].get_type(size, class_count)
    # The output has one class index per pixel, or one vector of logits per frame.
    output_pitch = math.prod(output_type.shape) // math.prod(get_target_size(plan[-1], size))
    buffers = {
        IMAGE_LEVEL: _FeatureBuffer(image_address, 3),
        LOGITS_LEVEL: _FeatureBuffer(output_address, output_pitch),
    }
    for level, channel_count in count_level_channels(plan).items():
        if level not in buffers:
            pitch = _round_up(channel_count, VECTOR_BYTES)
            element_bytes = _FLOAT_BYTES if level == VECTOR_LEVEL else 1
            element_count = batch_size * math.prod(get_level_size(size, level)) * pitch
            # A tile can read past the last pixel's channels, by less than MAX_TILE_CHANNELS.
            address = allocate_memory(element_count * element_bytes + MAX_TILE_CHANNELS)
            buffers[level] = _FeatureBuffer(address, pitch, element_bytes)

    launches = []
    for index, step in enumerate(plan):
        source = buffers[step.source.level]
        target = buffers[step.target.level]
        source_size = get_level_size(size, step.source.level)
        target_size = get_target_size(step, size)
        layout = _LAYOUT_BUILDERS[step.operator](step, source_size, target_size)
        input_padding = layout.input_padding
        weights, bias, scales, activation = map(np.ascontiguousarray, layout.constants)
        arguments = Arguments(
            source=source.get_address(step.source.start - input_padding),
            target=target.get_address(step.target.start),
            weights=upload_array(weights),
            bias=upload_array(bias),
            scales=upload_array(scales),
            activation=upload_array(activation),
            extra_target=extra_address if step is plan[-1] else 0,
            source_pitch=source.pitch,
            target_pitch=target.pitch,
            weight_pitch=weights.shape[3],
            weight_plane_pitch=weights[0, 0].size,
            output_count=step.target.channels,
            input_count=input_padding + step.source.channels,
            source_width=source_size.width,
            source_height=source_size.height,
            target_width=target_size.width,
            target_height=target_size.height,
            column_count=layout.column_count,
            row_count=layout.row_count,
            frame_count=batch_size,
            min_output=0 if can_fuse_relu(plan, step.target) else -128,
            ready_input_count=_count_ready_inputs(step, plan[index - 1], input_padding),
        )
        launches.append(Launch(_select_variant(plan, step, extra_output), arguments))
    return launches


def _select_variant(plan: Plan, step: Step, extra_output: ExtraOutput | None) -> Variant:
    mode: str = step.resample
    if step is plan[0]:
        mode = "strided_stem" if mode == "stride" else "stem"
    elif step is plan[-1] and step.operator == "convolution":
        mode = "head"
    producers = [producer for producer in plan if producer.target.overlaps(step.source)]
    is_relu_fused = all(can_fuse_relu(plan, producer.target) for producer in producers)
    activate = step.has_relu and not is_relu_fused
    spans = [other.target for other in plan if other.target.level >= 0]
    bounds = [bound for span in spans for bound in (span.start, span.stop)]
    store_alignment = math.gcd(VECTOR_BYTES, *bounds) if step.target.level >= 0 else 1
    output_name = extra_output if extra_output and mode == "head" else "none"
    return Variant(
        step.operator,
        mode,
        step.kernel_size,
        activate,
        step.accumulate,
        store_alignment,
        output_name,
    )


def _count_ready_inputs(step: Step, previous_step: Step, input_padding: int) -> int:
    """Return the number of leading inputs that `previous_step` does not write, with the padding."""
    start = step.source.start - input_padding
    if previous_step.target.overlaps(step.source._replace(start=start)):
        return max(previous_step.target.start - start, 0)
    return step.source.stop - start


def _build_convolution_layout(step: Step, source_size: Size, target_size: Size) -> _Layout:
    width, height = target_size
    column_count, row_count = {
        "none": (width, divide_ceiling(height, 2)),
        "stride": (width, height),
        "pool": (2 * width, height),
        "up": (divide_ceiling(width, 2), divide_ceiling(height, 2)),
    }[step.resample]
    input_padding = step.source.start % VECTOR_BYTES
    return _Layout(_pack_matrices(step, input_padding), column_count, row_count, input_padding)


def _build_linear_layout(step: Step, source_size: Size, target_size: Size) -> _Layout:
    return _Layout(_pack_matrices(step, 0), *target_size)


def _build_pooling_layout(step: Step, source_size: Size, target_size: Size) -> _Layout:
    divisor = {"max_pool": 1, "average_pool": 4, "global_pool": math.prod(source_size)}
    weights = (step.weight.reshape(1, 1, 1, -1) / divisor[step.operator]).astype(np.float32)
    arrays = (weights, step.bias, np.asarray(step.weight_scale), np.stack(step.get_fixed_point()))
    pad_width = (0, -step.target.channels % MAX_TILE_CHANNELS)
    constants = [np.pad(array, [(0, 0)] * (array.ndim - 1) + [pad_width]) for array in arrays]
    return _Layout(constants, *target_size)


_LAYOUT_BUILDERS: dict[Operator, Callable[[Step, Size, Size], _Layout]] = {
    "convolution": _build_convolution_layout,
    "max_pool": _build_pooling_layout,
    "average_pool": _build_pooling_layout,
    "global_pool": _build_pooling_layout,
    "linear": _build_linear_layout,
}


def _pack_matrices(step: Step, input_padding: int) -> list[np.ndarray]:
    """Return `_Layout.constants` for a convolution or a linear step."""
    weights = step.weight.transpose(3, 2, 0, 1)
    bias = step.bias
    activation = np.stack(step.get_fixed_point())
    if step.source.level == IMAGE_LEVEL:
        # `pixel - 128` fits int8 but `pixel - zero_point` does not, so the kernel computes the
        # first, and the bias includes the difference.
        zero_point = step.get_stem_zero_point()
        bias = (bias + step.weight.sum((2, 3)) @ (128 - zero_point)).astype(np.int32)
        weights = step.weight.transpose(0, 2, 3, 1).reshape(1, 1, len(bias), -1)
        activation = np.tile(zero_point, (2, step.kernel_size**2))
    output_count, input_count = weights.shape[2:]
    is_head = step.target.level == LOGITS_LEVEL
    output_alignment = MAX_HEAD_TILE_CHANNELS if is_head else MAX_TILE_CHANNELS
    output_pad_width = (0, -output_count % output_alignment)
    input_pad_width = (input_padding, -(input_padding + input_count) % MAX_TILE_CHANNELS)
    return [
        np.pad(weights, [(0, 0), (0, 0), output_pad_width, input_pad_width]),
        np.pad(bias, output_pad_width),
        np.pad(np.asarray(step.weight_scale), output_pad_width),
        np.pad(activation, [(0, 0), input_pad_width]),
    ]


def divide_ceiling(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)


def _round_up(value: int, alignment: int) -> int:
    return divide_ceiling(value, alignment) * alignment
