"""Tests a classifier's preprocessing against Pillow's resizing of the whole image."""

import cv2
import numpy as np
import pytest
from PIL import Image

from fcdn_edge.resizing import prepare_classifier_input
from fcdn_edge.types import Size


def generate_image(width, height):
    """Return smooth shapes with pixel noise, which aliases in a resize without antialiasing."""
    rng = np.random.default_rng(width)
    shapes = cv2.resize(rng.integers(0, 200, (30, 40, 3), np.uint8), (width, height))
    return shapes + rng.integers(0, 56, shapes.shape, np.uint8)


# Each scaled size and offset is what timm's evaluation transform computes.
@pytest.mark.parametrize(
    "image_size, size, crop_fraction, scaled_size, offset, tolerance",
    [
        ((500, 375), (224, 224), 0.875, (341, 256), (58, 16), 1),
        ((333, 500), (224, 224), 0.875, (256, 384), (16, 80), 1),
        ((20, 27), (64, 64), 0.95, (67, 90), (2, 13), 1),
        ((101, 90), (64, 32), 1.0, (64, 57), (0, 12), 1),
        ((1, 1), (32, 32), 0.875, (36, 36), (2, 2), 0),
        ((32, 32), (32, 32), None, (32, 32), (0, 0), 0),
        ((100, 45), (32, 40), None, (32, 40), (0, 0), 0),
        ((1920, 1080), (224, 224), 0.875, (455, 256), (116, 16), 6),
        ((1001, 563), (32, 32), None, (32, 32), (0, 0), 10),
    ],
)
def test_classifier_input_equals_pillows_resize_and_crop(
    image_size, size, crop_fraction, scaled_size, offset, tolerance
):
    image = generate_image(*image_size)
    scaled = Image.fromarray(image).resize(scaled_size, Image.Resampling.BICUBIC)
    expected = np.array(scaled, int)[offset[1] :, offset[0] :][: size[1], : size[0]]
    bgr_view = image[..., ::-1].copy()[..., ::-1]
    for pixels in (image, bgr_view):
        result = prepare_classifier_input(pixels, Size(*size), crop_fraction)
        assert result.flags.c_contiguous and result.dtype == np.uint8
        assert abs(result - expected).max() <= tolerance
        assert abs(result - expected).mean() <= tolerance / 5


def test_the_crop_follows_the_pixel_aspect_ratio():
    image = generate_image(100, 120)
    scaled = Image.fromarray(image).resize((60, 36), Image.Resampling.BICUBIC)
    expected = np.array(scaled, int)[2:34, 14:46]
    assert abs(prepare_classifier_input(image, Size(32, 32), 0.875, 2) - expected).max() <= 1
