"""Tests of the ONNX Runtime backend's graph rewrites and session options."""

import onnx
import onnxruntime
import pytest

import fcdn_edge
from fcdn_edge.backends import onnx_runtime
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import Size


@pytest.mark.parametrize("model", ["fcdn-lite", "fcdn56"])
def test_a_qdq_graph_runs_integer_convolutions(monkeypatch, model):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    int8_model = load_model(model, "int8", (64, 64))
    onnx_runtime.open_session(int8_model.graph, 1)
    plan = int8_model.plan
    operators = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    fusable_steps = [step for step in plan[1:-1] if step.resample != "up" and not step.accumulate]
    assert operators.count("QLinearConv") >= len(fusable_steps) > 10


@pytest.mark.parametrize("model", ["fcdn-lite", "fcdn56"])
def test_masks_of_a_qdq_graph_match_the_cpu_backend_without_vnni(monkeypatch, model):
    monkeypatch.setattr(onnx_runtime, "list_supported_isas", tuple)
    frame = StreetScene(0).render(0, Size(96, 64))[0]
    expected = fcdn_edge.load(model, "cpu", size=(96, 64))(frame)
    backend = onnx_runtime.OnnxRuntimeBackend(load_model(model, "int8", (96, 64)).graph)
    mask = backend.infer(frame)["mask"]
    assert (mask == expected).mean() > 0.97


def test_a_model_with_a_plan_runs_as_an_integer_graph(monkeypatch):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    fcdn_edge.load("fcdn-lite", "onnxruntime", size=(64, 64))
    graph = onnx.load("optimized.onnx").graph
    assert not {"Conv", "ConvTranspose", "Transpose"} & {node.op_type for node in graph.node}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    _, *weights = (initializers[n.input[3]] for n in graph.node if n.op_type == "QLinearConv")
    assert {weight.data_type for weight in weights} == {onnx.TensorProto.INT8}
