"""Convert a mask to polygons and to the boundary of the free space.

Coordinates are those of pixel corners: the pixel in column x and row y covers the square from
(x, y) to (x + 1, y + 1).
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np

from fcdn_edge import defaults
from fcdn_edge.errors import InputError
from fcdn_edge.types import IGNORE_INDEX

NO_FREE_SPACE = -1


class Polygon(NamedTuple):
    """A 4-connected region of one class, which is a valid OGC polygon.

    Attributes:
        class_index: The region's class.
        area: The area inside `exterior` and outside `holes`, in pixels.
        exterior: The (x, y) vertices as int32 [N, 2]. The first is not repeated at the end.
        holes: The vertices of each hole, in the same format.
    """

    class_index: int
    area: int
    exterior: np.ndarray
    holes: list[np.ndarray]


class _Corners(NamedTuple):
    """The corners of regions, each of which ends one horizontal and one vertical edge.

    Attributes:
        label: The corner's region.
        x: Its column in the grid of cell edges.
        y: Its row in that grid.
        opens_down: 1 if its vertical edge is below it, else 0.
        sign: 1 or -1. The area of a region is the sum of `sign * x * y` over its corners.
    """

    label: np.ndarray
    x: np.ndarray
    y: np.ndarray
    opens_down: np.ndarray
    sign: np.ndarray


def check_min_area(min_area: float) -> None:
    """Raise InputError if `min_area` is negative or NaN."""
    if not min_area >= 0:
        raise InputError(f"min_area must be at least 0, got {min_area}")


def extract_polygons(mask: np.ndarray, min_area: float = defaults.MIN_AREA) -> list[Polygon]:
    """Return the regions of `mask`, by ascending class index and then by descending area.

    The polygons follow the pixels' edges exactly.

    Args:
        mask: Class indices as uint8 [H, W]. `IGNORE_INDEX` belongs to no polygon.
        min_area: Regions with fewer pixels are omitted, and smaller holes are filled.

    Raises:
        InputError: An argument is invalid.
    """
    check_min_area(min_area)
    cells, x_edges, y_edges = _merge_repeated_lines(mask)
    corners = _find_corners(_label_regions(cells))
    region_areas = np.bincount(
        corners.label, corners.sign * x_edges[corners.x] * y_edges[corners.y]
    )
    is_kept = region_areas[corners.label] >= min_area
    corners = _Corners(*(values[is_kept] for values in corners))
    order, ring_offsets = _trace_rings(corners)
    vertices = np.column_stack([x_edges[corners.x[order]], y_edges[corners.y[order]]])
    x, y = vertices.T.astype(np.int64)
    areas = np.add.reduceat(x[::2] * (y[::2] - y[1::2]), ring_offsets[:-1] // 2)
    first_corners = order[ring_offsets[:-1]]
    labels = corners.label[first_corners]
    is_exterior = np.diff(labels, prepend=0) != 0  # It has the first corner of its region.

    def get_ring(ring_index: int) -> np.ndarray:
        ring = vertices[ring_offsets[ring_index] : ring_offsets[ring_index + 1]]
        # A hole has the opposite winding order.
        return ring if is_exterior[ring_index] else ring[-np.arange(len(ring))]

    polygons = []
    for _, (exterior, *holes) in groupby(np.flatnonzero(areas >= min_area).tolist(), labels.item):
        holes = sorted(holes, key=areas.item)[::-1]
        first_corner = first_corners[exterior]
        class_index = cells.item(corners.y[first_corner], corners.x[first_corner])
        area = areas.item(exterior) - sum(map(areas.item, holes))
        polygons.append(Polygon(class_index, area, get_ring(exterior), list(map(get_ring, holes))))
    return sorted(polygons, key=lambda polygon: (polygon.class_index, -polygon.area))


def find_free_space(mask: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
    """Return the y coordinate at which the free space of each column ends, as int32 [W].

    The free space starts at the column's lowest pixel that is not `IGNORE_INDEX`, and extends up
    to the first pixel that is not in `class_indices`. Where it is empty, the value is
    `NO_FREE_SPACE`.

    Raises:
        InputError: `mask` is not uint8 [H, W].
    """
    cells, x_edges, y_edges = _merge_repeated_lines(mask)
    upward_cells = cv2.flip(cells, 0)
    is_labeled = upward_cells != IGNORE_INDEX
    start_rows = is_labeled.argmax(axis=0)
    obstacle_table = np.isin(np.arange(256), class_indices, invert=True).view(np.uint8)
    is_blocked = cv2.LUT(upward_cells, obstacle_table).view(bool)
    is_blocked &= np.arange(len(cells))[:, None] >= start_rows
    stop_rows = np.where(is_blocked.any(axis=0), is_blocked.argmax(axis=0), len(cells))
    has_free_space = is_labeled.any(axis=0) & (stop_rows > start_rows)
    boundary = np.where(has_free_space, y_edges[len(cells) - stop_rows], NO_FREE_SPACE)
    return np.repeat(boundary, np.diff(x_edges)).astype(np.int32)


def _merge_repeated_lines(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `mask` without repeated rows and columns, and the x and y of the remaining edges.

    This is lossless, and returns an upsampled mask to about the network's resolution.
    """
    mask = np.asarray(mask)
    if mask.dtype != np.uint8 or mask.ndim != 2 or not mask.size:
        raise InputError(
            "mask must be a non-empty uint8 array of shape (height, width), "
            f"got {mask.dtype} {mask.shape}"
        )
    y_edges = np.flatnonzero(np.r_[True, (mask[1:] != mask[:-1]).any(axis=1), True])
    rows = mask[y_edges[:-1]]
    x_edges = np.flatnonzero(np.r_[True, (rows[:, 1:] != rows[:, :-1]).any(axis=0), True])
    return rows.take(x_edges[:-1], axis=1), x_edges.astype(np.int32), y_edges.astype(np.int32)


