"""The interface between a frame and its pixels."""

from fractions import Fraction

import numpy as np

from fcdn_edge.types import Size
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.pixels import PixelBuffer


class FakeDevicePixelBuffer(PixelBuffer):
    """A rotated buffer that is neither an array nor a PyAV frame, and counts its conversions."""

    size = Size(48, 64)
    is_transposed = True
    conversion_count = 0

    def to_rgb(self):
        self.conversion_count += 1
        return np.zeros((64, 48, 3), np.uint8)


def test_a_custom_pixel_buffer_is_converted_only_on_request():
    pixels = FakeDevicePixelBuffer()
    frame = Frame(pixels, 0, 1, pixel_aspect_ratio=Fraction(4, 3))
    assert frame.get_geometry() == (Size(48, 64), Fraction(3, 4))
    assert pixels.conversion_count == 0
    assert frame.to_rgb().shape == (64, 48, 3)
    assert pixels.conversion_count == 1


def test_an_array_is_wrapped_without_a_copy():
    image = np.zeros((48, 64, 3), np.uint8)
    frame = Frame(image, 0, 1, pixel_aspect_ratio=Fraction(4, 3))
    assert frame.get_geometry() == (Size(64, 48), Fraction(4, 3))
    assert frame.to_rgb() is image
