"""Rewrites of a graph from `build_onnx_graph`. Each returns a copy."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fcdn_edge.ir.plan import ExtraOutput, get_output_shape
from fcdn_edge.onnx_model.integer_builder import is_integer_graph
from fcdn_edge.types import Size

# The first versions in which QuantizeLinear and DequantizeLinear accept float16 scales.
FP16_SCALE_OPSET = 19
FP16_SCALE_IR_VERSION = 9


def has_probability_interface(proto: onnx.ModelProto) -> bool:
    """Return whether `proto` was built with `probabilities=True`."""
    return [output.name for output in proto.graph.output] == ["probabilities"]


def convert_to_fp16(proto: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return the float32 graph `proto` in float16, or None if a constant overflows float16.

    Quantized tensors, inputs and outputs keep their types. A strongly typed TensorRT network
    computes each layer outside INT8 in the type of the neighboring scales, so those are converted.
    `proto` must be a result of `convert_upsampling`, so that all weight scales are on axis 0.
    """
    converted = copy.deepcopy(proto)
    graph = converted.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    float_tensors = [item for item in graph.initializer if item.data_type == TensorProto.FLOAT]
    max_fp16 = np.finfo(np.float16).max
    if any(np.abs(numpy_helper.to_array(tensor)).max() > max_fp16 for tensor in float_tensors):
        return None
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "DequantizeLinear" and node.input[0] in initializers:
            _round_weight_scale(initializers[node.input[0]], initializers[node.input[1]])
        elif node.op_type == "Cast" and node.output[0] not in ("logits", "mask", "exit"):
            attributes["to"].i = TensorProto.FLOAT16
        elif "axes" in attributes:  # from opset 18, a reduction takes its axes as an input
            axes = np.array(attributes["axes"].ints, np.int64)
            node.input.append(f"{node.name}/axes")
            graph.initializer.append(numpy_helper.from_array(axes, node.input[-1]))
            node.attribute.remove(attributes["axes"])
    for tensor in float_tensors:
        _assign_tensor(tensor, numpy_helper.to_array(tensor).astype(np.float16))
    converted.opset_import[0].version = FP16_SCALE_OPSET
    converted.ir_version = FP16_SCALE_IR_VERSION
    return converted


def wrap_probability_graph(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return `proto`, which outputs probabilities, with the uint8 `image` and `mask` of backends.

    The added nodes do what DeepStream does around the graph: they convert the pixels to planar
    float32, and select the first class with the highest probability. No other node changes.
    """
    wrapped = copy.deepcopy(proto)
    graph = wrapped.graph
    _, _, height, width = (axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim)
    graph.node[0].input[0] = "wrapper/planar"  # the only consumer of the input
    for node in (
        helper.make_node("Transpose", ["wrapper/pixels"], ["wrapper/planar"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["image"], ["wrapper/pixels"], to=TensorProto.FLOAT),
    ):
        graph.node.insert(0, node)
    graph.node.extend(
        [
            helper.make_node("ArgMax", ["probabilities"], ["wrapper/index"], axis=1, keepdims=0),
            # TensorRT casts to uint8 only from floating point.
            helper.make_node("Cast", ["wrapper/index"], ["wrapper/class"], to=TensorProto.FLOAT),
            helper.make_node("Cast", ["wrapper/class"], ["mask"], to=TensorProto.UINT8),
        ]
    )
    shape: list[str | int] = ["N", height, width]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("image", TensorProto.UINT8, [*shape, 3]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("mask", TensorProto.UINT8, shape))
    return wrapped


def add_extra_output(
    proto: onnx.ModelProto, name: ExtraOutput, class_count: int
) -> onnx.ModelProto:
    """Return `proto`, which outputs `mask`, with the float32 output `name` too.

    No existing node changes. The added ones read the logits, which in every format are the input of
    the graph's only ReduceMax or Softmax, or in an integer graph, of its last Transpose.
    """
    extended = copy.deepcopy(proto)
    graph = extended.graph
    if any(output.name == name for output in graph.output):
        return extended

    def add_node(operator: str, inputs: list[str], output: str = "", **attributes: Any) -> str:
        node_name = f"{name}/{operator}"
        output = output or node_name
        graph.node.append(helper.make_node(operator, inputs, [output], node_name, **attributes))
        return output

    consumer_types = ("Transpose",) if is_integer_graph(proto) else ("ReduceMax", "Softmax")
    logits = next(node.input[0] for node in reversed(graph.node) if node.op_type in consumer_types)
    if not any("logits" in node.output for node in graph.node):
        add_node("Cast", [logits], "logits", to=TensorProto.FLOAT)
    if name == "confidence":
        axes = f"{name}/axes"
        graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), axes))
        if extended.opset_import[0].version == FP16_SCALE_OPSET:
            maximum = add_node("ReduceMax", ["logits", axes])
        else:
            maximum = add_node("ReduceMax", ["logits"], axes=[1])
        terms = add_node("Exp", [add_node("Sub", ["logits", maximum])])
        add_node("Reciprocal", [add_node("ReduceSum", [terms, axes], keepdims=0)], name)
    _, height, width = (axis.dim_value for axis in graph.output[0].type.tensor_type.shape.dim)
    shape: list[str | int] = ["N", *get_output_shape(name, class_count, Size(width, height))]
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return extended


def _round_weight_scale(weight_tensor: onnx.TensorProto, scale_tensor: onnx.TensorProto) -> None:
    """Round the scales of a Conv to positive float16 values, and requantize its weights.

    The weights change only if their scale is subnormal in float16.
    """
    scale = numpy_helper.to_array(scale_tensor)
    # A subnormal scale is rounded up, so that it is not 0 and no weight leaves the int8 range.
    spacing = float(np.finfo(np.float16).smallest_subnormal)
    is_subnormal = scale < np.finfo(np.float16).smallest_normal
    rounded_scale = np.where(is_subnormal, np.ceil(scale / spacing) * spacing, scale).astype("f2")
    weight = numpy_helper.to_array(weight_tensor)
    ratio = (scale / rounded_scale)[:, None, None, None]
    _assign_tensor(weight_tensor, np.rint(weight * ratio).astype(np.int8))
    _assign_tensor(scale_tensor, rounded_scale)


def _assign_tensor(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
