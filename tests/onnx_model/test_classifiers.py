"""A classifier's graphs, against PyTorch and against the plan's definition in NumPy."""

import numpy as np
import pytest
import torch

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.ir.exits import compute_confidence, find_exits, select_exits
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.network import load_network, normalize_images
from fcdn_edge.onnx_model.serialization import create_model, deserialize_model
from tests.helpers import build_integer_plan, generate_random_classifier, iterate_logits_with_numpy


def compute_exits_with_torch(weights, frame):
    images = normalize_images(torch.tensor(frame[None]), weights.metadata)
    with torch.no_grad():
        return [logits.numpy().ravel() for logits in load_network(weights).compute_exits(images)]


@pytest.mark.parametrize("seed", range(9))
def test_every_fp32_exit_equals_pytorch(seed):
    weights, frame = generate_random_classifier(seed)
    plan = lower_weights(weights)
    for index, expected in enumerate(compute_exits_with_torch(weights, frame)):
        model = create_model(weights, select_exits(plan, {}, index), "fp32")
        outputs = OnnxRuntimeBackend(model.graph).infer(frame)
        assert list(outputs) == ["logits"]
        np.testing.assert_allclose(outputs["logits"], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_int8_graphs_equal_the_plan_after_a_round_trip(seed):
    weights, frame = generate_random_classifier(seed)
    plan = select_exits(build_integer_plan(weights, frame), {})
    (expected,) = (logits.ravel() for logits in iterate_logits_with_numpy(plan, frame))
    reference = compute_exits_with_torch(weights, frame)[-1]
    np.testing.assert_allclose(expected, reference, atol=0.05 * np.ptp(reference))
    model = deserialize_model(create_model(weights, plan, "int8").serialize({}), "model")
    assert (model.metadata.task, model.metadata.keep_aspect_ratio) == ("classify", False)
    for graph in (model.graph, model.with_integer_graph().graph):
        logits = OnnxRuntimeBackend(graph).infer(frame)["logits"]
        np.testing.assert_allclose(logits, expected, atol=0.01 * np.ptp(expected))


@pytest.mark.parametrize("expected_exit", range(3))
def test_the_first_exit_that_reaches_its_threshold_is_the_output(expected_exit):
    weights, frame = generate_random_classifier(2)
    exit_logits = compute_exits_with_torch(weights, frame)
    thresholds = {
        index: float(compute_confidence(logits)) + (1e-3 if index < expected_exit else -1e-3)
        for index, logits in enumerate(exit_logits[:-1])
    }
    plan = select_exits(lower_weights(weights), thresholds)
    assert len(find_exits(plan)) == 3
    model = deserialize_model(create_model(weights, plan, "fp32").serialize({}), "model")
    assert model.metadata.exit_thresholds == tuple(thresholds.values())
    outputs = OnnxRuntimeBackend(model.graph).infer(frame)
    assert outputs["exit"] == expected_exit
    np.testing.assert_allclose(outputs["logits"], exit_logits[expected_exit], atol=1e-4)
