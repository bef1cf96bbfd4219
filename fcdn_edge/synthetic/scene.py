"""Renders a procedurally generated street with exact labels, for the demo and for tests.

World coordinates are in meters, with x to the right of the camera and z ahead of its initial
position. The camera drives on the left, as in CamVid. A seed's pixels depend on the order in which
random numbers are drawn.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from fcdn_edge.resizing import resize_frame
from fcdn_edge.synthetic import sprites
from fcdn_edge.types import CAMVID_CLASSES, Size

CLASS_INDICES = {name: index for index, name in enumerate(CAMVID_CLASSES.names)}
CAMERA_HEIGHT = 1.35
CAMERA_SPEED = 8.0  # meters per second
NEAR_PLANE = 1.5
HORIZON_FRACTION = 0.54  # of the frame's height, from the top
STREET_LENGTH = 130.0
CURB_X = (-3.2, 5.4)  # left, right
WALL_X = (-6.4, 8.6)
GROUND_PIXELS_PER_METER = 24
GROUND_HALF_WIDTH = 12
GROUND_LENGTH = 18
FRAMES_PER_SCENE = 8


class Billboard(NamedTuple):
    """A vertical textured rectangle.

    Attributes:
        texture: uint8 RGBA [height, width, 4].
        label: The class index of the texture's opaque pixels.
        start: The (x, z) position of the texture's left edge at time 0.
        end: The (x, z) position of its right edge at time 0.
        top: The height of its top edge above the ground.
        bottom: The height of its bottom edge above the ground.
        speed: Its speed along z, in meters per second.
    """

    texture: np.ndarray
    label: int
    start: tuple[float, float]
    end: tuple[float, float]
    top: float
    bottom: float = 0.0
    speed: float = 0.0


class StreetScene:
    """A random street with CamVid's classes, which is determined by `seed`."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._billboards: list[Billboard] = []
        for curb_x, wall_x in zip(CURB_X, WALL_X, strict=True):
            self._add_buildings_and_trees(wall_x)
            self._add_sidewalk_objects(curb_x, wall_x)
        self._add_cars()
        self._add_background_trees()
        self._ground_texture, self._ground_labels = self._generate_ground()

    def render(
        self, seconds: float, size: Size, caption: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Render the camera's view.

        Args:
            seconds: The time since the camera started to move. The street lasts for about 10.
            size: The size of the frame.
            caption: Whether to write "SYNTHETIC" in the frame's bottom right corner.

        Returns:
            The RGB frame [height, width, 3] and its class indices [height, width], both uint8.
        """
        width, height = size
        camera_z = CAMERA_SPEED * seconds
        focal_length = 0.95 * width
        horizon_row = int(HORIZON_FRACTION * height)
        image = np.empty((height, width, 3), np.uint8)
        labels = np.full((height, width), CLASS_INDICES["Sky"], np.uint8)
        image[:horizon_row] = np.linspace((196, 218, 244), (244, 247, 250), horizon_row)[:, None]
        self._draw_ground(camera_z, focal_length, image[horizon_row:], labels[horizon_row:])
        back_to_front = sorted(
            self._billboards, key=lambda billboard: -(billboard.end[1] + billboard.speed * seconds)
        )
        for billboard in back_to_front:
            z_offset = camera_z - billboard.speed * seconds
            _draw_billboard(billboard, z_offset, focal_length, horizon_row, image, labels)
        cv2.GaussianBlur(image, (3, 3), 0.55, dst=image)
        if caption:
            origin = (width - 110, height - 10)
            font = cv2.FONT_HERSHEY_SIMPLEX
            cv2.putText(image, "SYNTHETIC", origin, font, 0.55, (255, 255, 255), 1, cv2.LINE_AA)
        return image, labels

    def _add_billboard(
        self,
        texture: np.ndarray,
        class_name: str,
        x: float,
        z: float,
        width: float,
        top: float,
        bottom: float = 0.0,
        speed: float = 0.0,
    ) -> None:
        """Add a billboard that faces the camera and is centered at (`x`, `z`)."""
        label = CLASS_INDICES[class_name]
        start = (x - width / 2, z)
        end = (x + width / 2, z)
        self._billboards.append(Billboard(texture, label, start, end, top, bottom, speed))

    def _add_buildings_and_trees(self, wall_x: float) -> None:
        rng = self._rng
        z = 0.0
        has_trees = wall_x > 0
        while z < STREET_LENGTH - 10:
            length = rng.uniform(11, 18)
            height = rng.uniform(7, 11)
            if has_trees:
                self._add_tree_row(wall_x, z, length)
            else:
                self._add_building(wall_x, z, length, height)
            z += length
            has_trees = rng.random() < (0.6 if wall_x > 0 else 0.25)

    def _add_tree_row(self, wall_x: float, start_z: float, length: float) -> None:
        rng = self._rng
        outward = np.sign(wall_x)
        for z in start_z + np.arange(3, length, 4.0):
            tree = sprites.draw_tree(rng, 6, 8)
            self._add_billboard(tree, "Tree", wall_x + outward, z, 6.5, rng.uniform(7, 9))
            bush = sprites.draw_tree(rng, 4, 4)
            self._add_billboard(bush, "Tree", wall_x + 2 * outward, z + 1, 5, 3.5, bottom=-1.5)

    def _add_building(self, wall_x: float, z: float, length: float, height: float) -> None:
        front = sprites.draw_facade(self._rng, length, height)
        self._billboards.append(
            Billboard(front, CLASS_INDICES["Building"], (wall_x, z), (wall_x, z + length), height)
        )
        side = sprites.draw_facade(self._rng, 10, height)
        side_x = wall_x + 5 * np.sign(wall_x)
        self._add_billboard(side, "Building", side_x, z + length / 100, 10, height)

    def _add_sidewalk_objects(self, curb_x: float, wall_x: float) -> None:
        rng = self._rng
        pole_x = curb_x + 0.5 * np.sign(curb_x)
        center_x = (curb_x + wall_x) / 2
        for pole_z in np.arange(rng.uniform(10, 25), STREET_LENGTH, 27):
            pole = sprites.draw_pole(rng, 0.2, 6)
            self._add_billboard(pole, "Pole", pole_x, pole_z, 0.2, 6)
            sign = sprites.draw_sign(rng, 0.7, 0.7)
            self._add_billboard(sign, "Sign", pole_x, pole_z - 0.1, 0.7, 3.1, bottom=2.4)
            pedestrian_z = pole_z + rng.uniform(3, 20)
            pedestrian = sprites.draw_pedestrian(rng, 0.6, 1.75)
            self._add_billboard(pedestrian, "Pedestrian", center_x, pedestrian_z, 0.6, 1.75)

    def _add_cars(self) -> None:
        rng = self._rng
        for x, z in ((-0.3, rng.uniform(8, 12)), (3.1, rng.uniform(11, 18))):
            speed = CAMERA_SPEED + rng.uniform(-0.3, 0.6)
            self._add_billboard(sprites.draw_car(rng, 1.9, 1.5), "Car", x, z, 1.9, 1.5, speed=speed)

    def _add_background_trees(self) -> None:
        for x in range(-16, 20, 6):
            tree = sprites.draw_tree(self._rng, 6, 7)
            z = STREET_LENGTH - self._rng.uniform(0, 9)
            self._add_billboard(tree, "Tree", x, z, 13, 12, bottom=-3)

    def _generate_ground(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the RGB texture and the labels of a top view of the ground, which tiles in z."""
        column_count = 2 * GROUND_HALF_WIDTH * GROUND_PIXELS_PER_METER
        row_count = GROUND_LENGTH * GROUND_PIXELS_PER_METER
        x, z = np.meshgrid(
            np.arange(column_count) / GROUND_PIXELS_PER_METER - GROUND_HALF_WIDTH,
            np.arange(row_count) / GROUND_PIXELS_PER_METER,
        )
        curb_distance = np.maximum(CURB_X[0] - x, x - CURB_X[1])  # negative on the road
        is_sidewalk = curb_distance > 0
        is_paving_joint = is_sidewalk & ((z % 0.9 < 0.05) | (x % 0.6 < 0.04))
        is_curb = is_sidewalk & (curb_distance < 0.18)
        is_gutter = ~is_sidewalk & (curb_distance > -0.1)
        is_edge_line = (abs(curb_distance + 0.35) < 0.04) | (abs(curb_distance + 0.52) < 0.04)
        is_center_line = (abs(x - 1.4) < 0.06) & (z % 6 < 3.5)

        colors = np.where(is_sidewalk[..., None], (132, 126, 118), (88, 90, 95)).astype(np.float32)
        colors[is_paving_joint] *= 0.8
        colors[is_curb] = 158, 156, 150
        colors[is_gutter] = 48, 48, 50
        colors[is_edge_line] = 176, 160, 96
        colors[is_center_line] = 205, 205, 200
        noise = sprites.generate_noise(self._rng, column_count, row_count, 1, 6, 50)
        colors *= 1 + 0.05 * noise[..., None]
        labels = np.where(is_sidewalk, CLASS_INDICES["Sidewalk"], CLASS_INDICES["Road"])
        return colors.clip(0, 255).astype(np.uint8), labels.astype(np.uint8)

    def _draw_ground(
        self, camera_z: float, focal_length: float, image: np.ndarray, labels: np.ndarray
    ) -> None:
        """Project the ground into `image` and `labels`, which are the rows below the horizon."""
        height, width = labels.shape
        texture_height, texture_width = self._ground_labels.shape
        depth = (focal_length * CAMERA_HEIGHT / np.arange(1, height + 1, dtype=np.float32))[:, None]
        x = (np.arange(width, dtype=np.float32) - width / 2) * depth / focal_length
        columns = ((x + GROUND_HALF_WIDTH) * GROUND_PIXELS_PER_METER).clip(0, texture_width - 1)
        rows = (depth + camera_z) * GROUND_PIXELS_PER_METER % (texture_height - 1)
        rows = np.repeat(rows, width, 1)
        image[:] = cv2.remap(self._ground_texture, columns, rows, cv2.INTER_LINEAR)
        labels[:] = cv2.remap(self._ground_labels, columns, rows, cv2.INTER_NEAREST)


def _draw_billboard(
    billboard: Billboard,
    z_offset: float,
    focal_length: float,
    horizon_row: int,
    image: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Project `billboard`, moved `z_offset` meters toward the camera, into `image` and `labels`."""
    start_x, start_z = billboard.start
    end_x, end_z = billboard.end
    start_z -= z_offset
    end_z -= z_offset
    if end_z < NEAR_PLANE + 0.5:
        return
    texture = billboard.texture
    if start_z < NEAR_PLANE:
        first_column = int(texture.shape[1] * (NEAR_PLANE - start_z) / (end_z - start_z))
        texture = texture[:, first_column:]
        start_z = NEAR_PLANE

    top_y = CAMERA_HEIGHT - billboard.top  # y points down in camera coordinates
    bottom_y = CAMERA_HEIGHT - billboard.bottom
    vertices = np.array(
        [
            (start_x, top_y, start_z),
            (end_x, top_y, end_z),
            (end_x, bottom_y, end_z),
            (start_x, bottom_y, start_z),
        ]
    )
    principal_point = (image.shape[1] / 2, horizon_row)
    corners = focal_length * vertices[:, :2] / vertices[:, 2:] + principal_point
    left, top = np.floor(corners.min(0)).clip(0, Size.from_image(image)).astype(int)
    right, bottom = np.ceil(corners.max(0)).clip(0, Size.from_image(image)).astype(int)
    if left == right or top == bottom:
        return

    # A distant billboard would alias, so its texture is reduced to twice its projected size.
    texture_size = np.minimum(2 * np.ptp(corners, axis=0) + 2, Size.from_image(texture)).astype(int)
    texture = resize_frame(texture, Size(*texture_size.tolist()))
    texture_corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * texture_size - 0.5
    homography = cv2.getPerspectiveTransform(
        texture_corners.astype(np.float32), (corners - (left, top)).astype(np.float32)
    )
    warped = cv2.warpPerspective(texture, homography, (right - left, bottom - top))
    opaque_mask = cv2.threshold(cv2.extractChannel(warped, 3), 127, 255, cv2.THRESH_BINARY)[1]
    cv2.copyTo(cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB), opaque_mask, image[top:bottom, left:right])
    labels[top:bottom, left:right][opaque_mask > 0] = billboard.label


def write_dataset(directory: Path, frame_counts: dict[str, int], size: Size) -> None:
    """Write a synthetic dataset with CamVid's classes. No two splits share a scene.

    Args:
        directory: Receives classes.txt, and images/ and masks/ in a subdirectory for each split.
        frame_counts: The number of frames in each split, by the split's name.
        size: The size of the images and masks.
    """
    for split_number, (split, frame_count) in enumerate(frame_counts.items(), 1):
        for index in range(frame_count):
            seconds = index % FRAMES_PER_SCENE
            if seconds == 0:
                scene = StreetScene(1000 * split_number + index)
            for role, pixels in zip(("images", "masks"), scene.render(seconds, size), strict=True):
                role_directory = directory / split / role
                role_directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(role_directory / f"{index:04d}.png")
    class_list = "\n".join(CAMVID_CLASSES.names) + "\n"
    (directory / "classes.txt").write_text(class_list, encoding="utf-8")
