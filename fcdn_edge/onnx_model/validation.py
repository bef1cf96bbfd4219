"""Validation of the graph in an exported file."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx
from onnx import TensorProto

from fcdn_edge.errors import InputError
from fcdn_edge.onnx_model.builder import OPERATORS
from fcdn_edge.onnx_model.integer_builder import INTEGER_OPERATORS, is_integer_graph
from fcdn_edge.onnx_model.nodes import IR_VERSION, OPSET
from fcdn_edge.onnx_model.rewrites import (
    FP16_SCALE_IR_VERSION,
    FP16_SCALE_OPSET,
    has_probability_interface,
)

if TYPE_CHECKING:
    from fcdn_edge.onnx_model.serialization import ModelMetadata


def validate_graph(proto: onnx.ModelProto) -> None:
    """Accept only the builders' operators and embedded data, so that no other file is read."""
    graph = proto.graph
    opsets = [(opset.domain, opset.version) for opset in proto.opset_import]
    ir_version, opset_version = IR_VERSION, OPSET
    if proto.ir_version == FP16_SCALE_IR_VERSION:
        ir_version, opset_version = FP16_SCALE_IR_VERSION, FP16_SCALE_OPSET
    operators = OPERATORS | INTEGER_OPERATORS if is_integer_graph(proto) else OPERATORS
    unsupported_features = {
        "local functions": proto.functions,
        f"an IR version other than {ir_version}": proto.ir_version != ir_version,
        f"an opset other than {opset_version}": opsets != [("", opset_version)],
        "sparse initializers": graph.sparse_initializer,
        "an unknown operator": any(
            node.domain or node.op_type not in operators for node in graph.node
        ),
        "external data": any(
            tensor.data_location or tensor.external_data for tensor in graph.initializer
        ),
    }
    for feature, is_present in unsupported_features.items():
        if is_present:
            raise InputError(f"its graph has {feature}, which fcdn-export never writes")
    try:  # before format 3, the checksum does not cover names, types and shapes
        onnx.checker.check_model(proto, full_check=True)
        for tensor in graph.initializer:
            onnx.numpy_helper.to_array(tensor)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise InputError("its graph is damaged") from error


def validate_interface(proto: onnx.ModelProto, metadata: ModelMetadata) -> None:
    """Require the input and the first output that `build_onnx_graph` gives at `metadata.size`."""
    if metadata.keep_aspect_ratio and is_integer_graph(proto):
        raise InputError("keep_aspect_ratio must be false for an integer graph, got true")
    graph = proto.graph
    size = metadata.size
    interface = []
    for value_info in (*graph.input, *graph.output[:1]):
        tensor_type = value_info.type.tensor_type
        shape = [dimension.dim_value for dimension in tensor_type.shape.dim[1:]]
        interface.append((value_info.name, tensor_type.elem_type, shape))
    first_outputs = {
        "segment": ("mask", TensorProto.UINT8, [size.height, size.width]),
        "classify": ("logits", TensorProto.FLOAT, [len(metadata.classes)]),
    }
    first_output = first_outputs[metadata.task]
    expected = [("image", TensorProto.UINT8, [size.height, size.width, 3]), first_output]
    if has_probability_interface(proto) and not metadata.keep_aspect_ratio:
        expected = [
            ("image", TensorProto.FLOAT, [3, size.height, size.width]),
            ("probabilities", TensorProto.FLOAT, [len(metadata.classes), size.height, size.width]),
        ]
    if interface != expected:
        raise InputError(
            f"its graph's image and {first_output[0]} do not match the size {size} in its metadata"
        )
