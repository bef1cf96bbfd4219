"""Generates the kernel of a 1x1 convolution, whose tiles can span several rows.

A tile is consecutive pairs of pixels in raster order. It is full at any width, and a classifier's
widths are 7, 14 or 28.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I32, I64, Term
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.kernel_accumulation import emit_accumulation
from fcdn_edge.backends.cpu.kernel_context import KernelContext
from fcdn_edge.backends.cpu.kernel_epilogue import emit_requantization, load_scales
from fcdn_edge.backends.cpu.kernel_staging import iterate_activations, stage_vector
from fcdn_edge.backends.cpu.schedule import ItemRows
from fcdn_edge.backends.cpu.weight_packing import Variant
from fcdn_edge.types import Size

WEIGHT_PREFETCH_BYTES = 2048


def partition_tiles(size: Size, isa: Isa) -> tuple[int, ItemRows]:
    """Return the number of tiles per work item, about a row, and the items' rows."""
    pairs_per_row = -(-size.width // 2)
    tile_count = max(1, pairs_per_row // isa.lane_count)
    pair_count = pairs_per_row * size.height
    first_pairs = np.arange(0, pair_count, tile_count * isa.lane_count)
    starts = first_pairs // pairs_per_row
    stops = (np.r_[first_pairs[1:], pair_count] - 1) // pairs_per_row + 1
    return tile_count, ItemRows(starts, stops, starts, stops)


class _PointwiseContext(KernelContext):
    """The context of a kernel that treats the frame as one row, after padding its width to even."""

    def __init__(self, variant: Variant, isa: Isa) -> None:
        super().__init__(variant, isa)
        builder, arguments = self.builder, self.arguments
        self._pairs_per_row = builder.divide_rounding_up(arguments.source_width, 2)
        pixel_count = builder.sum_terms((self._pairs_per_row, arguments.source_height, 2))
        self.arguments = arguments._replace(column_count=pixel_count)

    def prefetch_next_input(self, tile: ir.Value, group: ir.Value, sum_index: int) -> None:
        pass

    def prefetch_weights(self, base: ir.Value, offset: Term) -> None:
        self.builder.prefetch_at(base, offset, WEIGHT_PREFETCH_BYTES)

    def locate_pairs(self, tile: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
        """Emit the source and the target address of each pair of `tile`, in the first group."""
        builder, arguments = self.builder, self.arguments
        pairs_per_tile = I64(self.isa.lane_count)
        sources: list[ir.Value] = []
        targets: list[ir.Value] = []
        first_pair = builder.mul(tile, pairs_per_tile)
        row = builder.udiv(first_pair, self._pairs_per_row)
        pair = builder.urem(first_pair, self._pairs_per_row)
        for _ in range(self.isa.lane_count):
            column_tile = builder.udiv(pair, pairs_per_tile)
            offset = (builder.urem(pair, pairs_per_tile), 8)
            for addresses, (base, row_stride, tile_stride) in (
                (sources, arguments[:3]),
                (targets, arguments[3:6]),
            ):
                terms = (base, (row, row_stride), (column_tile, tile_stride), offset)
                addresses.append(builder.sum_terms(*terms))
            pair = builder.add(pair, I64(1))
            wraps = builder.icmp_signed("==", pair, self._pairs_per_row)
            row = builder.add(row, builder.zext(wraps, I64))
            pair = builder.select(wraps, I64(0), pair)
        return sources, targets

    def gather_vector(self, addresses: list[ir.Value], group: ir.Value, index: int) -> ir.Value:
        """Emit vector `index` of `group`, from the tile's pairs at `addresses`."""
        builder = self.builder
        count = len(addresses) // 2
        vector = ir.VectorType(I64, count)(ir.Undefined)
        for lane, address in enumerate(addresses[index * count :][:count]):
            pair = builder.load_at(I64, address, (group, 2 * self.vector_bytes))
            vector = builder.insert_element(vector, pair, I32(lane))
        return builder.bitcast(vector, builder.int_vector)

    def scatter_vector(
        self, pixels: ir.Value, addresses: list[ir.Value], group: ir.Value, index: int
    ) -> None:
        """Emit the inverse of `gather_vector`."""
        builder = self.builder
        count = len(addresses) // 2
        pairs = builder.reinterpret_vector(pixels, I64)
        for lane, address in enumerate(addresses[index * count :][:count]):
            pair = builder.extract_element(pairs, I32(lane))
            builder.store_at(pair, address, (group, 2 * self.vector_bytes))


def build_pointwise_module(variant: Variant, isa: Isa) -> ir.Module:
    """Return the kernel of "pointwise". `partition_tiles` gives its work items."""
    context = _PointwiseContext(variant, isa)
    builder, arguments = context.builder, context.arguments
    start = builder.mul(context.row_pair, arguments.batch_count)
    tile_count = builder.divide_rounding_up(arguments.column_count, isa.tile_width)
    stop = builder.emit_min(builder.add(start, arguments.batch_count), tile_count)
    with builder.emit_loop(start, stop) as tile:
        sources, targets = context.locate_pairs(tile)
        with builder.emit_loop(0, arguments.group_count) as group:
            vectors = [context.gather_vector(sources, group, index) for index in (0, 1)]
            for activate in iterate_activations(builder, variant, arguments.activation, group):
                for index, vector in enumerate(vectors):
                    stage_vector(context, activate(vector), group, index)
        weight_cursor = builder.declare_variable(arguments.weights)
        groups_per_block = variant.block_size // 4
        with builder.emit_loop(0, arguments.block_count) as block_index:
            emit_accumulation(context, tile, weight_cursor)
            with builder.emit_loop(0, groups_per_block) as group_in_block:
                group = builder.sum_terms((block_index, groups_per_block), group_in_block)
                _store_group(context, targets, group, group_in_block)
    builder.ret_void()
    return builder.module


def _store_group(
    context: _PointwiseContext, targets: list[ir.Value], group: ir.Value, group_in_block: ir.Value
) -> None:
    """Emit code that requantizes four output channels of a tile, and stores them at `targets`."""
    builder = context.builder
    scales = load_scales(builder, context.arguments.scales, group)
    outputs = [builder.sum_terms((group_in_block, 4), channel) for channel in range(4)]
    for index in (0, 1):
        addresses = (context.locate_sum(0, output, index) for output in outputs)
        sums = [
            builder.sitofp(builder.load_at(builder.int_vector, *address), builder.float_vector)
            for address in addresses
        ]
        previous = (
            context.gather_vector(targets, group, index) if context.variant.accumulate else None
        )
        pixels = emit_requantization(builder, sums, scales, previous)
        context.scatter_vector(pixels, targets, group, index)
