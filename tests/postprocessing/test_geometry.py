"""Polygons and free space, against per-pixel references."""

import numpy as np
import pytest

from fcdn_edge import InputError, extract_polygons, find_free_space


def generate_mask(seed):
    """Return a random mask with diagonal contacts, ignored pixels and unevenly repeated lines."""
    rng = np.random.default_rng(seed)
    mask = rng.choice(np.uint8([0, 1, 254, 255]), rng.integers(1, 12, 2), p=[0.65, 0.15, 0.1, 0.1])
    for axis in (0, 1):
        mask = mask.repeat(rng.integers(1, 4, mask.shape[axis]), axis)
    return mask


def fill_ring(ring, shape):
    """Return the pixels whose centers are inside the axis-aligned `ring`, by the even-odd rule."""
    is_inside = np.zeros(shape, bool)
    for (x0, y0), (x1, y1) in zip(ring, np.roll(ring, 1, axis=0), strict=True):
        assert (x0 == x1) != (y0 == y1)
        is_inside[min(y0, y1) : max(y0, y1), x0:] ^= True
    return is_inside


@pytest.mark.parametrize("seed", range(40))
def test_simple_polygons_cover_each_pixel_exactly_once(seed):
    mask = generate_mask(seed)
    actual = np.full_like(mask, 255)
    for polygon in extract_polygons(mask, min_area=0):
        is_inside = fill_ring(polygon.exterior, mask.shape)
        for hole in polygon.holes:
            is_inside &= ~fill_ring(hole, mask.shape)
        for ring in (polygon.exterior, *polygon.holes):
            assert len(np.unique(ring, axis=0)) == len(ring)
        assert polygon.area == is_inside.sum()
        assert (actual[is_inside] == 255).all()
        actual[is_inside] = polygon.class_index
    assert np.array_equal(actual, mask)


def test_min_area_omits_smaller_regions_and_fills_smaller_holes():
    mask = np.zeros((20, 30), np.uint8)
    mask[2:6, 2:6] = 1
    mask[10:13, 10:15] = 1
    mask[2:8, 20] = mask[7, 20:26] = 1  # 11 pixels in a bounding box of 36
    background, square = extract_polygons(mask, min_area=16)
    assert (background.class_index, background.area, len(background.holes)) == (0, 600 - 16, 1)
    assert sorted(square.exterior.tolist()) == [[2, 2], [2, 6], [6, 2], [6, 6]]


@pytest.mark.parametrize("seed", range(40))
def test_free_space_matches_a_scan_of_each_column(seed):
    mask = generate_mask(seed)
    expected = []
    for column in mask.T:
        y = len(column)
        while y and column[y - 1] == 255:
            y -= 1
        start_y = y
        while y and column[y - 1] in (0, 254):
            y -= 1
        expected.append(y if y < start_y else -1)
    assert find_free_space(mask, [0, 254]).tolist() == expected


def test_invalid_arguments_are_rejected():
    for mask in (np.zeros((4, 4)), np.zeros((4, 4, 3), np.uint8), np.zeros((0, 4), np.uint8)):
        with pytest.raises(InputError, match="mask must be"):
            extract_polygons(mask)
    with pytest.raises(InputError, match="min_area"):
        extract_polygons(np.zeros((4, 4), np.uint8), -1)


def test_mask_without_a_large_enough_region_has_no_polygons():
    assert extract_polygons(np.full((3, 3), 255, np.uint8), min_area=0) == []
    assert extract_polygons(np.zeros((3, 3), np.uint8), min_area=10) == []
