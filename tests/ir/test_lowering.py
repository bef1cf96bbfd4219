"""Lowered plans, checked through their ONNX graphs."""

import numpy as np
import pytest
import torch

from fcdn_edge.backends.onnx_runtime import open_session
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.network import load_network, normalize_images
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.types import Size
from tests.helpers import VARIANT_SEEDS, build_integer_plan, generate_random_case


@pytest.mark.parametrize("seed", [*range(12), *VARIANT_SEEDS])
@torch.no_grad()
def test_onnx_logits_match_pytorch_at_every_pixel(seed):
    weights, frame = generate_random_case(seed)
    frames = np.stack([frame, frame[::-1]])
    expected = load_network(weights)(normalize_images(torch.tensor(frames), weights.metadata))
    model = build_onnx_graph(lower_weights(weights), weights.metadata.size, logits=True)
    mask, logits = open_session(model.SerializeToString(), 1).run(None, {"image": frames})
    np.testing.assert_allclose(logits, expected, atol=1e-4 * float(expected.abs().max()))
    assert (mask == logits.argmax(1)).all()


@pytest.mark.parametrize("seed", [102, 103])
def test_activation_after_convolution_produces_only_convolution_relu_pairs(seed):
    weights, frame = generate_random_case(seed)
    for plan in (lower_weights(weights), build_integer_plan(weights, frame)):
        nodes = build_onnx_graph(plan, Size.from_image(frame)).graph.node
        producer_types = {name: node.op_type for node in nodes for name in node.output}
        relu_producers = [producer_types[node.input[0]] for node in nodes if node.op_type == "Relu"]
        assert len(relu_producers) == len(plan) - 1
        assert set(relu_producers) == {"Conv", "ConvTranspose"}
        mul_scopes = {node.name.split("/")[0] for node in nodes if node.op_type == "Mul"}
        assert mul_scopes == {"stem", "argmax"}
