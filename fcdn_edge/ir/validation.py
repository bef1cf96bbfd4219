"""Validation of a quantized plan, so that the fused kernels can run it safely."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import Plan, Step
from fcdn_edge.model.layers import (
    IMAGE_LEVEL,
    IMAGE_SPAN,
    LOGITS_LEVEL,
    MAX_CHANNELS,
    MAX_LEVEL,
    VECTOR_LEVEL,
    Operator,
    Resample,
    Span,
)

MAX_STEPS = 2048  # exceeds the step count of the largest valid architecture
MAX_SHIFT = 512

_FEATURE_LEVELS = range(MAX_LEVEL + 1)
_LEVEL_OFFSETS = {"none": 0, "stride": 1, "pool": 1, "up": -1}


class _Signature(NamedTuple):
    """The levels that an operator other than a convolution can read and write."""

    source_levels: range
    get_target_level: Callable[[int], int]
    has_relu: bool


_SIGNATURES: dict[Operator, _Signature] = {
    "max_pool": _Signature(_FEATURE_LEVELS[:-1], lambda level: level + 1, True),
    "average_pool": _Signature(_FEATURE_LEVELS[:-1], lambda level: level + 1, True),
    "global_pool": _Signature(_FEATURE_LEVELS, lambda _: VECTOR_LEVEL, True),
    "linear": _Signature(range(VECTOR_LEVEL, VECTOR_LEVEL + 1), lambda _: LOGITS_LEVEL, False),
}


def check_integer_plan(plan: Plan, class_count: int) -> None:
    """Check that `plan` is complete, and that the fused kernels can run it safely.

    Raises:
        InputError: `check_integer_steps` rejects `plan`, or its last step does not write logits.
    """
    check_integer_steps(plan, class_count)
    if not plan or plan[-1].target.level != LOGITS_LEVEL:
        raise InputError("the plan does not end in a step that writes the logits")
    if plan[-1].exit_threshold is not None:
        raise InputError("the last step of the plan cannot have an exit_threshold")
    if plan[-1].operator != "linear" and any(step.operator != "convolution" for step in plan):
        raise InputError("only a plan that ends in a linear step can have other operators")


def check_integer_steps(steps: Plan, class_count: int) -> None:
    """Check that `steps` cause no out-of-bounds access or integer overflow in a fused kernel.

    Args:
        steps: A quantized plan, or a prefix of one.
        class_count: The number of logit channels.

    Raises:
        InputError: There are too many steps, or a step breaks a rule, which the message states.
    """
    if len(steps) > MAX_STEPS:
        raise InputError(f"a plan can have at most {MAX_STEPS} steps, got {len(steps)}")
    written = {level: np.zeros(MAX_CHANNELS, bool) for level in range(VECTOR_LEVEL, MAX_LEVEL + 1)}
    written[IMAGE_LEVEL][IMAGE_SPAN.slice] = True
    for index, step in enumerate(steps):
        is_stem = index == 0
        try:
            _check_exit(step, is_stem, is_last=index == len(steps) - 1)
            # Each check relies on the ones before it.
            _check_spans(step, is_stem, class_count)
            _check_array_types(step, is_stem)
            if step.operator == "convolution":
                _check_resampling(step, is_stem)
                _check_kernel_size(step, is_stem)
            else:
                _check_signature(step)
            _check_data_flow(step, written)
            _check_value_ranges(step)
        except InputError as error:
            raise InputError(f"step {step.name!r} of the plan is malformed: {error}") from error
        written[step.target.level][step.target.slice] = step.target.level != LOGITS_LEVEL


def _check_exit(step: Step, is_stem: bool, is_last: bool) -> None:
    if step.exit_threshold is None:
        if step.target.level == LOGITS_LEVEL and (is_stem or not is_last):
            raise InputError("only the last step can write the logits, and the stem cannot")
    elif step.operator != "linear" or not 0 <= step.exit_threshold <= 1:
        raise InputError(
            f"exit_threshold must be from 0 to 1, in a linear step, got {step.exit_threshold} in "
            f"a {step.operator} step"
        )


def _check_spans(step: Step, is_stem: bool, class_count: int) -> None:
    if not is_stem:
        _check_feature_span("source", step.source, is_vector=step.operator == "linear")
    elif step.source != IMAGE_SPAN:
        raise InputError(f"the stem's source must be {IMAGE_SPAN}, got {step.source}")
    if step.target.level != LOGITS_LEVEL:
        _check_feature_span("target", step.target, is_vector=step.operator == "global_pool")
    elif step.target != (LOGITS_LEVEL, 0, class_count) or not 0 < class_count <= MAX_CHANNELS:
        raise InputError(f"the head's target must be {class_count} logits, got {step.target}")


def _check_feature_span(name: str, span: Span, is_vector: bool) -> None:
    if not is_vector and span.level not in _FEATURE_LEVELS:
        raise InputError(f"{name}.level must be from 0 to {MAX_LEVEL}, got {span.level}")
    if not 0 <= span.start < span.stop <= MAX_CHANNELS:
        raise InputError(f"{name} must have 0 <= start < stop <= {MAX_CHANNELS}, got {span}")
    if span.start % 4 or span.stop % 4:
        raise InputError(f"{name} must start and stop at multiples of 4, got {span}")


def _check_array_types(step: Step, is_stem: bool) -> None:
    in_channels = step.source.channels
    out_channels = step.target.channels
    weight_inputs = 1 if step.is_pooling else in_channels
    expected_types = {
        "weight": (np.int8, (out_channels, weight_inputs, step.kernel_size, step.kernel_size)),
        "bias": (np.int32, (out_channels,)),
        "weight_scale": (np.float32, (out_channels,)),
    }
    if is_stem or step.scale is not None or step.shift is not None:
        expected_types |= dict.fromkeys(("scale", "shift"), (np.float32, (in_channels,)))
    for name, (dtype, shape) in expected_types.items():
        array = getattr(step, name)
        if array is None or (array.dtype, array.shape) != (dtype, shape):
            actual = None if array is None else f"{array.dtype} {array.shape}"
            raise InputError(f"{name} must be {np.dtype(dtype)} {shape}, got {actual}")
        if not np.isfinite(array).all():
            raise InputError(f"{name} must be finite, got NaN or infinity")


def _check_signature(step: Step) -> None:
    signature = _SIGNATURES[step.operator]
    source, target = step.source, step.target
    if source.level not in signature.source_levels or (
        target.level != signature.get_target_level(source.level)
    ):
        raise InputError(f"{step.operator} cannot read {source} and write {target}")
    if step.is_pooling and source.channels != target.channels:
        raise InputError(f"{step.operator} must keep the channel count, got {source} and {target}")
    actual = (step.kernel_size, step.resample, step.accumulate, step.has_relu)
    expected = (1, "none", False, signature.has_relu)
    if actual != expected:
        raise InputError(
            f"(kernel_size, resample, accumulate, has_relu) of {step.operator} must be {expected}, "
            f"got {actual}"
        )


def _check_resampling(step: Step, is_stem: bool) -> None:
    allowed: tuple[Resample, ...]
    if step.target.level == LOGITS_LEVEL or step.accumulate:
        allowed = ("none",)
    elif is_stem:
        allowed = ("none", "stride")
    elif step.has_relu:
        allowed = ("none", "pool", "up", "stride")
    else:
        allowed = ("none", "pool", "up")
    if step.resample not in allowed:
        raise InputError(f"resample must be {' or '.join(allowed)}, got {step.resample}")
    # The image and the logits have the resolution of level 0.
    level_offset = max(step.target.level, 0) - max(step.source.level, 0)
    if level_offset != _LEVEL_OFFSETS[step.resample]:
        raise InputError(
            f"resample={step.resample!r} must change the level by "
            f"{_LEVEL_OFFSETS[step.resample]}, got {level_offset}"
        )


def _check_kernel_size(step: Step, is_stem: bool) -> None:
    allowed: tuple[int, ...]
    if is_stem and step.resample == "stride":
        allowed = (3, 7)
    elif is_stem or step.resample in ("up", "stride"):
        allowed = (3,)
    elif step.target.level == LOGITS_LEVEL or step.resample == "pool":
        allowed = (1,)
    else:
        allowed = (1, 3)
    if step.kernel_size not in allowed:
        raise InputError(
            f"the kernel size must be {' or '.join(map(str, allowed))}, got {step.kernel_size}"
        )


def _check_data_flow(step: Step, written: dict[int, np.ndarray]) -> None:
    """Check the step against `written`, each level's mask of the channels written so far."""
    if not written[step.source.level][step.source.slice].all():
        raise InputError(f"source {step.source} has channels that no earlier step writes")
    target_written = written[step.target.level][step.target.slice]
    if step.accumulate and not target_written.all():
        raise InputError(f"target {step.target} must be written before a step accumulates into it")
    if not step.accumulate and target_written.any():
        raise InputError(f"target {step.target} has channels that an earlier step writes")
    if step.source.overlaps(step.target):
        raise InputError(f"source {step.source} overlaps target {step.target}")


def _check_value_ranges(step: Step) -> None:
    assert step.weight_scale is not None
    if step.weight.min() < -127:
        raise InputError(f"weight must be from -127 to 127, got {step.weight.min()}")
    if step.weight_scale.min() <= 0:
        raise InputError(f"weight_scale must be positive, got {step.weight_scale.min()}")
    scale, shift = step.get_affine()
    for name, values, limit in (("scale", scale, 1), ("shift", shift, MAX_SHIFT)):
        magnitude = np.abs(values).max()
        if magnitude > limit:
            raise InputError(f"the magnitude of {name} must be at most {limit}, got {magnitude}")
