"""Tests that the ONNX graph follows TensorRT's rules for explicit quantization."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.model.layers import Span
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.types import Size
from tests.helpers import build_integer_plan, generate_random_case, infer_with_numpy


@pytest.mark.parametrize("source", ["fcdn56", 0, 1])
def test_int8_graph_uses_symmetric_quantization_with_per_channel_weight_scales(source):
    if source == "fcdn56":
        plan = load_model(source).plan
    else:
        plan = build_integer_plan(*generate_random_case(source))
    graph = build_onnx_graph(plan, Size(70, 45)).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    assert not {"ArgMax", "TopK"} & {node.op_type for node in graph.node}
    convolutions = [node for node in graph.node if node.op_type in ("Conv", "ConvTranspose")]
    for node in convolutions[1:]:
        activation = producers[node.input[0]]
        kernel = producers[node.input[1]]
        assert activation.op_type == kernel.op_type == "DequantizeLinear"
        assert kernel.attribute[0].i == (node.op_type == "ConvTranspose")
        assert constants[node.input[2]].dtype == np.float32
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        scale = constants[node.input[1]]
        zero_point = constants[node.input[2]]
        assert zero_point.dtype == np.int8
        assert not zero_point.any()
        assert scale.dtype == np.float32
        is_weight = node.input[0] in constants
        if is_weight:
            assert (scale > 0).all()
        else:
            assert scale.shape == ()
            assert scale == 1


def test_transposed_convolution_scales_use_the_output_channel_axis():
    """Equal input and output channel counts would hide a wrong axis, so some inputs are removed."""
    weights, frame = generate_random_case(0)
    plan = list(build_integer_plan(weights, frame))
    index = max(index for index, step in enumerate(plan) if step.resample == "up")
    step = plan[index]
    removed_channel_count = weights.metadata.architecture.growth
    assert step.source.channels > removed_channel_count
    plan[index] = replace(
        step,
        source=Span(1, step.source.start + removed_channel_count, step.source.stop),
        weight=step.weight[:, removed_channel_count:],
    )
    graph = build_onnx_graph(tuple(plan), Size.from_image(frame))
    mask = OnnxRuntimeBackend(graph.SerializeToString()).infer(frame)["mask"]
    assert (mask == infer_with_numpy(plan, frame)).mean() > 0.97
