"""Classifiers on the cpu backend, against the plan's definition in NumPy."""

import numpy as np
import pytest

from fcdn_edge.backends.cpu import backend as cpu_backend
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.backends.cpu.isa import list_supported_isas
from fcdn_edge.ir.exits import compute_confidence, select_exits, split_stages
from fcdn_edge.types import Size
from tests.helpers import build_integer_plan, generate_random_classifier, iterate_logits_with_numpy


def assert_logits_equal(actual, expected):
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(9))
def test_logits_equal_reference_on_every_supported_isa(seed):
    weights, frame = generate_random_classifier(seed)
    plan = select_exits(build_integer_plan(weights, frame // 2 + 64), {})
    (expected,) = iterate_logits_with_numpy(plan, frame)
    for isa in list_supported_isas():
        backend = CpuBackend(plan, Size.from_image(frame), isa=isa)
        backend.infer(255 - frame)  # stale buffer contents must not affect the next frame
        outputs = backend.infer(frame)
        assert list(outputs) == ["logits"]
        assert_logits_equal(outputs["logits"], expected)


@pytest.mark.parametrize("expected_exit", range(3))
def test_no_step_runs_after_the_exit_that_is_taken(monkeypatch, expected_exit):
    monkeypatch.setattr(cpu_backend, "count_usable_cores", lambda: 3)
    weights, frame = generate_random_classifier(2)
    plan = build_integer_plan(weights, frame)
    exit_logits = list(iterate_logits_with_numpy(plan, frame))
    thresholds = {
        index: compute_confidence(logits.ravel()) + (1e-4 if index < expected_exit else -1e-4)
        for index, logits in enumerate(exit_logits[:-1])
    }
    plan = select_exits(plan, thresholds)
    backend = CpuBackend(plan, Size.from_image(frame))
    for _ in range(20):
        outputs = backend.infer(frame)
        assert outputs["exit"] == expected_exit
        assert_logits_equal(outputs["logits"], exit_logits[expected_exit])
    (workspace,) = backend._idle_workspaces
    for index, stage in enumerate(split_stages(plan)):
        for level, start, stop in (step.target for step in stage[:-1]):
            is_written = workspace.levels[level][:, :, start // 4 : stop // 4].any()
            assert is_written == (index <= expected_exit)
