"""Select the thresholds of a classifier's early exits for a mean cost.

A cost is a fraction of the multiply-adds of the network with only its last exit. An image also
pays for the exits that it passes, so the last of several exits costs more than 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import compute_confidence, select_exits, split_stages
from fcdn_edge.ir.plan import Plan, count_multiply_adds
from fcdn_edge.types import Size

# At this ratio between the shares of consecutive exits, the last exit takes every image.
MAX_LOG_RATIO = 20.0
BISECTION_COUNT = 40


@dataclass(frozen=True)
class ExitPolicy:
    """The exits to keep. `select_exits(plan, thresholds, last_exit)` applies it to a plan.

    Attributes:
        thresholds: The confidence at which an image stops, by the index of each early exit.
        last_exit: The index of the exit that takes the remaining images.
    """

    thresholds: dict[int, float]
    last_exit: int

    @property
    def exits(self) -> tuple[int, ...]:
        """The indices of the exits to keep, in ascending order."""
        return (*sorted(self.thresholds), self.last_exit)


def compute_exit_costs(plan: Plan, size: Size, exits: Sequence[int]) -> np.ndarray:
    """Return the cost of stopping at each of `exits`, if `plan` keeps only those exits."""
    stages = split_stages(select_exits(plan, dict.fromkeys(exits[:-1], 1.0), exits[-1]))
    counts = np.cumsum([count_multiply_adds(stage, size) for stage in stages])
    return counts / count_multiply_adds(select_exits(plan, {}), size)


def check_budget(plan: Plan, size: Size, budget: float) -> None:
    """Raise InputError unless `budget` is from the cost of the first exit of `plan` to 1."""
    if not 0 < budget <= 1:
        raise InputError(f"budget must be above 0 and at most 1, got {budget}")
    (min_cost,) = compute_exit_costs(plan, size, [0])
    if budget < min_cost:
        raise InputError(
            f"budget must be at least {math.ceil(1000 * min_cost) / 1000:g}, the cost of the first "
            f"exit, got {budget:g}"
        )


def select_exit_policy(
    plan: Plan, size: Size, exit_logits: np.ndarray, budget: float
) -> ExitPolicy:
    """Return the policy whose mean cost on the given images is nearest to `budget`, from below.

    As in Huang et al. (2018), the share of the images that stops at exit k is proportional to
    `q ** k`, and each exit takes the most confident of the images that reach it. Bisection finds
    `q`. An exit that takes no image is omitted.

    Args:
        plan: The plan with all its exits.
        size: The input size.
        exit_logits: The logits [exits, n, classes] of every exit of `plan`, on validation images.
        budget: The largest mean cost.

    Raises:
        InputError: `check_budget` rejects `budget`.
    """
    check_budget(plan, size, budget)
    if budget == 1:  # the cost peaks above 1 as q grows, so bisection could miss this policy
        return ExitPolicy({}, len(exit_logits) - 1)
    confidences = compute_confidence(exit_logits)
    get_costs = cache(lambda exits: compute_exit_costs(plan, size, exits))
    best_policy = ExitPolicy({}, 0)
    low = -MAX_LOG_RATIO
    high = MAX_LOG_RATIO
    for _ in range(BISECTION_COUNT):
        log_ratio = (low + high) / 2
        policy, image_counts = _distribute_images(confidences, log_ratio)
        if image_counts @ (get_costs(policy.exits) - budget) <= 0:
            best_policy = policy
            low = log_ratio
        else:
            high = log_ratio
    return best_policy


def _distribute_images(confidences: np.ndarray, log_ratio: float) -> tuple[ExitPolicy, np.ndarray]:
    """Return the policy for `q = exp(log_ratio)`, and the image count of each of its exits.

    `confidences` is [exits, n]. Images of equal confidence stop together.
    """
    exit_count, image_count = confidences.shape
    shares = np.exp(log_ratio * np.arange(exit_count))
    passing_counts = np.rint(image_count * (1 - np.cumsum(shares) / shares.sum())).astype(int)
    thresholds = {}
    image_counts = []
    for index, passing_count in enumerate(passing_counts):
        ranked = np.sort(confidences[index])
        if passing_count >= len(ranked):
            continue
        # Between two images, so that a backend's rounding does not move either of them.
        threshold = ranked[max(passing_count - 1, 0) : passing_count + 1].mean()
        is_passing = confidences[index] < threshold
        image_counts.append(len(ranked) - is_passing.sum())
        if not is_passing.any():
            break
        thresholds[index] = float(threshold)
        confidences = confidences[:, is_passing]
    return ExitPolicy(thresholds, index), np.array(image_counts)
