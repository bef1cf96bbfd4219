"""Tests mapping mask pixels to labels."""

import numpy as np
import pytest

from fcdn_edge.data.masks import UNKNOWN_LABEL, map_colors_to_labels


@pytest.mark.parametrize("seed", range(5))
def test_color_mapping_matches_a_per_pixel_dictionary_lookup(seed):
    rng = np.random.default_rng(seed)
    colors = rng.choice([0, 1, 128, 255], (12, 3)).astype(np.uint8)
    label_by_color = {tuple(color): index for index, color in enumerate(colors[:8].tolist())}
    pixels = colors[rng.integers(12, size=(7, 9))].repeat(1 + seed, axis=1)
    expected = [
        [label_by_color.get(tuple(pixel), UNKNOWN_LABEL) for pixel in row]
        for row in pixels.tolist()
    ]
    assert map_colors_to_labels(pixels, label_by_color).tolist() == expected
