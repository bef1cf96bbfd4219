"""Build an ONNX graph of standard operators from a plan, in a form that TensorRT runs efficiently.

Every quantized activation has the scale 1 and the zero point 0, because the plan has folded its
per-channel scales into the weights and the affine transforms. All inputs of a concatenation
therefore share one scale, and no tensor is requantized.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from fcdn_edge.ir.exits import find_exits, list_exit_thresholds
from fcdn_edge.ir.lowering import STEP_NAME_SEPARATOR
from fcdn_edge.ir.plan import (
    Plan,
    Step,
    can_fuse_relu,
    get_level_size,
    get_plan_task,
    get_target_size,
)
from fcdn_edge.model.layers import IMAGE_SPAN, Operator, Span
from fcdn_edge.onnx_model.nodes import NodeBuilder
from fcdn_edge.types import Size

OPERATORS = frozenset(
    {"Add", "Cast", "Concat", "Conv", "ConvTranspose", "DequantizeLinear", "Less", "MaxPool", "Mul"}
    | {"QuantizeLinear", "ReduceMax", "ReduceMin", "Relu", "Split", "Transpose"}
    | {"DepthToSpace", "Slice", "Softmax"}  # only in a graph that outputs probabilities
    | {"AveragePool", "Flatten", "GlobalAveragePool", "Where"}  # only in a classifier
)

# The ONNX operator and the attributes of each pooling operator of the plan.
_POOLING_NODES: dict[Operator, tuple[str, dict[str, Any]]] = {
    "max_pool": ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 0]}),
    "average_pool": ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "global_pool": ("GlobalAveragePool", {}),
}


class Tensor(NamedTuple):
    """A floating-point tensor [N, C, H, W]. With `is_quantized`, it holds dequantized int8."""

    name: str
    is_quantized: bool = False


def build_onnx_graph(
    plan: Plan,
    size: Size,
    use_fp16: bool = False,
    logits: bool = False,
    output_all_steps: bool = False,
    probabilities: bool = False,
) -> onnx.ModelProto:
    """Return the ONNX model of `plan`, without metadata.

    Its input is `image`, uint8 RGB [N, H, W, 3]. Its output is `mask`, uint8 [N, H, W]. A
    classifier has the outputs of `add_exit_outputs`, and no `logits` or `probabilities` option.

    Args:
        plan: The steps to compute. Quantized and floating-point steps can be mixed.
        size: The static width and height of `image`.
        use_fp16: Use float16 instead of float32 for floating-point tensors.
        logits: Add the output `logits`, float32 [N, classes, H, W].
        output_all_steps: Replace `mask` with one float32 output [N, C, H, W] for each step, which
            has the step's name and the size of its target level.
        probabilities: Make `image` float32 RGB [N, 3, H, W], from 0 to 255, and replace `mask`
            with `probabilities`, float32 [N, classes, H, W]. It excludes the two options above.
    """
    builder = GraphBuilder(plan, size, np.float16 if use_fp16 else np.float32)
    image = builder.add_input(is_planar_float=probabilities)
    step_outputs = [builder.add_step(step) for step in plan]
    class_count = plan[-1].target.channels
    if output_all_steps:
        for step, tensor_name in zip(plan, step_outputs, strict=True):
            width, height = get_target_size(step, size)
            shape = [step.target.channels, height, width]
            builder.add_output(step.name, tensor_name, TensorProto.FLOAT, shape)
    elif probabilities:
        builder.add_softmax_output(step_outputs[-1], [class_count, size.height, size.width])
    else:
        builder.add_task_outputs(plan, step_outputs)
    if logits:
        shape = [class_count, size.height, size.width]
        builder.add_output("logits", step_outputs[-1], TensorProto.FLOAT, shape)
    return builder.build_model("fcdn", image)


def resize_graph(proto: onnx.ModelProto, size: Size) -> onnx.ModelProto:
    """Return a copy of `proto`, a result of `build_onnx_graph`, that takes images of `size`.

    Only the input and output dimensions and the ConvTranspose pads depend on the size. The graph
    must have the uint8 input.
    """
    resized = onnx.ModelProto()
    resized.CopyFrom(proto)
    graph = resized.graph
    for value_info in (*graph.input, *graph.output):
        dimensions = value_info.type.tensor_type.shape.dim
        height_axis = 2 if value_info.name == "logits" else 1
        dimensions[height_axis].dim_value = size.height
        dimensions[height_axis + 1].dim_value = size.width
    tensor_levels: dict[str, int] = {}
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        level = tensor_levels.get(node.input[0], 0)
        if node.op_type == "ConvTranspose":
            level -= 1
            attributes["pads"].ints[:] = _get_upsampling_pads(size, level)
        elif "strides" in attributes:  # MaxPool, or a stem of stride 2
            level += 1
        tensor_levels.update(dict.fromkeys(node.output, level))
    return resized


def _get_upsampling_pads(size: Size, target_level: int) -> list[int]:
    """Return the ConvTranspose pads that crop its 2n + 1 outputs to the size of `target_level`."""
    width, height = get_level_size(size, target_level)
    return [0, 0, 1 - height % 2, 1 - width % 2]


def get_window_attributes(step: Step) -> dict[str, Any]:
    """Return the `pads` and any `strides` of the convolution of `step`, if it is not transposed."""
    padding = step.kernel_size // 2
    if step.resample == "stride":
        return {"pads": [padding, padding, padding - 1, padding - 1], "strides": [2, 2]}
    return {"pads": [padding] * 4}


def _partition_channels(plan: Plan) -> list[Span]:
    """Split each level's channels into segments, at the start and the stop of every target."""
    spans = [IMAGE_SPAN, *(step.target for step in plan)]
    boundaries = {(span.level, channel) for span in spans for channel in (span.start, span.stop)}
    return [
        Span(level, start, stop)
        for (level, start), (next_level, stop) in pairwise(sorted(boundaries))
        if level == next_level
    ]


