"""Generates the textures of the objects in the synthetic street.

Each `draw_*` function takes a random generator and the object's width and height in meters, and
returns a uint8 RGBA texture [height, width, 4] that is transparent outside the object.
"""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

WALL_COLORS = ((150, 96, 74), (176, 150, 116), (196, 186, 166), (128, 84, 70), (168, 160, 150))
CAR_COLORS = ((150, 24, 28), (32, 48, 110), (170, 174, 180), (36, 38, 42), (210, 212, 214))


def generate_noise(rng: Generator, width: int, height: int, *cell_sizes: float) -> np.ndarray:
    """Return float32 value noise [height, width] with a standard deviation of roughly 1.

    The noise has one octave for each of `cell_sizes`, which are feature sizes in pixels.
    """
    octaves = []
    for cell_size in cell_sizes:
        grid_shape = (int(height / cell_size) + 2, int(width / cell_size) + 2)
        octaves.append(cv2.resize(rng.standard_normal(grid_shape, np.float32), (width, height)))
    return np.sum(octaves, axis=0) / np.float32(len(cell_sizes) ** 0.5)


class Canvas:
    """An RGBA texture of `width` x `height` meters, which is initially transparent.

    Coordinates are fractions of the width and height, from the top left corner. Colors are RGB.
    """

    def __init__(self, width: float, height: float, pixels_per_meter: int) -> None:
        self.size = np.array([round(width * pixels_per_meter), round(height * pixels_per_meter)])
        self.pixels = np.zeros((self.size[1], self.size[0], 4), np.uint8)

    def fill_polygon(self, color: Any, *vertices: tuple[float, float]) -> None:
        """Fill the polygon whose `vertices` are (x, y) pairs with opaque `color`."""
        pixel_vertices = np.rint(np.array(vertices) * self.size).astype(np.int32)
        cv2.fillPoly(self.pixels, [pixel_vertices], (*map(float, color), 255))

    def fill_rectangle(
        self, color: Any, left: float, top: float, right: float, bottom: float
    ) -> None:
        """Fill the axis-aligned rectangle that has the given edges with opaque `color`."""
        self.fill_polygon(color, (left, top), (right, top), (right, bottom), (left, bottom))

    def fill_ellipse(
        self, color: Any, x: float, y: float, x_radius: float, y_radius: float
    ) -> None:
        """Fill the axis-aligned ellipse that is centered at (`x`, `y`) with opaque `color`."""
        angles = np.linspace(0, 2 * np.pi, 20)
        vertices = zip(x + x_radius * np.cos(angles), y + y_radius * np.sin(angles), strict=True)
        self.fill_polygon(color, *vertices)

    def apply_shading(
        self, rng: Generator, noise_scale: float, top_gain: float = 1.1, bottom_gain: float = 0.8
    ) -> np.ndarray:
        """Multiply the colors by a gain, in place, and return the RGBA pixels.

        The gain is a vertical gradient from `top_gain` to `bottom_gain`, plus noise multiplied by
        `noise_scale`.
        """
        gradient = np.linspace(top_gain, bottom_gain, self.size[1])[:, None]
        gain = gradient + noise_scale * generate_noise(rng, *self.size, 2, 5, 30)
        self.pixels[..., :3] = (self.pixels[..., :3] * gain[..., None]).clip(0, 255)
        return self.pixels


def draw_facade(rng: Generator, width: float, height: float) -> np.ndarray:
    """Return the texture of a brick facade with windows, which are larger on the ground floor."""
    canvas = Canvas(width, height, 32)
    wall_color = np.array(WALL_COLORS[rng.integers(len(WALL_COLORS))])
    canvas.fill_rectangle(wall_color, 0, 0, 1, 1)
    canvas.pixels[::5, :, :3] = wall_color * 0.82
    canvas.fill_rectangle((70, 68, 72), 0, 0, 1, 0.06)
    floor_count = round(height / 3)
    column_count = max(2, round(width / 2.4))
    for floor in range(floor_count):
        floor_bottom = (floor + 1) / floor_count
        canvas.fill_rectangle(wall_color * 1.15, 0, floor_bottom - 0.012, 1, floor_bottom)
        is_ground_floor = floor == floor_count - 1
        top = (floor + 0.28) / floor_count
        bottom = (floor + 0.8 + 0.1 * is_ground_floor) / floor_count
        for column in range(column_count):
            left = (column + 0.28 - 0.16 * is_ground_floor) / column_count
            right = (column + 0.72 + 0.16 * is_ground_floor) / column_count
            canvas.fill_rectangle((215, 212, 204), left, top, right, bottom)
            for pane_left in np.linspace(left, right, 3)[:2]:
                for pane_top in np.linspace(top, bottom, 3)[:2]:
                    canvas.fill_rectangle(
                        np.array([36, 42, 50]) * rng.uniform(0.5, 2),
                        pane_left + 0.06 / width,
                        pane_top + 0.06 / height,
                        pane_left + (right - left) / 2 - 0.05 / width,
                        pane_top + (bottom - top) / 2 - 0.05 / height,
                    )
    canvas.fill_rectangle((40, 40, 42), 0, 0, 0.1 / width, 1)
    return canvas.apply_shading(rng, 0.06, 1.05, 0.7)


