"""Emits the loads and stores of a pair of patches, whose eight tiles are the lanes of a vector.

Each patch is one half of the vector, so every shuffle stays within the halves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I32, Emitter, Term, VectorArray
from fcdn_edge.backends.cpu.kernel_context import Address, Arguments
from fcdn_edge.backends.cpu.winograd2d import INPUT_SIDE, PATCH_WIDTH, TILE_SIDE

TILE_ROW_BYTES = 4 * TILE_SIDE  # one row of one group of a tile
PATCH_ROW_BYTES = 4 * PATCH_WIDTH
# The columns, relative to a patch, of each vector that a row is loaded as. The last vector has the
# pixels just right and left of the patch.
LANE_COLUMNS = (
    *(list(range(column, PATCH_WIDTH, TILE_SIDE)) for column in range(TILE_SIDE)),
    [PATCH_WIDTH, 0, 0, -1],
)


class _Buffer(NamedTuple):
    address: ir.Value
    row_stride: ir.Value
    tile_stride: ir.Value


class PatchPair:
    """The patches `first_index` and `first_index + 1` of a step with `arguments`.

    Indices past the last patch are below the frame, in the buffers' margin.
    """

    def __init__(self, builder: Emitter, arguments: Arguments, first_index: ir.Value) -> None:
        self._builder = builder
        self._arguments = arguments
        self._source = _Buffer(
            arguments.source, arguments.source_row_stride, arguments.source_tile_stride
        )
        self._target = _Buffer(
            arguments.target, arguments.target_row_stride, arguments.target_tile_stride
        )
        patches_per_row = builder.divide_rounding_up(arguments.source_width, PATCH_WIDTH)
        indices = [first_index, builder.sum_terms(first_index, 1)]
        self._rows = [
            builder.sum_terms((builder.udiv(index, patches_per_row), TILE_SIDE))
            for index in indices
        ]
        self._tiles = [builder.urem(index, patches_per_row) for index in indices]

    def emit_bounds_masks(self) -> VectorArray:
        """Emit the masks of the lanes inside the frame, as [input row, entry of LANE_COLUMNS]."""
        builder = self._builder
        int_vector = builder.int_vector

        def broadcast_halves(*values: ir.Value) -> ir.Value:
            vectors = [builder.broadcast_scalar(builder.trunc(value, I32)) for value in values]
            return builder.shuffle_lanes(vectors[0], vectors[-1], range(4, 12))

        first_columns = builder.scale_vector(broadcast_halves(*self._tiles), PATCH_WIDTH)
        width = broadcast_halves(self._arguments.source_width)
        height = broadcast_halves(self._arguments.source_height)
        masks = builder.declare_array(INPUT_SIDE, len(LANE_COLUMNS))
        with builder.emit_loop(0, INPUT_SIDE) as row:
            rows = broadcast_halves(*(builder.sum_terms(first, row, -1) for first in self._rows))
            # Unsigned comparisons also reject negative indices.
            is_inside = builder.icmp_unsigned("<", rows, height)
            row_width = builder.select(is_inside, width, int_vector(0))
            for index, lane_columns in enumerate(LANE_COLUMNS):
                columns = builder.add(first_columns, int_vector(2 * lane_columns))
                mask = builder.icmp_unsigned("<", columns, row_width)
                masks[row, index] = builder.sext(mask, int_vector)
        return masks

    def load_input_row(
        self,
        row: ir.Value,
        group: ir.Value,
        activate: Callable[[ir.Value], ir.Value],
        masks: VectorArray,
    ) -> list[ir.Value]:
        """Emit the six activated and padded columns of the tiles' input `row`, from 0 to 5."""
        builder = self._builder
        addresses = self._locate_row(self._source, builder.sum_terms(row, -1), group)
        for address in addresses:
            builder.prefetch_at(*address, 2 * PATCH_ROW_BYTES)
        tile_stride = self._source.tile_stride
        left = self._load_halves(addresses, (tile_stride, -1), PATCH_ROW_BYTES - TILE_ROW_BYTES)
        right = self._load_halves(addresses, tile_stride)
        vectors = [
            *self._load_columns(addresses),
            _shuffle_halves(builder, right, left, (0, 1, 2, 7)),
        ]
        *columns, edges = (
            builder.and_(activate(vector), masks[row, index])
            for index, vector in enumerate(vectors)
        )
        return [
            _shuffle_halves(builder, edges, columns[-1], (3, 4, 5, 6)),
            *columns,
            _shuffle_halves(builder, columns[0], edges, (1, 2, 3, 4)),
        ]

    def load_output_row(self, row: ir.Value, group: ir.Value) -> list[ir.Value]:
        """Emit the four columns of the tiles' `row` in the target."""
        return self._load_columns(self._locate_row(self._target, row, group))

    def store_output_row(self, columns: list[ir.Value], row: ir.Value, group: ir.Value) -> None:
        """Emit the stores of the four `columns` of the tiles' `row` in the target."""
        builder = self._builder
        addresses = self._locate_row(self._target, row, group)
        for tile, vector in enumerate(_transpose_halves(builder, columns)):
            for half, address in enumerate(addresses):
                pixels = builder.shuffle_lanes(vector, vector, range(4 * half, 4 * half + 4))
                builder.store_at(pixels, *address, tile * TILE_ROW_BYTES)

    def _locate_row(self, buffer: _Buffer, row: ir.Value, group: ir.Value) -> list[Address]:
        """Return, for each patch, the address of `group` at `row` rows below its first."""
        return [
            (
                buffer.address,
                (first_row, buffer.row_stride),
                (tile, buffer.tile_stride),
                (row, buffer.row_stride),
                (group, PATCH_ROW_BYTES),
            )
            for first_row, tile in zip(self._rows, self._tiles, strict=True)
        ]

    def _load_halves(self, addresses: list[Address], *offset: Term) -> ir.Value:
        """Emit a vector with four pixels from `offset` bytes after each of the two `addresses`."""
        half_type = ir.VectorType(I32, 4)
        low, high = (self._builder.load_at(half_type, *address, *offset) for address in addresses)
        return self._builder.shuffle_lanes(low, high, range(8))

    def _load_columns(self, addresses: list[Address]) -> list[ir.Value]:
        tiles = [self._load_halves(addresses, tile * TILE_ROW_BYTES) for tile in range(4)]
        return _transpose_halves(self._builder, tiles)


def _shuffle_halves(
    builder: Emitter, first: ir.Value, second: ir.Value, indices: Sequence[int]
) -> ir.Value:
    """Emit a shuffle within each half. `indices` 0 to 3 select `first`, and 4 to 7 `second`."""
    lanes = [index + 4 * (index // 4 + half) for half in (0, 1) for index in indices]
    return builder.shuffle_lanes(first, second, lanes)


def _transpose_halves(builder: Emitter, vectors: list[ir.Value]) -> list[ir.Value]:
    """Emit the transposes of the two 4x4 matrices whose rows are the halves of `vectors`."""
    return [
        _shuffle_halves(
            builder,
            _shuffle_halves(builder, vectors[0], vectors[1], interleaving),
            _shuffle_halves(builder, vectors[2], vectors[3], interleaving),
            selection,
        )
        for interleaving in ((0, 4, 1, 5), (2, 6, 3, 7))
        for selection in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
