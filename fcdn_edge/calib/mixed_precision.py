"""Rank steps by their INT8 error, and search for a quantization within the accuracy bounds."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Mapping

import numpy as np

from fcdn_edge.backends.onnx_runtime import open_session
from fcdn_edge.calib.accuracy_gate import AccuracyGate, AccuracyResult
from fcdn_edge.calib.calibration import Calibration
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.ir.plan import Plan
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.resizing import resize_frame
from fcdn_edge.types import MIN_SIDE, Size
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import sample_evenly

logger = logging.getLogger(__name__)

SENSITIVITY_FRAME_COUNT = 3
SENSITIVITY_MAX_PIXELS = 192 * 144
MAX_FLOAT_STEP_FRACTION = 0.25  # a model with more floating-point steps does not count as INT8

# Scores the model that has the given range method and names of floating-point steps.
CandidateEvaluator = Callable[[str, Collection[str]], AccuracyResult]


def measure_sensitivity(
    gate: AccuracyGate, calibration: Calibration, threads: int | None
) -> dict[str, float]:
    """Return, for each step's name, the error of the logits when only that step is quantized.

    The error is the RMS difference from the FP32 logits, in percent of their standard deviation.
    The largest error comes first.

    Args:
        gate: Provides the FP32 plan and the frames, of which a few are run at a reduced size.
        calibration: The statistics with which each step is quantized.
        threads: The number of CPU threads, or None for all usable cores.
    """
    plan = gate.reference.plan
    frames_by_size = _sample_downscaled_frames(gate)
    reference_logits = _compute_centered_logits(plan, frames_by_size, threads)
    step_names = {step.name for step in plan}
    errors = {}
    for step in create_progress_bar("Testing each layer", plan, unit=" layers"):
        mixed_plan = quantize_plan(plan, calibration, step_names - {step.name})
        logits = _compute_centered_logits(mixed_plan, frames_by_size, threads)
        rms_error = np.sqrt(np.square(logits - reference_logits).mean())
        errors[step.name] = float(100 * rms_error / (reference_logits.std() + 1e-20))
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def _sample_downscaled_frames(gate: AccuracyGate) -> dict[Size, list[np.ndarray]]:
    frames_by_size: dict[Size, list[np.ndarray]] = {}
    for index in sample_evenly(range(len(gate.input_sizes)), SENSITIVITY_FRAME_COUNT):
        input_size = gate.input_sizes[index]
        scale = min(1, (SENSITIVITY_MAX_PIXELS / np.prod(input_size)) ** 0.5)
        size = Size(*(max(MIN_SIDE, round(side * scale)) for side in input_size))
        frames_by_size.setdefault(size, []).append(resize_frame(gate.get_frame(index), size))
    return frames_by_size


def _compute_centered_logits(
    plan: Plan, frames_by_size: dict[Size, list[np.ndarray]], threads: int | None
) -> np.ndarray:
    """Return the logits of all frames as one vector, minus each pixel's mean over the classes."""
    centered_logits = []
    for size, frames in frames_by_size.items():
        graph = build_onnx_graph(plan, size, logits=True)
        session = open_session(graph.SerializeToString(), threads)
        (logits,) = session.run(["logits"], {"image": np.stack(frames)})
        centered_logits.append((logits - logits.mean(1, keepdims=True)).ravel())
    return np.concatenate(centered_logits)


def recover_accuracy(
    evaluate_candidate: CandidateEvaluator,
    known_results: Mapping[str, AccuracyResult],
    range_methods: Collection[str],
    rank_steps: Callable[[str], dict[str, float]],
    timeout_seconds: float,
) -> tuple[str, list[str], AccuracyResult]:
    """Search for a quantization that is within the accuracy bounds.

    Args:
        evaluate_candidate: Scores one candidate.
        known_results: The failing results of the range methods that were already evaluated.
        range_methods: The range methods to try, in order.
        rank_steps: Returns the result of `measure_sensitivity` for a range method.
        timeout_seconds: No evaluation starts after this time.

    Returns:
        `(range_method, float_step_names, result)` for the first range method within the bounds,
        else for the smallest passing set of float steps found. If none passes, the method with the
        lowest mIoU drop, without float steps.
    """
    deadline = time.monotonic() + timeout_seconds
    results = dict(known_results)
    for range_method in range_methods:
        if range_method not in results and time.monotonic() < deadline:
            logger.info("The accuracy drop exceeds the bound; trying %s ranges", range_method)
            results[range_method] = evaluate_candidate(range_method, ())
            if results[range_method].passed:
                return range_method, [], results[range_method]

    range_method = min(results, key=lambda method: results[method].drop)
    best_result = results[range_method]
    ranked_steps = list(rank_steps(range_method))
    max_count = int(MAX_FLOAT_STEP_FRACTION * len(ranked_steps))
    # Double the number of float steps until a candidate passes, then bisect.
    failing_count = 0
    passing_count = 0  # 0 until a candidate passes
    while time.monotonic() < deadline:
        if passing_count:
            step_count = (failing_count + passing_count) // 2
        else:
            step_count = min(max_count, max(1, 2 * failing_count))
        if step_count == failing_count:
            break
        logger.info("Trying with the %d most sensitive steps in floating point", step_count)
        result = evaluate_candidate(range_method, ranked_steps[:step_count])
        if result.passed:
            passing_count = step_count
            best_result = result
        else:
            failing_count = step_count
    return range_method, ranked_steps[:passing_count], best_result