def draw_tree(rng: Generator, width: float, height: float) -> np.ndarray:
    """Return the texture of a tree with an irregular elliptical crown."""
    canvas = Canvas(width, height, 40)
    canvas.fill_polygon((52, 44, 36), (0.485, 0.4), (0.515, 0.4), (0.53, 1), (0.47, 1))
    is_trunk = canvas.pixels[..., 3] > 0
    x, y = np.meshgrid(*(np.linspace(0, 1, side) for side in canvas.size))
    radius = np.hypot((x - 0.5) / 0.42, (y - 0.43) / 0.37)
    is_crown = 1 - radius + 0.17 * generate_noise(rng, *canvas.size, 3, 8, 30) > 0
    leaf_color = np.array([rng.uniform(58, 82), rng.uniform(78, 94), rng.uniform(44, 56)])
    canvas.pixels[is_crown] = (*leaf_color, 255)
    rgb = canvas.pixels[..., :3]
    rgb[~is_crown & ~is_trunk] = leaf_color
    gain = 1 + 0.3 * generate_noise(rng, *canvas.size, 3, 9)
    rgb[:] = (rgb * gain[..., None]).clip(0, 255)
    return canvas.apply_shading(rng, 0.2, 1.25, 0.55)


def draw_car(rng: Generator, width: float, height: float) -> np.ndarray:
    """Return the texture of a car's rear view."""
    canvas = Canvas(width, height, 110)
    body_color = np.array(CAR_COLORS[rng.integers(len(CAR_COLORS))])
    roof = ((0.24, 0.02), (0.5, 0), (0.76, 0.02))
    cabin = (*roof, (0.82, 0.07), (0.91, 0.36), (0.09, 0.36), (0.18, 0.07))
    body = ((0.09, 0.36), (0.91, 0.36), (0.96, 0.5), (0.96, 0.8), (0.04, 0.8), (0.04, 0.5))
    canvas.fill_rectangle((10, 10, 12), 0.1, 0.7, 0.9, 0.94)
    canvas.fill_polygon(body_color, *cabin)
    canvas.fill_polygon(body_color * 0.85, *body)
    canvas.fill_polygon((26, 32, 40), (0.23, 0.08), (0.77, 0.08), (0.84, 0.34), (0.16, 0.34))
    canvas.fill_polygon((96, 110, 124), (0.24, 0.09), (0.76, 0.09), (0.78, 0.16), (0.22, 0.19))
    canvas.fill_rectangle(np.minimum(body_color + 60, 255), 0.12, 0.37, 0.88, 0.39)
    canvas.fill_rectangle(body_color * 0.4, 0.04, 0.65, 0.96, 0.67)
    canvas.fill_rectangle((28, 28, 30), 0.05, 0.76, 0.95, 0.83)
    for side in (0, 1):
        canvas.fill_ellipse((12, 12, 14), abs(side - 0.14), 0.87, 0.075, 0.13)  # wheel
        canvas.fill_ellipse((176, 30, 26), abs(side - 0.14), 0.48, 0.08, 0.06)  # tail light
        canvas.fill_ellipse(body_color * 0.6, abs(side - 0.05), 0.32, 0.05, 0.035)  # mirror
    canvas.fill_rectangle((214, 190, 60), 0.36, 0.53, 0.64, 0.61)  # license plate
    for letter_left in np.linspace(0.385, 0.6, 7):
        canvas.fill_rectangle((30, 28, 20), letter_left, 0.55, letter_left + 0.012, 0.59)
    return canvas.apply_shading(rng, 0.05, 1.15, 0.75)


def draw_pole(rng: Generator, width: float, height: float) -> np.ndarray:
    """Return the texture of a tapered lamp post."""
    canvas = Canvas(width, height, 60)
    canvas.fill_polygon((66, 68, 70), (0.3, 0), (0.7, 0), (0.85, 1), (0.15, 1))
    return canvas.apply_shading(rng, 0.05)


def draw_sign(rng: Generator, width: float, height: float) -> np.ndarray:
    """Return the texture of a round road sign with a red border."""
    canvas = Canvas(width, height, 80)
    canvas.fill_ellipse((190, 36, 36), 0.5, 0.5, 0.49, 0.49)
    canvas.fill_ellipse((230, 230, 226), 0.5, 0.5, 0.35, 0.35)
    canvas.fill_rectangle((24, 24, 24), 0.33, 0.4, 0.67, 0.6)
    return canvas.apply_shading(rng, 0.03)


def draw_pedestrian(rng: Generator, width: float, height: float) -> np.ndarray:
    """Return the texture of a standing person in a dark coat."""
    canvas = Canvas(width, height, 80)
    coat_color = rng.uniform(20, 80, 3)
    leg = ((0.22, 0.5), (0.5, 0.5), (0.4, 1), (0.22, 1))
    for side in (0, 1):
        canvas.fill_polygon((30, 34, 48), *((abs(side - x), y) for x, y in leg))
    canvas.fill_polygon(coat_color, (0.2, 0.16), (0.8, 0.16), (0.95, 0.52), (0.05, 0.52))
    canvas.fill_ellipse((176, 134, 112), 0.5, 0.085, 0.16, 0.07)  # face
    canvas.fill_ellipse((44, 32, 26), 0.5, 0.045, 0.16, 0.04)  # hair
    return canvas.apply_shading(rng, 0.15)
