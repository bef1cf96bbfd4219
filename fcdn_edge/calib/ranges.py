"""Methods that select each channel's quantization range from its extremes and sampled values."""

from __future__ import annotations

from typing import Literal, get_args

import numpy as np

RangeMethod = Literal["minmax", "percentile", "mse", "entropy"]
RANGE_METHODS: tuple[RangeMethod, ...] = get_args(RangeMethod)
DEFAULT_RANGE_METHOD: RangeMethod = "minmax"

PERCENTILE = 99.99
# The candidate ranges, as fractions of the distance from the median to each extreme.
_CANDIDATE_FRACTIONS = np.linspace(1, 0.25, 13)
_FINE_BIN_COUNT = 1024
_COARSE_BIN_COUNT = 128


def calculate_range(method: RangeMethod, extremes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the lower and upper bounds [2, channels] of each channel's quantization range.

    Args:
        method: "minmax" returns `extremes`, and "percentile" clips both tails at `PERCENTILE`.
            "mse" and "entropy" minimize the squared error and the KL divergence, respectively.
        extremes: The exact minimum and maximum [2, channels].
        values: A sample of each channel's values [channels, sample_count].
    """
    if method == "minmax":
        return extremes
    if method == "percentile":
        return np.percentile(values, [100 - PERCENTILE, PERCENTILE], axis=1).astype(np.float32)
    median = np.median(values, axis=1)
    offsets = _CANDIDATE_FRACTIONS[:, None, None] * (extremes - median)
    candidates = (median + offsets).astype(np.float32)
    compute_cost = _compute_squared_error if method == "mse" else _compute_kl_divergence
    costs = [compute_cost(values, low[:, None], high[:, None]) for low, high in candidates]
    best_indices = np.argmin(costs, axis=0)
    return candidates[best_indices, :, np.arange(len(best_indices))].T


def _compute_squared_error(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return each channel's mean squared error from clipping and from uniform 8-bit rounding."""
    clipping_error = np.square(values - values.clip(low, high)).mean(1)
    rounding_error = np.square((high - low)[:, 0] / 255) / 12
    return clipping_error + rounding_error


def _compute_kl_divergence(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return each channel's KL(p || q) for the range from `low` to `high`, each [channels, 1].

    p is a fine histogram of the clipped values. q is a coarse histogram of the values in range,
    with each count distributed evenly over the fine bins that p occupies.
    """
    channel_count, sample_count = values.shape
    normalized = (values - low) / np.maximum(high - low, 1e-20)
    channel_offsets = _FINE_BIN_COUNT * np.arange(channel_count)[:, None]
    bin_indices = (normalized.clip(0, 1) * (_FINE_BIN_COUNT - 1)).astype(np.int32) + channel_offsets

    def count_bins(indices: np.ndarray) -> np.ndarray:
        counts = np.bincount(indices, minlength=channel_count * _FINE_BIN_COUNT)
        return counts.reshape(channel_count, _COARSE_BIN_COUNT, -1)

    def normalize_counts(counts: np.ndarray) -> np.ndarray:
        return counts / np.maximum(counts.sum((1, 2), keepdims=True), 1) + 1e-9

    fine_counts = count_bins(bin_indices.ravel())
    in_range_counts = count_bins(bin_indices[(normalized >= 0) & (normalized <= 1)])
    occupied = fine_counts > 0
    occupied_per_coarse_bin = np.maximum(occupied.sum(2, keepdims=True), 1)
    coarse_counts = occupied * in_range_counts.sum(2, keepdims=True) / occupied_per_coarse_bin
    p = normalize_counts(fine_counts)
    q = normalize_counts(coarse_counts)
    # Sampling noise alone adds this much divergence, which would favor ranges that fill few bins.
    sampling_bias = (occupied.sum((1, 2)) - occupied.any(2).sum(1)) / (2 * sample_count)
    return (p * np.log(p / q)).sum((1, 2)) - sampling_bias
