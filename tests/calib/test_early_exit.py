"""Exit thresholds, against a simulation that runs the selected plan stage by stage."""

import re

import numpy as np
import pytest

from fcdn_edge.calib.early_exit import ExitPolicy, compute_exit_costs, select_exit_policy
from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import select_exits, should_exit
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import count_multiply_adds
from tests.helpers import generate_random_classifier

WEIGHTS, _ = generate_random_classifier(2)
PLAN = lower_weights(WEIGHTS)
SIZE = WEIGHTS.metadata.size
FIRST_COST = float(compute_exit_costs(PLAN, SIZE, [0])[0])


def generate_logits(seed, image_count, scale=2):
    return scale * np.random.default_rng(seed).normal(size=(3, image_count, 5)).astype("f4")


def simulate_policy(policy, exit_logits):
    """Return each image's exit, and the mean cost of the steps that run."""
    plan = select_exits(PLAN, policy.thresholds, policy.last_exit)
    stops = [
        (step.exit_threshold, int(step.name[-1]), count_multiply_adds(plan[: index + 1], SIZE))
        for index, step in enumerate(plan)
        if step.operator == "linear"
    ]
    results = [
        next(stop[1:] for stop in stops if should_exit(logits[stop[1]], stop[0]))
        for logits in exit_logits.swapaxes(0, 1)
    ]
    exits, counts = np.transpose(results)
    return exits, counts.mean() / count_multiply_adds(select_exits(PLAN, {}), SIZE)


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_the_mean_cost_meets_the_budget_with_geometric_shares(fraction):
    budget = FIRST_COST + fraction * (1 - FIRST_COST)
    exit_logits = generate_logits(0, 2000)
    policy = select_exit_policy(PLAN, SIZE, exit_logits, budget)
    exits, cost = simulate_policy(policy, exit_logits)
    assert budget - 0.002 < cost <= budget
    first, second, third = np.bincount(exits)
    assert second / first == pytest.approx(third / second, rel=0.1)


@pytest.mark.parametrize("seed", range(12))
def test_few_images_and_saturated_confidences_keep_the_budget_and_leave_no_empty_exit(seed):
    rng = np.random.default_rng(seed)
    budget = rng.uniform(FIRST_COST, 1)
    exit_logits = generate_logits(seed, rng.integers(1, 12), scale=rng.choice([0, 2, 50]))
    policy = select_exit_policy(PLAN, SIZE, exit_logits, budget)
    exits, cost = simulate_policy(policy, exit_logits)
    assert cost <= budget
    assert tuple(np.unique(exits)) == policy.exits


@pytest.mark.parametrize(("budget", "expected_exit"), [(FIRST_COST, 0), (1, 2)])
def test_an_extreme_budget_keeps_one_exit(budget, expected_exit):
    policy = select_exit_policy(PLAN, SIZE, generate_logits(0, 500), budget)
    assert policy == ExitPolicy({}, expected_exit)


def test_the_error_for_a_small_budget_names_one_that_works():
    exit_logits = generate_logits(0, 20)
    with pytest.raises(InputError, match="the cost of the first exit") as raised:
        select_exit_policy(PLAN, SIZE, exit_logits, FIRST_COST / 2)
    budget = float(re.search(r"at least ([\d.]+),", str(raised.value))[1])
    assert FIRST_COST <= budget < FIRST_COST + 0.001


@pytest.mark.parametrize("budget", [0, 1.5, float("nan")])
def test_a_budget_out_of_range_is_refused(budget):
    with pytest.raises(InputError, match="above 0 and at most 1"):
        select_exit_policy(PLAN, SIZE, generate_logits(0, 20), budget)
