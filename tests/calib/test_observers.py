"""Tests for collecting activation statistics, and for the ranges calculated from them."""

import tracemalloc

import numpy as np
import pytest

from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.ranges import RANGE_METHODS, calculate_range
from fcdn_edge.ir.lowering import lower_weights
from tests.helpers import generate_random_case


@pytest.mark.parametrize("method", RANGE_METHODS)
def test_ranges_cover_most_values_and_only_minmax_includes_outliers(method):
    samples = np.random.default_rng(0).normal(size=(3, 12_000)).astype(np.float32)
    low, high = calculate_range(method, np.array([[-12.0] * 3, [12.0] * 3]), samples)
    assert (low < -2.5).all() and (high > 2.5).all()
    assert (high == 12).all() if method == "minmax" else (high < 12).all()


def test_peak_memory_does_not_grow_with_the_frame_count():
    weights, frame = generate_random_case(1)

    def measure_peak_bytes(frame_count):
        tracemalloc.start()
        try:
            frames = (frame[:32, :32] for _ in range(frame_count))
            PlanObserver(lower_weights(weights), frames, frame_count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # imports ONNX Runtime, if no earlier test did
    assert measure_peak_bytes(320) < 1.1 * measure_peak_bytes(32)
