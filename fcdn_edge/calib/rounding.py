"""Rounding of weights to int8, so that the rounding errors cancel on typical inputs.

The method is GPTQ (Frantar et al., 2022). It is applied across the taps of a larger kernel,
because neighboring pixels are strongly correlated, and across the input channels of a 1x1 kernel.
"""

from __future__ import annotations

import numpy as np

from fcdn_edge.calib.calibration import StepStatistics
from fcdn_edge.ir.plan import Step, compute_winograd_magnitude

DAMPING = 0.02  # the fraction of the mean variance that is added to the covariance's diagonal


def round_weights(
    step: Step,
    statistics: StepStatistics,
    input_scale: np.ndarray,
    min_weight_scale: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `step.weight` as int8, and its float32 scale [out_channels].

    Args:
        step: A floating-point step whose weight is in quantized input and output units.
        statistics: The step's calibration statistics, in real units.
        input_scale: The real value of one quantized input unit [in_channels].
        min_weight_scale: The lower bound [out_channels] of the returned scale.
    """
    weight = step.weight
    can_use_winograd = step.kernel_size == 3 and step.has_relu and step.resample == "none"
    max_magnitude = np.abs(weight).max((1, 2, 3))
    if can_use_winograd:
        max_magnitude = np.maximum(max_magnitude, compute_winograd_magnitude(weight).max((1, 2, 3)))
    weight_scale = np.maximum(max_magnitude / 126, min_weight_scale + 1e-20).astype(np.float32)

    covariance = statistics.covariance.astype(np.float64)
    if step.kernel_size == 1 and not step.is_pooling:
        covariance = covariance / np.outer(input_scale, input_scale)
    rounded = _round_with_gptq(weight / weight_scale[:, None, None, None], covariance)
    if can_use_winograd:
        # Error compensation can move a kernel column out of the Winograd transform's int8 range.
        winograd_magnitude = np.maximum(compute_winograd_magnitude(rounded), 1)
        rounded = np.trunc(rounded * np.minimum(1, 127 / winograd_magnitude))
    return rounded.astype(np.int8), weight_scale


def _round_with_gptq(weight: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round `weight` to -127..127 by column, compensating each error in the later columns."""
    column_count = len(covariance)
    damping = DAMPING * covariance.trace() / column_count + 1e-20
    damped_covariance = covariance + np.eye(column_count) * damping
    cholesky = np.linalg.cholesky(np.linalg.inv(damped_covariance))
    error_gains = cholesky / cholesky.diagonal()  # [later column, earlier column]
    columns = weight.reshape(-1, column_count).T.copy()
    errors = np.empty_like(columns)
    for index, column in enumerate(columns):
        compensated = column - error_gains[index, :index] @ errors[:index]
        column[:] = np.rint(compensated).clip(-127, 127)
        errors[index] = compensated - column
    return columns.T.reshape(weight.shape)
