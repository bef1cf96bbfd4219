"""The validation of a classifier's plan, and the selection of its exits."""

from dataclasses import replace

import numpy as np
import pytest

from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import find_exits, list_exit_thresholds, select_exits
from fcdn_edge.ir.validation import check_integer_plan
from fcdn_edge.model.layers import VECTOR_LEVEL, Span
from tests.helpers import build_integer_plan, generate_random_classifier


@pytest.fixture(scope="module")
def plans():
    """An ImageNet DenseNet and a Multi-Scale DenseNet."""
    return [build_integer_plan(*generate_random_classifier(seed)) for seed in (1, 2)]


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("stem", lambda step: {"operator": "max_pool"}, "weight must be"),
        ("stem_pool", lambda step: {"target": step.target._replace(level=3)}, "cannot read"),
        ("stem_pool", lambda step: {"accumulate": True}, "of max_pool must be"),
        ("stem_pool", lambda step: {"scale": None, "shift": None}, "of max_pool must be"),
        ("stem_pool", lambda step: {"weight": np.tile(step.weight, (3, 3))}, "of max_pool must be"),
        ("stem_pool", lambda step: {"exit_threshold": 0.5}, "in a linear step"),
        ("head_pool", lambda step: {"target": step.target._replace(level=0)}, "cannot read"),
        ("head", lambda step: {"operator": "convolution"}, "source.level must be"),
        ("head", lambda step: {"exit_threshold": 0.5}, "last step of the plan cannot"),
        (
            "head",
            lambda step: {"source": Span(VECTOR_LEVEL, 4, step.source.stop + 4)},
            "no earlier step",
        ),
        ("exit0", lambda step: {"exit_threshold": float("nan")}, "from 0 to 1"),
        ("exit0", lambda step: {"exit_threshold": None}, "only the last step"),
    ],
)
def test_a_malformed_operator_is_refused(plans, name, change, message):
    plan = plans[name == "exit0"]
    class_count = plan[-1].target.channels
    check_integer_plan(plan, class_count)
    changed = tuple(replace(step, **change(step)) if step.name == name else step for step in plan)
    with pytest.raises(InputError, match=message):
        check_integer_plan(changed, class_count)


def test_selecting_exits_removes_the_steps_of_the_others(plans):
    plan = select_exits(plans[1], {0: 0.75})
    assert [plan[index].name for index in find_exits(plan)] == ["exit0", "exit2"]
    assert list_exit_thresholds(plan) == (0.75,)
    assert not any(step.name.startswith("exit1") for step in plan)
    check_integer_plan(plan, plan[-1].target.channels)