def _find_block_input_stops(plan: Plan) -> dict[str, int]:
    """Return, for each step's name, the channel at which the input of its block stops.

    A block is a sequence of steps that read from the same channel onward and write the same level.
    """

    def get_block_key(step: Step) -> tuple[int, int, int]:
        return step.source.level, step.source.start, max(step.target.level, 0)

    stops: dict[str, int] = {}
    for _, block in groupby(plan, get_block_key):
        steps = list(block)
        stops |= {step.name: steps[0].source.stop for step in steps}
    return stops


def _get_input_slice(step: Step, span: Span) -> slice:
    """Return the indices of `span` among the input channels of `step`."""
    return slice(span.start - step.source.start, span.stop - step.source.start)


def _get_activation_key(step: Step, span: Span) -> Hashable:
    """Return a key that is equal for all steps that apply the same activation to `span`."""
    affine = np.stack(step.get_affine())[:, _get_input_slice(step, span)]
    return span, step.is_quantized, step.scale is None, affine.tobytes()


class GraphBuilder(NodeBuilder):
    """Adds the nodes of each step of `plan`, in order."""

    def __init__(self, plan: Plan, size: Size, float_type: type[np.floating[Any]]) -> None:
        super().__init__(float_type)
        self._size = size
        self._concat_cache: dict[tuple[Tensor, ...], Tensor] = {}
        self._activation_cache: dict[Hashable, Tensor] = {}
        self._segments = _partition_channels(plan)
        self._block_input_stops = _find_block_input_stops(plan)
        self._fused_relu_spans = {step.target for step in plan if can_fuse_relu(plan, step.target)}
        self._activation_counts = Counter(
            _get_activation_key(step, segment)
            for step in plan
            for segment in self._get_segments(step.source)
        )
        self._segment_tensors: dict[Span, Tensor] = {}  # the current content of each segment

    def add_input(self, is_planar_float: bool) -> onnx.ValueInfoProto:
        """Add the nodes that read `image`, float32 NCHW or uint8 NHWC, and return its type."""
        width, height = self._size
        pixels = self._add_node("Cast", "image", to=self._onnx_float_type)
        if not is_planar_float:
            pixels = self._add_node("Transpose", pixels, perm=[0, 3, 1, 2])
        self._segment_tensors[IMAGE_SPAN] = Tensor(pixels)
        if is_planar_float:
            return helper.make_tensor_value_info(
                "image", TensorProto.FLOAT, ["N", 3, height, width]
            )
        return helper.make_tensor_value_info("image", TensorProto.UINT8, ["N", height, width, 3])

    def add_step(self, step: Step) -> str:
        """Add the nodes that compute `step`, and return the name of its output tensor."""
        self._scope = step.name.split(STEP_NAME_SEPARATOR)[0]
        segments = self._get_segments(step.target)
        output = self._add_step_output(step)
        tensors = [output] if len(segments) == 1 else self._split_tensor(output, segments)
        self._segment_tensors.update(zip(segments, tensors, strict=True))
        return output.name

    def add_task_outputs(self, plan: Plan, step_outputs: list[str]) -> None:
        """Add the outputs of the task of `plan`, given the results of `add_step`."""
        add_outputs = {"segment": self._add_mask_output, "classify": self._add_class_outputs}
        add_outputs[get_plan_task(plan)](plan, step_outputs)

    def _add_mask_output(self, plan: Plan, step_outputs: list[str]) -> None:
        mask = self.add_argmax(step_outputs[-1], plan[-1].target.channels)
        self.add_output("mask", mask, TensorProto.UINT8, [self._size.height, self._size.width])

    def _add_class_outputs(self, plan: Plan, step_outputs: list[str]) -> None:
        exit_logits = [step_outputs[index] for index in find_exits(plan)]
        self.add_exit_outputs(exit_logits, list_exit_thresholds(plan), plan[-1].target.channels)

    def _add_step_output(self, step: Step) -> Tensor:
        """Return the content of all of the target channels of `step`."""
        quantize_output = step.is_quantized and step.target.level >= 0
        add_operator = self._add_pooling_step if step.is_pooling else self._add_convolution
        output = Tensor(add_operator(step, self._add_step_input(step)))
        if step.accumulate:
            partial_sum = self._concatenate_segments(self._get_segments(step.target))
            output = Tensor(self._add_node("Add", output.name, partial_sum.name))
        if step.target in self._fused_relu_spans:
            output = Tensor(self._add_node("Relu", output.name))
        output = self._quantize_tensor(output, quantize_output)
        if step.resample == "pool":
            output = self._quantize_tensor(Tensor(self._add_pooling(output.name)), quantize_output)
        return output

    def _add_pooling(self, name: str) -> str:
        return self._add_node("MaxPool", name, kernel_shape=[2, 2], strides=[2, 2])

    def _add_pooling_step(self, step: Step, tensor: Tensor) -> str:
        operator, attributes = _POOLING_NODES[step.operator]
        name = self._add_node(operator, tensor.name, **attributes)
        scale = 1 if step.weight_scale is None else step.weight_scale
        gain, offset = step.weight.ravel() * scale, step.bias * scale
        if (gain == 1).all() and not offset.any():
            return name
        name = self._add_node("Mul", name, self._add_constant(gain[:, None, None]))
        return self._add_node("Add", name, self._add_constant(offset[:, None, None]))

    def _split_tensor(self, tensor: Tensor, segments: list[Span]) -> list[Tensor]:
        names = self._add_split(tensor.name, segments)
        return [self._quantize_tensor(Tensor(name), tensor.is_quantized) for name in names]

    def _add_split(self, name: str, segments: list[Span]) -> list[str]:
        """Split the channels of `name` into `segments`, and return the name of each output."""
        channel_counts = self._add_constant([segment.channels for segment in segments], np.int64)
        first_name = self._add_node("Split", name, channel_counts, axis=1)
        output_names = self.nodes[-1].output
        output_names.extend(f"{first_name}_{index}" for index in range(1, len(segments)))
        return list(output_names)

    def _quantize_tensor(self, tensor: Tensor, is_enabled: bool) -> Tensor:
        """Return `tensor` rounded to int8 by a QDQ pair if `is_enabled`, else unchanged."""
        if tensor.is_quantized or not is_enabled:
            return tensor
        scale = self._add_constant(1)
        zero_point = self._add_constant(0, np.int8)
        quantized = self._add_node("QuantizeLinear", tensor.name, scale, zero_point)
        dequantized = self._add_node("DequantizeLinear", quantized, scale, zero_point)
        return Tensor(dequantized, is_quantized=True)

    def _concatenate_tensors(self, tensors: list[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        key = tuple(tensors)
        if key not in self._concat_cache:
            name = self._add_node("Concat", *(tensor.name for tensor in tensors), axis=1)
            is_quantized = all(tensor.is_quantized for tensor in tensors)
            self._concat_cache[key] = self._quantize_tensor(Tensor(name), is_quantized)
        return self._concat_cache[key]

    def _concatenate_segments(self, segments: list[Span]) -> Tensor:
        return self._concatenate_tensors([self._segment_tensors[segment] for segment in segments])

    def _get_segments(self, span: Span) -> list[Span]:
        return [segment for segment in self._segments if span.covers(segment)]

    def _add_step_input(self, step: Step) -> Tensor:
        """Return the input of the convolution of `step`, after its activation.

        Groups of segments are activated first and concatenated afterward, so that one kernel can
        do both, and no layer reads the previous layer's concatenation. A segment to which several
        steps apply the same activation is a group of its own, and is activated once.
        """
        segments = self._get_segments(step.source)
        if self._fused_relu_spans.issuperset(segments):
            return self._quantize_tensor(self._concatenate_segments(segments), step.is_quantized)

        def get_group_key(segment: Span) -> Hashable:
            if step.scale is None:
                return False
            if self._activation_counts[_get_activation_key(step, segment)] > 1:
                return segment
            return segment.stop <= self._block_input_stops[step.name]

        groups = [list(group) for _, group in groupby(segments, get_group_key)]
        return self._concatenate_tensors([self._add_activation(step, group) for group in groups])

    def _add_activation(self, step: Step, segments: list[Span]) -> Tensor:
        """Return the adjacent `segments` after the affine transform and the ReLU of `step`."""
        span = Span(step.source.level, segments[0].start, segments[-1].stop)
        key = _get_activation_key(step, span)
        if key not in self._activation_cache:
            tensor = self._concatenate_segments(segments)
            channels = _get_input_slice(step, span)
            self._activation_cache[key] = self._activate_tensor(step, tensor, channels)
        return self._activation_cache[key]

    def _activate_tensor(self, step: Step, tensor: Tensor, channels: slice) -> Tensor:
        """Return `tensor`, which is the input `channels` of `step`, after their activation."""
        if step.scale is not None:
            scale, shift = (
                self._add_constant(values[channels, None, None]) for values in step.get_affine()
            )
            scaled = self._add_node("Mul", tensor.name, scale)
            tensor = Tensor(self._add_node("Add", scaled, shift))
        if step.has_relu:
            tensor = Tensor(self._add_node("Relu", tensor.name))
        return self._quantize_tensor(tensor, step.is_quantized and step.source.level >= 0)

    def _add_convolution(self, step: Step, tensor: Tensor) -> str:
        is_transposed = step.resample == "up"
        weight = step.weight.swapaxes(0, 1) if is_transposed else step.weight
        scale = np.ones(len(step.bias)) if step.weight_scale is None else step.weight_scale
        if step.is_quantized and tensor.is_quantized:
            kernel = self._add_node(
                "DequantizeLinear",
                self._add_constant(weight, np.int8),
                self._add_constant(scale),
                self._add_constant(np.zeros(len(scale)), np.int8),
                axis=int(is_transposed),
            )
        elif step.is_quantized:
            # The inputs of a stem and of a linear step are not int8.
            kernel = self._add_constant(weight * scale[:, None, None, None])
        else:
            kernel = self._add_constant(weight)
        inputs = (tensor.name, kernel, self._add_constant(step.bias * scale))
        attributes = {"kernel_shape": [step.kernel_size] * 2}
        if is_transposed:
            pads = _get_upsampling_pads(self._size, step.target.level)
            return self._add_node("ConvTranspose", *inputs, pads=pads, strides=[2, 2], **attributes)
        return self._add_node("Conv", *inputs, **get_window_attributes(step), **attributes)
