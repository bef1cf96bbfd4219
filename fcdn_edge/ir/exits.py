"""The exits of a classifier's plan: the linear steps at which inference can stop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fcdn_edge.ir.plan import Plan
from fcdn_edge.model.layers import LOGITS_LEVEL, order_by_exit


def find_exits(plan: Plan) -> list[int]:
    """Return the index of each step of `plan` that writes logits."""
    return [index for index, step in enumerate(plan) if step.target.level == LOGITS_LEVEL]


def list_exit_thresholds(plan: Plan) -> tuple[float, ...]:
    """Return the threshold of each early exit of `plan`."""
    return tuple(step.exit_threshold for step in plan if step.exit_threshold is not None)


def select_exits(plan: Plan, thresholds: Mapping[int, float], last_exit: int = -1) -> Plan:
    """Return `plan` with only some of its exits, and without the steps that those do not need.

    Args:
        plan: A floating-point or quantized plan.
        thresholds: The `Step.exit_threshold` of each early exit to keep, by its index among the
            exits.
        last_exit: The index of the exit that takes the remaining images. It follows the others.
    """
    exit_indices = find_exits(plan)
    selected = {exit_indices[number]: value for number, value in sorted(thresholds.items())}
    steps = [replace(step, exit_threshold=selected.get(index)) for index, step in enumerate(plan)]
    return tuple(order_by_exit(steps, [*selected, exit_indices[last_exit]]))


def split_stages(plan: Plan) -> list[Plan]:
    """Return the consecutive parts of `plan` that each end in an exit."""
    stops = [index + 1 for index in find_exits(plan)]
    return [plan[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def compute_confidence(logits: np.ndarray) -> np.ndarray:
    """Return the highest softmax probability over the last axis of `logits`."""
    return 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)


def should_exit(logits: np.ndarray, threshold: float | None) -> bool:
    """Return whether `logits` [classes] are the result, at an exit with `threshold`."""
    return threshold is None or bool(compute_confidence(logits) >= threshold)
