"""The arguments and the scratch memory layout that the phases of a kernel share.

Scratch memory contains the int32 sums of one block as [sum, output, vector], then the staging
slots as [plane, group].
"""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I64, Emitter, Term
from fcdn_edge.backends.cpu.isa import Isa, emit_int16_dot
from fcdn_edge.backends.cpu.weight_packing import SCHEMES, VECTORS_PER_SLOT, Variant

CACHE_LINE_BYTES = 64
MAX_PLANE_COUNT = 4
SUM_VECTOR_COUNT = 4 * 12 * 2  # at most 4 sums, for 12 outputs, of 2 vectors each

Address = tuple[Term, ...]  # a base address and its byte offsets, as `Emitter.load_at` takes them


class Arguments(NamedTuple):
    """The run-time parameters of one step: int64 values on the host, and i64 values in the IR.

    `source` and `target` are the addresses of the first channel group in row 0, and strides are in
    bytes. `column_count` is the number of source columns to process. `weights`, `scales` and
    `activation` are the addresses of the `PackedWeights` arrays. `batch_count` is the number of
    batches ("winograd2d") or tiles ("pointwise") per work item.
    """

    source: Any
    source_row_stride: Any
    source_tile_stride: Any
    target: Any
    target_row_stride: Any
    target_tile_stride: Any
    source_width: Any
    source_height: Any
    column_count: Any
    group_count: Any
    block_count: Any
    batch_count: Any
    weights: Any
    scales: Any
    activation: Any


def load_arguments(builder: Emitter, address: ir.Value) -> Arguments:
    """Emit the loads of the arguments at `address`."""
    field_indices = range(len(Arguments._fields))
    return Arguments._make(builder.load_at(I64, address, 8 * index) for index in field_indices)


def compute_scratch_bytes(slots_per_plane: int, isa: Isa) -> int:
    """Return the scratch size that one thread needs for a step with `slots_per_plane`."""
    # A matrix product reads one slot past an odd group count, and multiplies it by zero.
    vector_count = SUM_VECTOR_COUNT + (MAX_PLANE_COUNT * slots_per_plane + 1) * VECTORS_PER_SLOT
    return vector_count * 4 * isa.lane_count


class KernelContext:
    """The IR builder and the loaded arguments of the kernel for `variant` on `isa`."""

    def __init__(self, variant: Variant, isa: Isa) -> None:
        self.variant = variant
        self.isa = isa
        self.scheme = SCHEMES[variant.scheme]
        self.vector_bytes = 4 * isa.lane_count
        # The number of pixels by which staging leads, so that a tile includes its right neighbor.
        self.lookahead = int(self.scheme.reads_adjacent_columns)
        self.builder = Emitter(3, isa.lane_count)
        arguments_address, self.row_pair, self.scratch = self.builder.function.args
        self.arguments = load_arguments(self.builder, arguments_address)
        self.slots_per_plane = self.builder.sum_terms(
            (self.arguments.group_count, variant.slots_per_group)
        )
        self.emit_dot = emit_int16_dot if variant.has_int16_pixels else isa.emit_dot

    def locate_input_row(self, row_offset: int) -> tuple[ir.Value, ir.Value]:
        """Emit the index and the address of the row pair's input row at `row_offset`."""
        row = self.builder.sum_terms((self.row_pair, self.scheme.row_stride), row_offset)
        row_bytes = (row, self.arguments.source_row_stride)
        return row, self.builder.sum_terms(self.arguments.source, row_bytes)

    def prefetch_next_input(self, tile: ir.Value, group: ir.Value, sum_index: int) -> None:
        """Emit prefetches of the input that is staged next, to overlap with the multiplications.

        Each sum prefetches one of the input rows.
        """
        tile_bytes = 2 * self.vector_bytes
        row_offsets = self.scheme.row_offsets[sum_index : sum_index + 1]
        for row_offset, line_offset in product(row_offsets, range(0, tile_bytes, CACHE_LINE_BYTES)):
            _, row_address = self.locate_input_row(row_offset)
            next_tile = self.builder.sum_terms(tile, 1 + self.lookahead)
            tile_offset = (next_tile, self.arguments.source_tile_stride)
            self.builder.prefetch_at(row_address, tile_offset, (group, tile_bytes), line_offset)

    def prefetch_weights(self, base: ir.Value, offset: Term) -> None:
        """Emit any prefetch of the weights that follow those at `base + offset`."""

    def locate_slot(self, plane: int, slot_index: ir.Value) -> Address:
        """Return the address of the first pixel of the staged tile at `slot_index` in `plane`."""
        slot_bytes = VECTORS_PER_SLOT * self.vector_bytes
        return (
            self.scratch,
            (SUM_VECTOR_COUNT + 1) * self.vector_bytes,
            (self.slots_per_plane, plane * slot_bytes),
            (slot_index, slot_bytes),
        )

    def locate_sum(self, sum_index: int, output: int | ir.Value, vector_index: int) -> Address:
        """Return the address of one vector of a sum, for the `output` index within the block."""
        vector_offset = 2 * sum_index * self.variant.block_size + vector_index
        return self.scratch, (output, 2 * self.vector_bytes), vector_offset * self.vector_bytes
