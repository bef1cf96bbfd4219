"""Validation of quantized plans."""

from dataclasses import replace

import numpy as np
import pytest

from fcdn_edge import InputError
from fcdn_edge.ir.plan import Step
from fcdn_edge.ir.validation import MAX_STEPS, check_integer_plan, check_integer_steps
from fcdn_edge.model.layers import IMAGE_SPAN, LOGITS_LEVEL, Span

CLASS_COUNT = 3


def build_step(name, source, target, kernel_size):
    return Step(
        name,
        source,
        target,
        weight=np.ones((target.channels, source.channels, kernel_size, kernel_size), np.int8),
        bias=np.zeros(target.channels, np.int32),
        scale=np.ones(source.channels, np.float32),
        shift=np.zeros(source.channels, np.float32),
        weight_scale=np.ones(target.channels, np.float32),
    )


STEM = build_step("stem", IMAGE_SPAN, Span(0, 0, 4), 3)
DENSE = build_step("dense", Span(0, 0, 4), Span(0, 4, 8), 3)
HEAD = build_step("head", Span(0, 0, 8), Span(LOGITS_LEVEL, 0, CLASS_COUNT), 1)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"target": Span(6, 4, 8)}, "target.level must be from 0 to 5, got 6"),
        ({"source": Span(0, -4, 0)}, "source must have 0 <= start < stop"),
        ({"target": Span(0, 5, 9)}, "multiples of 4"),
        ({"target": HEAD.target}, "only the last step"),
        ({"bias": np.zeros(4, np.float32)}, "bias must be int32"),
        ({"shift": None}, "shift must be float32"),
        ({"scale": np.full(4, np.nan, np.float32)}, "scale must be finite"),
        ({"resample": "up", "accumulate": True}, "resample must be none, got up"),
        ({"resample": "pool"}, "must change the level by 1, got 0"),
        ({"resample": "pool", "target": Span(1, 0, 4)}, "kernel size must be 1, got 3"),
        ({"source": Span(0, 8, 12)}, "no earlier step writes"),
        ({"accumulate": True}, "must be written before"),
        ({"target": STEM.target}, "an earlier step writes"),
        ({"target": STEM.target, "accumulate": True}, "overlaps"),
        ({"weight": np.full((4, 4, 3, 3), -128, np.int8)}, "-127 to 127, got -128"),
        ({"weight_scale": np.zeros(4, np.float32)}, "weight_scale must be positive"),
        ({"scale": np.full(4, -2, np.float32)}, "scale must be at most 1"),
        ({"shift": np.full(4, 513, np.float32)}, "shift must be at most 512"),
    ],
)
def test_error_names_step_and_violated_rule(overrides, message):
    with pytest.raises(InputError, match=f"step 'dense' .*{message}"):
        check_integer_plan((STEM, replace(DENSE, **overrides), HEAD), CLASS_COUNT)


def test_plan_must_end_in_logits_of_every_class():
    check_integer_plan((STEM, DENSE, HEAD), CLASS_COUNT)
    check_integer_steps((STEM, DENSE), CLASS_COUNT)
    with pytest.raises(InputError, match="does not end"):
        check_integer_plan((STEM, DENSE), CLASS_COUNT)
    with pytest.raises(InputError, match="must be 4 logits"):
        check_integer_plan((STEM, DENSE, HEAD), CLASS_COUNT + 1)


def test_step_count_is_limited():
    with pytest.raises(InputError, match=f"at most {MAX_STEPS} steps"):
        check_integer_plan((STEM,) * (MAX_STEPS + 1), CLASS_COUNT)