def _label_regions(cells: np.ndarray) -> np.ndarray:
    """Return the label of each cell's 4-connected region as int32 [H + 2, W + 2], with a border.

    The border and `IGNORE_INDEX` have the label 0.
    """
    # Even rows and columns hold the cells, and a pixel between two links them if they are equal.
    # One pass of OpenCV's binary labeling then covers all classes.
    padded = np.pad(cells, 1, constant_values=IGNORE_INDEX)
    is_labeled = padded != IGNORE_INDEX
    grid = np.zeros((2 * len(padded), 2 * padded.shape[1]), bool)
    grid[::2, ::2] = is_labeled
    grid[::2, 1:-1:2] = (padded[:, 1:] == padded[:, :-1]) & is_labeled[:, 1:]
    grid[1:-1:2, ::2] = (padded[1:] == padded[:-1]) & is_labeled[1:]
    _, labels = cv2.connectedComponents(grid.view(np.uint8), connectivity=4)
    return labels[::2, ::2].copy()


def _find_corners(labels: np.ndarray) -> _Corners:
    """Return the corners of all regions of `labels`, which `_label_regions` returned.

    They are sorted by label, y and x, and then a corner whose horizontal edge is on its left comes
    first. The ends of horizontal edge i therefore have the indices 2i and 2i + 1.
    """
    has_vertical_edge = labels[:, 1:] != labels[:, :-1]
    has_horizontal_edge = labels[1:] != labels[:-1]
    is_corner = has_vertical_edge[1:] | has_vertical_edge[:-1]
    is_corner &= has_horizontal_edge[:, 1:] | has_horizontal_edge[:, :-1]
    y, x = np.divmod(np.flatnonzero(is_corner), is_corner.shape[1])
    # The labels around each point, as [2, 2, points], and each one's three neighbors.
    own = labels[y + np.arange(2)[:, None, None], x + np.arange(2)[:, None]]
    horizontal = own[:, ::-1]
    vertical = own[::-1]
    diagonal = own[::-1, ::-1]
    # Both edges of a corner border one cell. It is inside the region if the corner is convex.
    # Where a region touches itself diagonally, two concave corners keep its rings simple.
    is_convex = (own != horizontal) & (own != vertical) & (own != diagonal)
    is_concave = (own != horizontal) & (horizontal == vertical)
    corner_labels = np.stack([own * is_convex, horizontal * is_concave])
    corner_labels = corner_labels.T.ravel()  # by point, column, row and concavity
    indices = np.flatnonzero(corner_labels != 0)
    indices = indices[np.argsort(corner_labels[indices], kind="stable")]
    points, columns, rows, concavities = np.unravel_index(indices, (len(x), 2, 2, 2))
    signs = 1 - 2 * (columns ^ rows ^ concavities)
    return _Corners(corner_labels[indices], x[points], y[points], rows, signs)


def _trace_rings(corners: _Corners) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `corners` ring by ring, and the offset of each ring and of the end.

    Each ring starts at its first corner, and leaves it along the vertical edge.
    """
    column_order = np.lexsort((2 * corners.y + corners.opens_down, corners.x, corners.label))
    vertical_partners = np.empty_like(column_order)
    vertical_partners[column_order] = column_order.reshape(-1, 2)[:, ::-1].ravel()
    partners = vertical_partners.tolist()
    is_visited = bytearray(len(partners) // 2)  # for each horizontal edge
    order: list[int] = []
    ring_offsets = [0]
    edge = 0
    while (edge := is_visited.find(0, edge)) >= 0:
        index = 2 * edge
        while not is_visited[index // 2]:
            is_visited[index // 2] = True
            order += (index, partners[index])
            index = partners[index] ^ 1
        ring_offsets.append(len(order))
    return np.array(order, np.intp), np.array(ring_offsets)
