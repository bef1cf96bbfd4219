"""Tests GPTQ rounding against its definition as a sequence of least-squares problems."""

import numpy as np
import pytest

from fcdn_edge.calib.rounding import DAMPING, _round_with_gptq


@pytest.mark.parametrize("seed", range(5))
def test_later_columns_minimize_the_output_error_of_the_rounded_ones(seed):
    rng = np.random.default_rng(seed)
    weight = rng.uniform(-130, 130, (6, 9))
    covariance = np.cov(rng.normal(size=(9, 50)).cumsum(0))
    hessian = covariance + DAMPING * covariance.diagonal().mean() * np.eye(9)
    expected = np.zeros_like(weight)
    for index in range(9):
        errors = (weight - expected)[:, :index]
        offsets = np.linalg.solve(hessian[index:, index:], hessian[index:, :index] @ errors.T)
        expected[:, index] = np.rint(weight[:, index] + offsets[0]).clip(-127, 127)
    assert np.array_equal(_round_with_gptq(weight, covariance), expected)
