"""The calibration statistics of each step, and their storage in a weights file."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import Plan, Step
from fcdn_edge.model.weights import Weights

WEIGHTS_DIGEST_KEY = "weights_sha256"
MAX_FP16 = float(np.finfo(np.float16).max)


class StepStatistics(NamedTuple):
    """The statistics that quantize one step. The field names are stored keys.

    Attributes:
        range: The lower and upper bounds [2, out_channels] of the step's output.
        mean: The mean [in_channels] of the step's activated input.
        covariance: The covariance of the activated input: between the taps [k * k, k * k] for a
            k x k kernel, and between the channels [in_channels, in_channels] for a 1x1 kernel.
    """

    range: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


Calibration = dict[str, StepStatistics]  # keyed by step name


def get_covariance_size(step: Step) -> int:
    """Return the number of variables in the `StepStatistics.covariance` of `step`."""
    return step.kernel_size**2 if step.kernel_size > 1 else step.weight.shape[1]


def widen_ranges(calibration: Calibration, other: Calibration) -> Calibration:
    """Return `calibration` with each channel's range extended to include its range in `other`."""
    widened = {}
    for step_name, statistics in calibration.items():
        bounds = np.concatenate([statistics.range, other[step_name].range])
        widened[step_name] = statistics._replace(range=np.stack([bounds.min(0), bounds.max(0)]))
    return widened


def check_fp16_ranges(calibration: Calibration) -> None:
    """Raise InputError if the range of a step in `calibration` overflows FP16."""
    for step_name, statistics in calibration.items():
        magnitude = float(np.abs(statistics.range).max())
        if magnitude > MAX_FP16:
            raise InputError(
                f"the activations of {step_name} reach {magnitude:.0f}, and the maximum of FP16 is "
                f"{MAX_FP16:.0f}",
                remedy="export with --fp32",
            )


def attach_calibration(weights: Weights, calibration: Calibration) -> Weights:
    """Return a copy of `weights` that stores `calibration`, and the digest that it is valid for."""
    tensors = {
        f"{step_name}.{field}": array.astype(np.float32)
        for step_name, statistics in calibration.items()
        for field, array in statistics._asdict().items()
    }
    digest = np.frombuffer(bytes.fromhex(weights.digest), np.uint8)
    return replace(weights, calibration={**tensors, WEIGHTS_DIGEST_KEY: digest})


def read_calibration(weights: Weights, plan: Plan) -> Calibration | None:
    """Return the calibration that `weights` stores for the steps of `plan`.

    The result is None if the calibration is absent, incomplete or not finite, or if it was
    measured on other weights.
    """
    tensors = weights.calibration
    digest = tensors.get(WEIGHTS_DIGEST_KEY)
    if digest is None or digest.tobytes().hex() != weights.digest:
        return None
    calibration = {}
    for step in plan:
        covariance_size = get_covariance_size(step)
        expected_shapes = {
            "range": (2, step.target.channels),
            "mean": (step.source.channels,),
            "covariance": (covariance_size, covariance_size),
        }
        arrays = {}
        for field, shape in expected_shapes.items():
            array = tensors.get(f"{step.name}.{field}")
            if array is None or array.shape != shape or not np.isfinite(array).all():
                return None
            arrays[field] = array
        calibration[step.name] = StepStatistics(**arrays)
    return calibration
