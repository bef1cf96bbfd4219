"""Tests of the F(4x4, 3x3) kernel, against direct convolution in int64."""

import numpy as np
import pytest

from fcdn_edge.backends.cpu import winograd2d
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.backends.cpu.isa import ISAS, list_supported_isas
from fcdn_edge.ir.plan import Step
from fcdn_edge.model.layers import IMAGE_SPAN, LOGITS_LEVEL, Span
from fcdn_edge.types import Size
from tests.backends.softmax import compute_logits

pytestmark = pytest.mark.skipif(ISAS["avx2"] not in list_supported_isas(), reason="requires AVX2")


def create_step(source, target, weight, weight_scale, bias=0):
    return Step(
        "step",
        source,
        target,
        weight.astype(np.int8),
        np.full(target.channels, bias, np.int32),
        scale=np.ones(source.channels, "f4"),
        shift=np.zeros(source.channels, "f4"),
        weight_scale=np.full(target.channels, weight_scale, "f4"),
    )


def assert_convolution_is_exact(weight, weight_scale, bias, frame, expected_scheme):
    """Run `weight` on features that copy `frame`, with a head whose logits copy the outputs."""
    output_count, input_count = weight.shape[:2]
    inputs = Span(0, 0, input_count)
    outputs = Span(0, input_count, input_count + output_count)
    stem_weight = np.zeros((input_count, 3, 3, 3))
    stem_weight[range(input_count), np.arange(input_count) % 3, 1, 1] = 1
    head_weight = np.eye(output_count)[..., None, None]
    plan = (
        create_step(IMAGE_SPAN, inputs, stem_weight, 1),
        create_step(inputs, outputs, weight, weight_scale, bias),
        create_step(outputs, Span(LOGITS_LEVEL, 0, output_count), head_weight, 1),
    )
    backend = CpuBackend(plan, Size.from_image(frame), 2, ISAS["avx2"], "logits")
    assert backend.tasks[1].packed.variant.scheme == expected_scheme
    expected = compute_logits(plan, frame)
    assert len(np.unique(expected)) > 2
    np.testing.assert_array_equal(backend.infer(frame)["logits"], expected)


@pytest.mark.parametrize("seed", range(12))
def test_extreme_weights_and_pixels_at_any_size(seed):
    rng = np.random.default_rng(seed)
    input_count, output_count = 4 * rng.integers(1, 6, 2)
    weight = rng.choice([-127, 127], (output_count, input_count, 3, 3))
    frame = rng.choice([0, 127], (*rng.integers(32, 100, 2), 3)).astype(np.uint8)
    assert_convolution_is_exact(weight, 1e-3, 20_000, frame, "winograd2d")


@pytest.mark.parametrize("excess, expected_scheme", [(0, "winograd2d"), (1, "direct")])
def test_largest_sum_is_exact_and_a_larger_one_uses_another_scheme(excess, expected_scheme):
    weight = np.full((4, 224, 3, 3), 127)
    bias = winograd2d.MAX_SUM - 127 * weight[0].sum() + excess
    frame = np.full((32, 40, 3), 127, np.uint8)
    assert_convolution_is_exact(weight, 3e-6, bias, frame, expected_scheme)
