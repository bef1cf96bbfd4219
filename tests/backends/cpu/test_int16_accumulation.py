"""Property tests of the weight packing for AVX2's 16-bit accumulators."""

import numpy as np
import pytest

from fcdn_edge.backends.cpu.int16_accumulation import pack_int16_runs


@pytest.mark.parametrize("seed", range(24))
def test_runs_cannot_overflow_and_preserve_every_weight(seed):
    rng = np.random.default_rng(seed)
    block_count = rng.integers(1, 4)
    group_count = rng.integers(1, 14)
    tap_count = rng.choice([1, 2, 3, 4, 9])
    max_pixel = rng.choice([127, 255])
    weight_scale = rng.choice([0, 3, 10, 30, 500])
    weights = rng.standard_t(3, (block_count, group_count, tap_count, 4, 4)) * weight_scale
    weights = (weights + rng.choice([0, -9, 9])).clip(-127, 127).astype(np.int8)
    initial_sums = rng.integers(-99_999, 99_999, (block_count, 4))
    tap_offsets = np.arange(group_count * tap_count).reshape(group_count, tap_count)

    blocks = pack_int16_runs(initial_sums, weights, tap_offsets, max_pixel)

    for words, expected_sums, expected_weights in zip(blocks, initial_sums, weights, strict=True):
        run_length, outlier_count = words[:2]
        sums = words[2:6].astype(int)
        start = 6
        runs = []
        for first_group in range(0, group_count, run_length):
            run_offsets = words[start : start + 4].view(np.int16).reshape(4, 2)
            stop = start + 4 + 4 * tap_count * min(run_length, group_count - first_group)
            run = words[start + 4 : stop].view(np.int8).reshape(-1, 4, 2, 2).astype(int)
            for products in (max_pixel * run.clip(min=0), max_pixel * run.clip(max=0)):
                for extreme in (products.sum(3), run_offsets + products.sum((0, 3))):
                    assert (extreme == extreme.astype(np.int16)).all()
            sums += run_offsets.sum(1)
            start = stop
            runs.append(run.reshape(-1, 4, 4))
        unpacked_weights = np.concatenate(runs)
        for tap_offset, output_index, word in words[start:].reshape(outlier_count, 3):
            outlier = np.frombuffer(word.tobytes(), np.int8).astype(int)
            assert max_pixel * np.abs(outlier.reshape(2, 2).sum(1)).max() < 2**15
            unpacked_weights[tap_offset, output_index] += outlier
        assert (unpacked_weights.ravel() == expected_weights.ravel()).all()
        assert (sums == expected_sums).all()
