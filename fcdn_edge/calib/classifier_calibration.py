"""Calibrate and quantize a classifier's plan."""

from __future__ import annotations

import math

import numpy as np

from fcdn_edge.calib.calibration import Calibration
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.calib.ranges import DEFAULT_RANGE_METHOD, RangeMethod
from fcdn_edge.ir.plan import Plan, get_target_size
from fcdn_edge.types import Size

CALIBRATION_FRAMES = 128
# The neighborhoods, over all frames, that estimate a covariance. Those of wide layers are costly.
PATCH_COUNT = 1536
MIN_PATCHES_PER_FRAME = 4
# Chosen by the error of DenseNet-121's logits on held-out images.
SUFFICIENT_VALUE_COUNT = 100_000
HEADROOM_PER_OCTAVE = 0.15
MAX_HEADROOM = 1.6


def calibrate_classifier(
    plan: Plan, images: list[np.ndarray], range_method: RangeMethod, threads: int | None
) -> Calibration:
    """Return the statistics of `plan` on `images`, which are the network's inputs.

    Raises:
        InputError: All images are blank, or an activation overflows.
    """
    patch_count = max(PATCH_COUNT // len(images), MIN_PATCHES_PER_FRAME)
    observer = PlanObserver(
        plan, images, len(images), threads, patch_count=patch_count, keep_blank=True
    )
    return observer.compute_calibration(range_method)


def quantize_classifier(
    plan: Plan,
    images: list[np.ndarray],
    range_method: RangeMethod = DEFAULT_RANGE_METHOD,
    threads: int | None = None,
) -> Plan:
    """Return `plan` in INT8. `calibrate_classifier` describes the arguments and the errors."""
    calibration = calibrate_classifier(plan, images, range_method, threads)
    size = Size.from_image(images[0])
    return quantize_plan(plan, add_headroom(calibration, plan, size, len(images)))


def add_headroom(calibration: Calibration, plan: Plan, size: Size, frame_count: int) -> Calibration:
    """Return `calibration` with wider ranges for the steps of `plan` that showed few values.

    A classifier's last feature maps are small, and a channel there responds to few classes, so
    other images exceed the extremes of `frame_count` frames of `size`.
    """
    widened = {}
    for step in plan:
        statistics = calibration[step.name]
        value_count = frame_count * math.prod(get_target_size(step, size))
        shortfall = max(0.0, math.log2(SUFFICIENT_VALUE_COUNT / value_count))
        factor = min(1 + HEADROOM_PER_OCTAVE * shortfall, MAX_HEADROOM)
        low, high = statistics.range
        center = np.where(low < 0, (low + high) / 2, 0)  # a ReLU's output keeps its minimum of 0
        output_range = center + (statistics.range - center) * factor
        widened[step.name] = statistics._replace(range=output_range)
    return widened
