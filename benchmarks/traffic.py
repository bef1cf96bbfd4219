"""Estimates the memory traffic of one frame, for this project's graphs and for the stock export.

This is a model of TensorRT, not a measurement. The same rules apply to every graph:

- A convolution, a pooling or a reduction reads its inputs and writes its output.
- A pointwise operator is free, as a fused epilogue, if it is the only consumer of a computed
  tensor. The exception is after a concatenation or a split, which have no kernel to fuse into.
- A concatenation copies each input that is also concatenated elsewhere, or is itself a
  concatenation. Any other input is written in place. A split copies everything.
"""

import json
from collections import Counter, defaultdict

import numpy as np
import onnx

from benchmarks.stock import export_stock_onnx
from fcdn_edge.ir.plan import count_multiply_adds
from fcdn_edge.model.architecture import PUBLISHED_ARCHITECTURES
from fcdn_edge.model.resolver import BUNDLED_MODELS, load_weights
from fcdn_edge.runtime.loading import load_model

# NVIDIA's figures for Orin Nano Super: dense INT8 throughput, and memory bandwidth.
ORIN_OPERATIONS_PER_SECOND = 33e12
ORIN_BYTES_PER_SECOND = 102e9
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
COPY_OPERATORS = ("Concat", "Split")
POINTWISE_OPERATORS = {
    "Add",
    "BatchNormalization",
    "Cast",
    "Div",
    "Less",
    "Mul",
    "Relu",
    "Sub",
    "QuantizeLinear",
}


def compute_tensor_bytes(graph, float_bytes):
    """Return each tensor's size per frame, at `float_bytes` per float and 1 per other element."""
    tensor_bytes = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor_type = value.type.tensor_type
        shape = [dimension.dim_value for dimension in tensor_type.shape.dim[1:]]
        element_bytes = float_bytes if tensor_type.elem_type in FLOAT_TYPES else 1
        tensor_bytes[value.name] = np.prod(shape, dtype=int) * element_bytes
    return tensor_bytes


def list_runtime_nodes(graph):
    """Return (operator, non-constant inputs, outputs) for each node that depends on the frame.

    DequantizeLinear nodes are omitted, because their consumers read the integers directly.
    """
    constants = {tensor.name for tensor in graph.initializer}
    aliases = {}
    nodes = []
    for node in graph.node:
        inputs = [aliases.get(name, name) for name in node.input if name and name not in constants]
        if not inputs:
            constants.update(node.output)
        elif node.op_type == "DequantizeLinear":
            aliases[node.output[0]] = inputs[0]
        else:
            nodes.append((node.op_type, inputs, list(node.output)))
    return nodes


def estimate_traffic(serialized_model, float_bytes):
    """Return the bytes that one frame moves: the "total", and the part that is "copies".

    Args:
        serialized_model: The bytes of an ONNX model.
        float_bytes: 2 for a graph that runs in FP16, and 4 for one that runs in FP32.
    """
    model = onnx.load_model_from_string(serialized_model)
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    tensor_bytes = compute_tensor_bytes(graph, float_bytes)
    nodes = list_runtime_nodes(graph)
    consumers = defaultdict(list)
    for operator, inputs, _ in nodes:
        for name in inputs:
            consumers[name].append(operator)

    def sum_bytes(names):
        return sum(tensor_bytes[name] for name in names)

    traffic = Counter()
    producers = {}  # the operator whose kernel writes each tensor
    for operator, inputs, outputs in nodes:
        producer = producers.get(inputs[0])
        follows_copy = producer in COPY_OPERATORS and operator != "QuantizeLinear"
        is_fused = (
            operator in POINTWISE_OPERATORS
            and producer is not None
            and len(consumers[inputs[0]]) == 1
            and not follows_copy
        )
        # A tensor that is quantized immediately is never stored in floating point.
        if consumers[outputs[0]] == ["QuantizeLinear"] and operator in COPY_OPERATORS:
            tensor_bytes.update({name: tensor_bytes[name] // float_bytes for name in outputs})
        if operator == "Concat":
            copied_inputs = [
                name
                for name in inputs
                if producers.get(name) == "Concat" or consumers[name].count("Concat") > 1
            ]
            traffic["copies"] += 2 * sum_bytes(copied_inputs)
        elif is_fused:
            traffic["other"] += sum_bytes(inputs[1:] + outputs) - tensor_bytes[inputs[0]]
        else:
            traffic["copies" if operator == "Split" else "other"] += sum_bytes(inputs + outputs)
        producers.update(dict.fromkeys(outputs, producer if is_fused else operator))
    return {"total": int(traffic.total()), "copies": int(traffic["copies"])}


def compare_memory_traffic(model_name):
    """Return `estimate_traffic` in megabytes for each graph of the bundled model `model_name`.

    A published architecture includes the stock export, as TensorRT would run it with FP16 enabled.
    """
    estimates = {
        "our fp16": estimate_traffic(load_model(model_name, "fp16").graph, 2),
        "our int8": estimate_traffic(load_model(model_name, "int8").graph, 4),
    }
    if model_name in PUBLISHED_ARCHITECTURES:
        weights = load_weights(model_name)
        stock_model = export_stock_onnx(weights, weights.metadata.size)
        estimates["stock fp16"] = estimate_traffic(stock_model, 2)
    return {
        graph_name: {category: round(size / 1e6) for category, size in traffic.items()}
        for graph_name, traffic in estimates.items()
    }


def estimate_roofline(model_name, feature_megabytes):
    """Return a model's GMAC count, and lower bounds on its INT8 latency on Orin Nano Super.

    One bound is for the arithmetic, and one for moving `feature_megabytes` and the weights.
    """
    model = load_model(model_name, "int8")
    operation_count = 2 * count_multiply_adds(model.plan, model.metadata.size)
    byte_count = 1e6 * feature_megabytes + sum(step.weight.size for step in model.plan)
    return {
        "gmac": round(operation_count / 2e9, 1),
        "arithmetic_ms": round(1e3 * operation_count / ORIN_OPERATIONS_PER_SECOND, 2),
        "memory_ms": round(1e3 * byte_count / ORIN_BYTES_PER_SECOND, 2),
    }


if __name__ == "__main__":
    for bundled_name in BUNDLED_MODELS:
        megabytes = compare_memory_traffic(bundled_name)
        roofline = estimate_roofline(bundled_name, megabytes["our int8"]["total"])
        print(json.dumps({bundled_name: megabytes | roofline}))
