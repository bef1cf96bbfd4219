"""Tests of the integer graph, in ONNX Runtime sessions with the default optimizations."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.export.onnx_runtime import remove_rounding_ties
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import decode_fixed_point
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.onnx_model.integer_builder import build_integer_graph
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.types import Size
from tests.helpers import VARIANT_SEEDS, build_integer_plan, generate_random_case, infer_with_numpy


def run_session(proto, frames, options=None):
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {"image": np.stack(frames)})


def assert_masks_equal_reference(plan, frames):
    plan = tuple(map(remove_rounding_ties, plan))
    (masks,) = run_session(build_integer_graph(plan, Size.from_image(frames[0])), frames)
    np.testing.assert_array_equal(masks, [infer_with_numpy(plan, frame) for frame in frames])
    return masks


@pytest.mark.parametrize("seed", [1, 2, *VARIANT_SEEDS[1:8]])
def test_the_masks_of_a_batch_equal_the_reference(seed):
    weights, frame = generate_random_case(seed)
    frame = frame[:45, :54]
    # Calibrating at half the contrast makes the frames saturate the quantization ranges.
    plan = build_integer_plan(weights, frame // 2 + 64)
    assert_masks_equal_reference(plan, [frame, 255 - frame])


@pytest.mark.parametrize("seed", [3, 102])
def test_extreme_weights_and_activations_do_not_saturate_the_sums(seed):
    weights, frame = generate_random_case(seed)
    rng = np.random.default_rng(0)
    plan = []
    for step in build_integer_plan(weights, frame):
        weight = rng.choice([-127, 127], step.weight.shape).astype(np.int8)
        step = replace(step, weight=weight, weight_scale=step.weight_scale / 3)
        if step.has_relu:
            multipliers = rng.choice([-256, -255, -3, 0, 1, 255, 256], step.source.channels)
            addends = rng.integers(-20_000, 40_000, step.source.channels)
            scale, shift = decode_fixed_point(multipliers, addends)
            step = replace(step, scale=scale, shift=shift)
        plan.append(step)
    assert len(np.unique(assert_masks_equal_reference(plan, [frame]))) > 1


@pytest.mark.parametrize("seed", [1, 102])
@pytest.mark.parametrize("first_index", range(3))
def test_floating_point_steps_give_the_logits_of_the_unoptimized_qdq_graph(seed, first_index):
    weights, frame = generate_random_case(seed)
    float_plan = lower_weights(weights)
    calibration = PlanObserver(float_plan, [frame], 1).compute_calibration("minmax")
    float_step_names = [step.name for step in float_plan[first_index::3]]
    plan = quantize_plan(float_plan, calibration, float_step_names)
    size = Size.from_image(frame)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    _, expected = run_session(build_onnx_graph(plan, size, logits=True), [frame], options)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    _, logits = run_session(build_integer_graph(plan, size, logits=True), [frame], options)
    assert np.abs(logits - expected).mean() < 0.01 * expected.std()
    # The optimizer has not quantized a floating-point step.
    operators = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    float_count = sum(map(operators.count, ("Conv", "FusedConv", "ConvTranspose")))
    assert float_count >= len(float_step_names)


@pytest.mark.parametrize("name", ["fcdn-lite", "fcdn56"])
def test_the_optimized_graph_has_no_layout_conversion_and_only_the_logits_are_floats(name):
    model = load_model(name, "int8", (70, 45)).with_integer_graph()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession(model.graph, options)
    operators = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    assert operators[-6:] == ["MatMulInteger", "Add", "Cast", "Mul", "ArgMax", "Cast"]
    data_movement = {"Concat", "Expand", "Reshape", "Shape", "Slice", "Split"}
    assert set(operators[:-6]) - data_movement == {"QLinearConv", "Clip", "NhwcMaxPool"}
