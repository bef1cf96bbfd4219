"""Generates the pooling kernels, and packs their constants."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import F32, I8, I32, I64, Emitter, Term
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.kernel_context import load_arguments
from fcdn_edge.backends.cpu.kernel_epilogue import emit_requantization, load_scales
from fcdn_edge.backends.cpu.kernel_staging import iterate_activations
from fcdn_edge.backends.cpu.weight_packing import (
    PackedWeights,
    Variant,
    create_variant,
    pack_activation,
)
from fcdn_edge.ir.plan import Step

_Activation = Callable[[ir.Value], ir.Value]


def pack_pooling(step: Step, addend_count: int) -> PackedWeights:
    """Pack a pooling that sums `addend_count` pixels. `weights` is [channel, (gain, bias)]."""
    return PackedWeights(
        create_variant(step, step.operator, 4),
        weights=np.c_[step.weight.ravel() / addend_count, step.bias].astype(np.float32),
        scales=np.asarray(step.weight_scale),
        activation=pack_activation(step, np.zeros(step.source.channels)),
    )


class _PoolEmitter:
    """The IR builder, the arguments and the operations that the pooling kernels share."""

    def __init__(self, isa: Isa) -> None:
        self.builder = Emitter(3, isa.lane_count)
        arguments_address, self.target_row, _ = self.builder.function.args
        self.arguments = load_arguments(self.builder, arguments_address)
        self.lane_count = isa.lane_count
        self.vector_bytes = 4 * isa.lane_count

    def load_vector(self, row: Term, tile: Term, group: ir.Value, vector_index: Term) -> ir.Value:
        arguments = self.arguments
        return self.builder.load_at(
            self.builder.int_vector,
            arguments.source,
            (row, arguments.source_row_stride),
            (tile, arguments.source_tile_stride),
            (group, 2 * self.vector_bytes),
            (vector_index, self.vector_bytes),
        )

    def split_channels(self, pixels: ir.Value) -> list[ir.Value]:
        """Emit each of the four bytes of `pixels` as an int32 vector."""
        builder = self.builder
        int_vector = builder.int_vector
        shifted = (builder.lshr(pixels, int_vector(shift)) for shift in range(0, 32, 8))
        return [builder.and_(vector, int_vector(255)) for vector in shifted]

    def apply_gain(self, sums: ir.Value, group: ir.Value, channel: int) -> ir.Value:
        """Emit the float vector `sums * gain + bias` for one `channel` of `group`."""
        builder = self.builder
        gain, bias = (
            builder.broadcast_scalar(
                builder.load_at(F32, self.arguments.weights, (group, 32), 8 * channel + offset)
            )
            for offset in (0, 4)
        )
        return builder.emit_fma(builder.sitofp(sums, builder.float_vector), gain, bias)

    def emit_window_sums(
        self, tile: ir.Value, group: ir.Value, activate: _Activation
    ) -> list[ir.Value]:
        """Emit the sums of the 2x2 windows of a source `tile`, one int32 vector per channel."""
        builder = self.builder
        rows = [builder.sum_terms((self.target_row, 2), offset) for offset in (0, 1)]
        # The sum of two activations fits a byte.
        left, right = (
            builder.add(*(activate(self.load_vector(row, tile, group, index)) for row in rows))
            for index in (0, 1)
        )
        even, odd = (
            self.split_channels(self._select_columns(left, right, first)) for first in (0, 1)
        )
        return list(map(builder.add, even, odd))

    def emit_window_maxima(
        self, tile: ir.Value, group: ir.Value, activate: _Activation
    ) -> list[ir.Value]:
        """Emit the maxima of the 3x3 windows of a source `tile`, one int32 vector per channel."""
        builder = self.builder
        # Padding is 0 and activations are not negative, so a repeated row can replace it.
        rows = [
            builder.emit_max(builder.sum_terms((self.target_row, 2), offset), I64(0))
            for offset in (-1, 0, 1)
        ]

        def emit_byte_max(first: ir.Value, second: ir.Value) -> ir.Value:
            first, second = (builder.reinterpret_vector(vector, I8) for vector in (first, second))
            return builder.reinterpret_vector(builder.emit_max(first, second, signed=False), I32)

        def emit_column_maxima(source_tile: ir.Value, vector_index: int) -> ir.Value:
            vectors = (self.load_vector(row, source_tile, group, vector_index) for row in rows)
            return reduce(emit_byte_max, map(activate, vectors))

        left, right = (emit_column_maxima(tile, index) for index in (0, 1))
        previous = emit_column_maxima(builder.sum_terms(tile, -1), 1)
        is_first_tile = builder.icmp_signed("==", tile, I64(0))
        previous = builder.select(is_first_tile, builder.int_vector(0), previous)
        even, odd = (self._select_columns(left, right, first) for first in (0, 1))
        lanes = range(self.lane_count - 1, 2 * self.lane_count - 1)
        previous_odd = builder.shuffle_lanes(previous, odd, lanes)
        return self.split_channels(reduce(emit_byte_max, (previous_odd, even, odd)))

    def _select_columns(self, left: ir.Value, right: ir.Value, first: int) -> ir.Value:
        return self.builder.shuffle_lanes(left, right, range(first, 2 * self.lane_count, 2))


def build_pool_module(variant: Variant, isa: Isa) -> ir.Module:
    """Return the kernel of "max_pool" or "average_pool". A work item is one target row."""
    emitter = _PoolEmitter(isa)
    builder, arguments = emitter.builder, emitter.arguments
    is_max = variant.scheme == "max_pool"
    emit_windows = emitter.emit_window_maxima if is_max else emitter.emit_window_sums
    tile_count = builder.divide_rounding_up(arguments.source_width, isa.tile_width)
    with (
        builder.emit_loop(0, tile_count) as tile,
        builder.emit_loop(0, arguments.group_count) as group,
    ):
        for activate in iterate_activations(builder, variant, arguments.activation, group):
            pooled = emit_windows(tile, group, activate)
            sums = [emitter.apply_gain(pooled[channel], group, channel) for channel in range(4)]
            scales = load_scales(builder, arguments.scales, group)
            builder.store_at(
                emit_requantization(builder, sums, scales),
                arguments.target,
                (emitter.target_row, arguments.target_row_stride),
                (builder.lshr(tile, I64(1)), arguments.target_tile_stride),
                (group, 2 * emitter.vector_bytes),
                (builder.and_(tile, I64(1)), emitter.vector_bytes),
            )
    builder.ret_void()
    return builder.module


def build_global_pool_module(variant: Variant, isa: Isa) -> ir.Module:
    """Return the kernel of "global_pool", which has one work item."""
    emitter = _PoolEmitter(isa)
    builder, arguments = emitter.builder, emitter.arguments
    int_vector = builder.int_vector
    vector_count = builder.divide_rounding_up(arguments.source_width, isa.lane_count)
    with builder.emit_loop(0, arguments.group_count) as group:
        totals = [builder.declare_variable(int_vector(0)) for _ in range(4)]
        for activate in iterate_activations(builder, variant, arguments.activation, group):
            with (
                builder.emit_loop(0, arguments.source_height) as row,
                builder.emit_loop(0, vector_count) as index,
            ):
                tile, vector_index = builder.lshr(index, I64(1)), builder.and_(index, I64(1))
                pixels = activate(emitter.load_vector(row, tile, group, vector_index))
                column_count = builder.sum_terms(arguments.source_width, (index, -isa.lane_count))
                limits = builder.broadcast_scalar(builder.trunc(column_count, I32))
                is_inside = builder.icmp_signed("<", int_vector([*range(isa.lane_count)]), limits)
                channels = emitter.split_channels(builder.select(is_inside, pixels, int_vector(0)))
                for total, vector in zip(totals, channels, strict=True):
                    builder.store(builder.add(builder.load(total), vector), total)
        for channel, scale in enumerate(load_scales(builder, arguments.scales, group)):
            sums = builder.reduce_lanes(builder.add, builder.load(totals[channel]))
            means = builder.fmul(emitter.apply_gain(sums, group, channel), scale)
            result = builder.extract_element(means, I32(0))
            builder.store_at(result, arguments.target, (group, 16), 4 * channel)
    builder.ret_void()
    return builder.module
