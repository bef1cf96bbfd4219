"""Image sizes and class lists, which every package shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from fcdn_edge.errors import InputError

if TYPE_CHECKING:  # `--help` imports this module, and NumPy is slow to import.
    import numpy as np

IGNORE_INDEX = 255  # the label of pixels that losses and metrics exclude
MIN_SIDE = 32
MAX_PIXELS = 4096 * 2304
MAX_CLASSIFIER_CLASSES = 16_384

Color = tuple[int, int, int]
Task = Literal["segment", "classify"]


class Size(NamedTuple):
    """The width and height of an image, in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def from_image(cls, image: np.ndarray) -> Size:
        """Return the size of `image`, an array [H, W] or [H, W, C]."""
        return cls(image.shape[1], image.shape[0])

    def validate(self) -> None:
        """Raise InputError unless this is a valid input size for a network."""
        if min(self) < MIN_SIDE or self.width * self.height > MAX_PIXELS:
            raise InputError(
                f"the input size must be at least {MIN_SIDE} pixels on each side and have at most "
                f"the area of 4096x2304, got {self}"
            )


@dataclass(frozen=True)
class Classes:
    """Class names and RGB colors, indexed by class id. The field names are stored keys.

    A classifier's classes have no colors. Classes with colors are those of a mask, which has one
    byte per pixel.

    Raises:
        InputError: The class count is out of range, or a color is missing or out of range.
    """

    names: tuple[str, ...]
    colours: tuple[Color, ...] = ()

    def __post_init__(self) -> None:
        class_count = len(self.names)
        max_count = IGNORE_INDEX if self.colours else MAX_CLASSIFIER_CLASSES
        if not 2 <= class_count <= max_count:
            raise InputError(f"a model must have 2 to {max_count} classes, got {class_count}")
        if len(self.colours) not in (0, class_count):
            raise InputError(
                f"colours must have one element per class ({class_count}), got {len(self.colours)}"
            )
        for name, color in zip(self.names, self.colours, strict=False):
            if not all(0 <= component <= 255 for component in color):
                raise InputError(
                    f"the color of class {name!r} must be three values from 0 to 255, got {color}"
                )

    @classmethod
    def from_names(cls, names: Sequence[str]) -> Classes:
        """Return a classifier's classes. A repeated name, like ImageNet's crane, gets its index."""
        counts = Counter(map(str.casefold, names))
        return cls(
            tuple(
                f"{name} ({index})" if counts[name.casefold()] > 1 else name
                for index, name in enumerate(names)
            )
        )

    def validate(self, task: Task) -> None:
        """Raise InputError unless a model for `task` can have these classes."""
        if task == "segment" and not self.colours:
            raise InputError(f"colours must have one element per class ({len(self)}), got 0")

    def has_same_names(self, other: Classes) -> bool:
        """Return whether `other` has the same names in the same order, ignoring case."""
        return list(map(str.casefold, self.names)) == list(map(str.casefold, other.names))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def palette(self) -> np.ndarray:
        """The color of each class id, as uint8 [256, 3]. Unused ids are black."""
        import numpy as np

        palette = np.zeros((256, 3), np.uint8)
        palette[: len(self)] = self.colours
        return palette


_CAMVID_COLORS = {
    "Sky": (128, 128, 128),
    "Building": (128, 0, 0),
    "Pole": (192, 192, 128),
    "Road": (128, 64, 128),
    "Sidewalk": (0, 0, 192),
    "Tree": (128, 128, 0),
    "Sign": (192, 128, 128),
    "Fence": (64, 64, 128),
    "Car": (64, 0, 128),
    "Pedestrian": (64, 64, 0),
    "Bicyclist": (0, 128, 192),
}
CAMVID_CLASSES = Classes(tuple(_CAMVID_COLORS), tuple(_CAMVID_COLORS.values()))
CAMVID_SIZE = Size(480, 360)
