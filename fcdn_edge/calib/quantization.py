"""Quantization of a floating-point plan to an integer plan, from its calibration statistics."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fcdn_edge.calib.calibration import Calibration, StepStatistics
from fcdn_edge.calib.rounding import round_weights
from fcdn_edge.ir.plan import (
    FIXED_POINT_SCALE,
    MAX_ACTIVATION,
    Plan,
    Step,
    count_level_channels,
    decode_fixed_point,
)
from fcdn_edge.model.layers import IMAGE_LEVEL

MIN_SCALE = 1e-12
# The largest factor by which a channel's storage scale is increased to equal its activation's.
MAX_SCALE_INCREASE = 1.5
# In stored units. It keeps the bias of a channel that is almost never active within FP16.
MAX_QUANTIZED_BIAS = 2**14

_LevelArrays = dict[int, np.ndarray]  # one value per channel, keyed by level


class QuantizationParams(NamedTuple):
    """The mapping between one step's real values and its quantized values.

    Attributes:
        scale: The quantized step's `Step.scale`. With `shift`, it converts the stored values to
            the convolution's quantized input.
        shift: The quantized step's `Step.shift`.
        input_scale: The convolution's real input is `quantized * input_scale + input_offset`.
            Both arrays are [in_channels].
        input_offset: See `input_scale`.
        output_scale: The convolution's real output is `quantized * output_scale + output_offset`.
            Both arrays are [out_channels].
        output_offset: See `output_scale`.
    """

    scale: np.ndarray | None
    shift: np.ndarray | None
    input_scale: np.ndarray
    input_offset: np.ndarray
    output_scale: np.ndarray
    output_offset: np.ndarray


# On these small matrices, OpenBLAS's threads gain nothing, and stall if another core is busy.
@threadpool_limits.wrap(1, "blas")
def quantize_plan(
    plan: Plan, calibration: Calibration, float_step_names: Collection[str] = ()
) -> Plan:
    """Return the quantized version of the floating-point `plan`.

    Args:
        plan: The result of `lower_weights`.
        calibration: The statistics of every step of `plan`.
        float_step_names: The steps that stay in floating point. They use the same scales and
            offsets as quantized steps, but do not round or clamp.
    """
    steps = []
    all_qparams = calculate_qparams(plan, calibration, float_step_names)
    for step, qparams in zip(plan, all_qparams, strict=True):
        rescaling = (1 / qparams.output_scale)[:, None] * step.align_inputs(qparams.input_scale)
        weight = step.weight * rescaling[..., None, None]
        input_term = _apply_to_constants(step, step.weight, qparams.input_offset)
        bias = step.bias + input_term - qparams.output_offset
        bias /= qparams.output_scale
        step = replace(step, weight=weight, bias=bias, scale=qparams.scale, shift=qparams.shift)
        if step.name in float_step_names:
            steps.append(replace(step, weight=weight.astype("f4"), bias=bias.astype("f4")))
        else:
            steps.append(_round_step(step, calibration[step.name], qparams))
    return tuple(steps)


def _apply_to_constants(step: Step, weight: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the outputs of `step` with `weight` and no bias, for a constant in each channel."""
    return (weight.sum((2, 3)) * step.align_inputs(inputs)).sum(1)


def _round_step(step: Step, statistics: StepStatistics, qparams: QuantizationParams) -> Step:
    """Return `step`, which is already in quantized units, with int8 weights and an int32 bias."""
    # If a bias is much larger than its weights, a coarser scale keeps it within int32.
    min_weight_scale = np.abs(step.bias) / 2**24
    quantized_weight, weight_scale = round_weights(
        step, statistics, qparams.input_scale, min_weight_scale
    )
    bias = step.bias
    # Bias correction cancels the mean rounding error. It does not apply to a transposed
    # convolution, whose four output phases have different errors but share one bias.
    if step.resample != "up":
        weight_error = step.weight - quantized_weight * weight_scale[:, None, None, None]
        mean_input = (statistics.mean - qparams.input_offset) / qparams.input_scale
        bias = bias + _apply_to_constants(step, weight_error, mean_input)
    quantized_bias = np.rint(bias / weight_scale).astype(np.int32)
    return replace(step, weight=quantized_weight, bias=quantized_bias, weight_scale=weight_scale)


