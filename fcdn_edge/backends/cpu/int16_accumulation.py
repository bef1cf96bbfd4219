"""Packs weights so that AVX2 can accumulate products in 16 bits and still compute exact sums.

Widening every product to 32 bits would double the number of multiply instructions. Trained weights
are mostly small, so a run of consecutive channel groups can share one widening: if the run's sum
spans at most 2^16 values over all inputs, an offset shifts that range into int16. A word is the
four int8 weights of one group, tap and output. The few words that would exceed the bound are
removed from their runs as outliers, which the kernel widens individually.
"""

from __future__ import annotations

import numpy as np

# The fraction of the 16-bit range that an average run uses. A higher value gives more outliers.
TARGET_RANGE_FRACTION = 0.6


def pack_int16_runs(
    initial_sums: np.ndarray, weights: np.ndarray, tap_offsets: np.ndarray, max_pixel: int
) -> list[np.ndarray]:
    """Pack the weights of one sum into runs whose int16 accumulators cannot overflow.

    Args:
        initial_sums: The initial value of each sum, as [block, output].
        weights: The int8 weights, as [block, group, tap, output, 4].
        tap_offsets: The byte offset of each tap's staged pixels, as [group, tap].
        max_pixel: The maximum staged pixel value. The minimum is 0.

    Returns:
        One int32 array per block. It contains the number of groups per run, the outlier count and
        the initial sums; then each run's int16 offsets and weights; then each outlier's tap offset,
        output index and weights.
    """
    block_count, group_count, tap_count, output_count, _ = weights.shape
    max_magnitude = 0xFFFF // max_pixel  # of the weights of one int16 accumulator, summed
    group_magnitude = np.abs(weights).sum(dtype=int) / (
        2 * block_count * group_count * output_count
    )
    target_magnitude = TARGET_RANGE_FRACTION * max_magnitude
    run_length = int(np.clip(target_magnitude // (group_magnitude + 1), 1, group_count))
    words_per_run = run_length * tap_count
    padding_shape = (block_count, -group_count % run_length, tap_count, output_count, 4)
    padding = np.zeros(padding_shape, np.int8)
    padded_weights = np.concatenate([weights, padding], 1)
    runs = padded_weights.reshape(block_count, -1, words_per_run, output_count, 4)

    # vpmaddubsw saturates the sum of each pair of products to int16. A word that could saturate
    # is split into two halves, which cannot, and one half becomes an outlier.
    words = runs.reshape(-1, 4)  # a view of `runs`
    can_saturate = np.abs(_sum_pairs(words)) > max_magnitude // 2
    split_indices = np.unique(np.flatnonzero(can_saturate) // 2)
    half_words = words[split_indices] // 2
    words[split_indices] -= half_words
    magnitudes = _sum_pairs(np.abs(runs))
    removed_indices = np.flatnonzero(_remove_outliers(magnitudes, max_magnitude))
    outlier_indices = np.r_[split_indices, removed_indices]
    outlier_words = np.r_[half_words, words[removed_indices]]
    words[removed_indices] = 0

    # Each offset maps the minimum of its accumulator to -0x8000.
    negative_magnitudes = (magnitudes - _sum_pairs(runs)).sum(2, dtype=np.int32) // 2
    run_offsets = (max_pixel * negative_magnitudes - 0x8000).astype(np.int16)
    initial_sums = (initial_sums - run_offsets.sum((1, 3))).astype(np.int32)
    packed_runs = np.concatenate([_view_words(run_offsets)[:, :, None], _view_words(runs)], 2)
    packed_runs = packed_runs.reshape(block_count, -1)
    packed_runs = packed_runs[:, : packed_runs.shape[1] - padding[0].size // 4]

    block_indices, run_indices, word_indices, output_indices = np.unravel_index(
        outlier_indices, runs.shape[:-1]
    )
    outlier_offsets = tap_offsets.flat[run_indices * words_per_run + word_indices]
    outliers = np.stack([outlier_offsets, output_indices, _view_words(outlier_words)], 1)
    packed_blocks = []
    for block_index in range(block_count):
        block_outliers = outliers[block_indices == block_index]
        header = (run_length, len(block_outliers))
        parts = [header, initial_sums[block_index], packed_runs[block_index]]
        packed_blocks.append(np.concatenate([*parts, block_outliers.ravel()], dtype=np.int32))
    return packed_blocks


def _sum_pairs(weights: np.ndarray) -> np.ndarray:
    """Reduce [..., 4] to int16 [..., 2]: each pair of a word's weights has its own accumulator."""
    return np.add(weights[..., ::2], weights[..., 1::2], dtype=np.int16)


def _view_words(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` in which the four bytes of the last axis are one int32."""
    return array.view(np.int32)[..., 0]


def _remove_outliers(magnitudes: np.ndarray, max_magnitude: int) -> np.ndarray:
    """Zero the largest words of `magnitudes` in place, until no run sums to over `max_magnitude`.

    `magnitudes` is [block, run, word, output, pair]. The result is the boolean mask of the zeroed
    words, as [block, run, word, output].
    """
    is_removed = np.zeros(magnitudes.shape[:-1], bool)
    run_magnitudes = magnitudes.sum(2, dtype=np.int32)
    while (can_overflow := run_magnitudes > max_magnitude).any():
        block, run, output, pair = np.nonzero(can_overflow)
        word = magnitudes[block, run, :, output, pair].argmax(1)
        is_removed[block, run, word, output] = True
        magnitudes[block, run, word, output] = 0
        run_magnitudes[block, run, output] = magnitudes[block, run, :, output].sum(1)
    return is_removed
