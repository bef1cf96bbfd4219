"""Tests of the CPU backend against the NumPy reference implementation of a quantized plan."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from llvmlite import ir

import fcdn_edge
from fcdn_edge.backends.cpu import backend as cpu_backend
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.backends.cpu.ir_builder import I8, I32
from fcdn_edge.backends.cpu.isa import ISAS, list_supported_isas
from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.ir.plan import decode_fixed_point
from fcdn_edge.model.layers import Span
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.types import Size
from tests.helpers import VARIANT_SEEDS, build_integer_plan, generate_random_case, infer_with_numpy


@pytest.mark.parametrize("seed", [*range(10), *VARIANT_SEEDS])
def test_mask_equals_reference_on_every_supported_isa(seed):
    weights, frame = generate_random_case(seed)
    size = Size.from_image(frame)
    # Calibrating at half the contrast makes the frame saturate the quantization ranges.
    plan = build_integer_plan(weights, frame // 2 + 64)
    expected = infer_with_numpy(plan, frame)
    for isa in list_supported_isas():
        backend = CpuBackend(plan, size, isa=isa)
        backend.infer(255 - frame)  # stale buffer contents must not affect the next frame
        assert (backend.infer(frame)["mask"] == expected).all(), isa.name
    onnx_backend = OnnxRuntimeBackend(build_onnx_graph(plan, size).SerializeToString())
    # ONNX Runtime's floating-point arithmetic rounds some ties differently.
    assert (onnx_backend.infer(frame)["mask"] == expected).mean() > 0.97


def test_extreme_weights_and_activations_neither_saturate_nor_overflow():
    weights, frame = generate_random_case(4)
    rng = np.random.default_rng(0)
    plan = []
    for step in build_integer_plan(weights, frame):
        if step.has_relu:
            channel_count = step.source.channels
            multipliers = rng.choice([-256, -255, -3, 0, 1, 200, 256], channel_count)
            addends = rng.integers(-40_000, 70_000, channel_count)
            scale, shift = decode_fixed_point(multipliers, addends)
            weight = rng.choice([-127, 127], step.weight.shape).astype(np.int8)
            step = replace(
                step, scale=scale, shift=shift, weight=weight, weight_scale=step.weight_scale / 4
            )
        plan.append(step)
    expected = infer_with_numpy(plan, frame)
    assert len(np.unique(expected)) > 1
    for isa in list_supported_isas():
        backend = CpuBackend(tuple(plan), Size.from_image(frame), isa=isa)
        assert (backend.infer(frame)["mask"] == expected).all(), isa.name


def emit_emulated_vnni_dot(builder, sums, pixels, weights):
    """Emit the semantics of vpdpbusd in target-independent IR."""
    product_type = ir.VectorType(I32, 4 * sums.type.count)
    pixels = builder.reinterpret_vector(pixels, I8)
    weights = builder.reinterpret_vector(weights, I8)
    products = builder.mul(builder.zext(pixels, product_type), builder.sext(weights, product_type))
    for byte_index in range(4):
        lanes = range(byte_index, product_type.count, 4)
        sums = builder.add(sums, builder.shuffle_lanes(products, products, lanes))
    return sums


@pytest.mark.skipif(
    list_supported_isas() != (ISAS["avx2"],), reason="requires a CPU with AVX2 and without VNNI"
)
def test_vnni_kernel_equals_reference_with_emulated_instruction():
    emulated_isa = replace(
        ISAS["avx2"], name="emulated vnni", emit_dot=emit_emulated_vnni_dot, has_int16_sums=False
    )
    weights, frame = generate_random_case(3)
    plan = build_integer_plan(weights, frame)
    backend = CpuBackend(plan, Size.from_image(frame), isa=emulated_isa)
    assert (backend.infer(frame)["mask"] == infer_with_numpy(plan, frame)).all()


def test_concurrent_calls_on_oversubscribed_cores_match_single_thread(monkeypatch):
    monkeypatch.setattr(cpu_backend, "count_usable_cores", lambda: 7)
    weights, frame = generate_random_case(5)
    plan = build_integer_plan(weights, frame)
    frames = [np.roll(frame, shift, 1) for shift in range(24)]
    serial_backend = CpuBackend(plan, Size.from_image(frame), threads=1)
    parallel_backend = CpuBackend(plan, Size.from_image(frame))
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(
            [outputs["mask"] for outputs in executor.map(parallel_backend.infer, frames)],
            [serial_backend.infer(image)["mask"] for image in frames],
        )


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"source": Span(0, 4000, 4004)},
        {"target": Span(9, 0, 4)},
        {"target": Span(0, -4, 0)},
        {"resample": "up"},
        {"bias": np.zeros(1, np.int32)},
        {"accumulate": True},
    ],
)
def test_plan_with_out_of_bounds_access_is_rejected(invalid_fields):
    weights, frame = generate_random_case(0)
    first_step, second_step, *other_steps = build_integer_plan(weights, frame)
    plan = (first_step, replace(second_step, **invalid_fields), *other_steps)
    with pytest.raises(fcdn_edge.InputError, match="malformed"):
        CpuBackend(plan, Size.from_image(frame))