def calculate_qparams(
    plan: Plan, calibration: Calibration, float_step_names: Collection[str] = ()
) -> list[QuantizationParams]:
    """Return the quantization parameters of each step of `plan`, in order.

    Every stored channel and every input channel of a convolution has its own scale. The arguments
    are those of `quantize_plan`.
    """
    storage_scales, storage_offsets = _calculate_storage_qparams(plan, calibration)
    # The real value that a stored 0 represents. It changes when a step accumulates.
    current_offsets = _create_level_arrays(plan, 0.0)
    all_qparams = []
    for step in plan:
        source_scale = storage_scales[step.source.level][step.source.slice]
        source_offset = current_offsets[step.source.level][step.source.slice]
        # In terms of the stored value, the step's affine transform is slope * stored + intercept.
        real_scale, real_shift = (array.astype(np.float64) for array in step.get_affine())
        slope = real_scale * source_scale
        intercept = real_scale * source_offset + real_shift
        input_offset = np.zeros(step.source.channels)
        if step.has_plain_relu:
            scale = step.scale
            shift = step.shift
            input_scale = source_scale
        elif step.has_relu:
            max_activation = _compute_max_activation(plan, calibration, step)
            scale, shift, input_scale = _quantize_activation(
                slope, intercept, max_activation, is_float=step.name in float_step_names
            )
        elif step.source.level == IMAGE_LEVEL:
            integer_shift = np.rint(intercept / slope)
            scale = np.ones(3, "f4")
            shift = integer_shift.astype("f4")
            input_scale = slope
            input_offset = intercept - integer_shift * slope
        else:
            scale = None
            shift = None
            input_scale = source_scale
            input_offset = source_offset.copy()
        target = step.target
        output_scale = storage_scales[target.level][target.slice]
        output_offset = storage_offsets[step.name] - current_offsets[target.level][target.slice]
        current_offsets[target.level][target.slice] = storage_offsets[step.name]
        all_qparams.append(
            QuantizationParams(scale, shift, input_scale, input_offset, output_scale, output_offset)
        )
    return all_qparams


def _create_level_arrays(plan: Plan, fill_value: float | bool) -> _LevelArrays:
    channel_counts = count_level_channels(plan)
    return {level: np.full(count, fill_value) for level, count in channel_counts.items()}


def _compute_max_activation(plan: Plan, calibration: Calibration, consumer: Step) -> np.ndarray:
    """Return the maximum of each input channel of `consumer`, after its affine transform."""
    source = consumer.source
    ranges = np.zeros((2, count_level_channels(plan)[source.level]))
    for step in plan:
        if step.target.level == source.level:
            ranges[:, step.target.slice] = calibration[step.name].range
    scale, shift = consumer.get_affine()
    return np.max(scale * ranges[:, source.slice], axis=0) + shift


