"""Tests for INT8 plans that keep some steps in floating point."""

import numpy as np
import onnxruntime
import pytest

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.calib.calibration import read_calibration
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.synthetic.scene import StreetScene
from tests.helpers import SMALL_SIZE


@pytest.mark.parametrize("step_name", ["encoder2_1", "decoder1_0", "up0", "head"])
def test_onnx_runtime_does_not_quantize_a_floating_point_step(step_name):
    weights = load_weights("fcdn-lite")
    frame = StreetScene(0).render(0, SMALL_SIZE)[0]
    float_plan = lower_weights(weights)
    plan = quantize_plan(float_plan, read_calibration(weights, float_plan), [step_name])
    (weight,) = (step.weight for step in plan if step.name == step_name)
    weight[0, 0] = -1000 * np.abs(weight).max()  # in int8, the other weights would round to zero
    graph = build_onnx_graph(plan, SMALL_SIZE).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(graph, options).run(None, {"image": frame[None]})
    assert len(np.unique(expected)) > 3
    assert (OnnxRuntimeBackend(graph).infer(frame)["mask"] == expected).mean() > 0.99