def _quantize_activation(
    slope: np.ndarray, intercept: np.ndarray, max_activation: np.ndarray, is_float: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(scale, shift, input_scale)` for `relu(slope * stored + intercept)`.

    Unless `is_float` is set, `scale` and `shift` are exactly representable in fixed point.
    """
    # A multiplier above 1 would add no information, and would leave no headroom for other inputs.
    input_scale = np.maximum(np.maximum(max_activation / MAX_ACTIVATION, np.abs(slope)), MIN_SCALE)
    if is_float:
        scale = slope / input_scale
        shift = intercept / input_scale
        return scale.astype("f4"), shift.astype("f4"), input_scale
    multiplier = np.trunc(slope / input_scale * FIXED_POINT_SCALE)
    np.divide(slope * FIXED_POINT_SCALE, multiplier, out=input_scale, where=multiplier != 0)
    shift = (intercept / input_scale).clip(-256, 256)
    addend = np.floor(shift * FIXED_POINT_SCALE + FIXED_POINT_SCALE / 2)
    return *decode_fixed_point(multiplier, addend), input_scale


def _analyze_consumers(
    plan: Plan, calibration: Calibration
) -> tuple[_LevelArrays, _LevelArrays, _LevelArrays]:
    """Return the constraints that the consumers of each channel put on its storage.

    Returns:
        is_symmetric: Whether a stored 0 must represent a real 0, because a consumer pads the
            stored values or applies ReLU to them directly.
        relu_thresholds: The real value at which the last consumer's ReLU switches, or NaN.
        activation_scales: The finest scale of any consumer's activation, in the channel's real
            units, or infinity.
    """
    is_symmetric = _create_level_arrays(plan, False)
    relu_thresholds = _create_level_arrays(plan, np.nan)
    activation_scales = _create_level_arrays(plan, np.inf)
    for step in plan:
        source = step.source
        if step.has_relu and not step.has_plain_relu:
            scale, shift = step.get_affine()
            relu_thresholds[source.level][source.slice] = np.divide(
                -shift, scale, out=np.full(len(scale), np.nan), where=scale != 0
            )
            max_activation = _compute_max_activation(plan, calibration, step)
            active_range = max_activation / np.maximum(np.abs(scale), MIN_SCALE)
            finest_scale = activation_scales[source.level][source.slice]
            np.minimum(finest_scale, 1.0001 * active_range / MAX_ACTIVATION, out=finest_scale)
        elif step.has_relu or step.kernel_size > 1:
            is_symmetric[source.level][source.slice] = True
    return is_symmetric, relu_thresholds, activation_scales


def _calculate_storage_qparams(
    plan: Plan, calibration: Calibration
) -> tuple[_LevelArrays, dict[str, np.ndarray]]:
    """Return each level's scales, and by step name the real value of a 0 in the step's target."""
    is_symmetric, relu_thresholds, activation_scales = _analyze_consumers(plan, calibration)

    scales = _create_level_arrays(plan, MIN_SCALE)
    centers = {}
    for step in plan:
        target = step.target
        low, high = calibration[step.name].range
        center = np.where(is_symmetric[target.level][target.slice], 0, (low + high) / 2)
        centers[step.name] = center
        range_scale = np.maximum(high - center, center - low) / 127
        # The lower bound keeps a constant channel from needing more precision than FP32 has.
        required_scale = np.maximum(range_scale, np.abs(center) * 1e-5)
        required_scale = np.maximum(required_scale, np.abs(step.bias) / MAX_QUANTIZED_BIAS)
        target_scale = scales[target.level][target.slice]
        np.maximum(target_scale, required_scale, out=target_scale)
    # A channel that is stored at its activation's scale is rounded once instead of twice.
    for level, scale in scales.items():
        activation_scale = activation_scales[level]
        is_close = activation_scale < MAX_SCALE_INCREASE * scale
        scale[:] = np.where(is_close, np.maximum(scale, activation_scale), scale)
    # The sentinel levels hold real values.
    scales |= {level: np.ones_like(scale) for level, scale in scales.items() if level < 0}

    offsets = {}
    for step in plan:
        target = step.target
        threshold = relu_thresholds[target.level][target.slice]
        scale = scales[target.level][target.slice]
        center = centers[step.name]
        # With the ReLU threshold on the quantization grid, rounding does not bias the activation.
        aligned_center = threshold + np.rint((center - threshold) / scale) * scale
        keeps_center = np.isnan(threshold) | is_symmetric[target.level][target.slice]
        offsets[step.name] = np.where(keeps_center, center, aligned_center)
        if target.level < 0:
            offsets[step.name][:] = 0
    return scales, offsets
