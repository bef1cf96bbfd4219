"""Generates the AVX2 kernel of Winograd's F(4x4, 3x3). `winograd2d` describes the method.

A batch is two vectors, each a `PatchPair`. Its three phases pass their results through scratch
memory: the transformed inputs, then the sums.
"""

from __future__ import annotations

from itertools import product

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I16, I32, Emitter, VectorArray
from fcdn_edge.backends.cpu.isa import Isa, emit_int16_dot
from fcdn_edge.backends.cpu.kernel_context import Arguments, load_arguments
from fcdn_edge.backends.cpu.kernel_epilogue import emit_requantization, load_scales
from fcdn_edge.backends.cpu.kernel_patches import PatchPair
from fcdn_edge.backends.cpu.kernel_staging import iterate_activations, widen_channels
from fcdn_edge.backends.cpu.weight_packing import Variant
from fcdn_edge.backends.cpu.winograd2d import (
    BLOCK_SIZE,
    INPUT_SIDE,
    OUTPUT_FACTOR,
    OUTPUT_SHIFT,
    PATCH_WIDTH,
    PATCHES_PER_BATCH,
    TILE_SIDE,
)

LANE_COUNT = 8
POSITION_COUNT = INPUT_SIDE**2  # the elements of a transformed tile
WEIGHT_PREFETCH_BYTES = 1024


def compute_winograd2d_scratch_bytes(group_count: int, block_count: int) -> int:
    """Return the scratch size that one thread needs for a step with these counts."""
    vector_count = POSITION_COUNT * (4 * group_count + 2 + 2 * BLOCK_SIZE * block_count)
    return vector_count * 4 * LANE_COUNT


def build_winograd2d_module(variant: Variant, isa: Isa) -> ir.Module:
    """Return the module of the kernel for `variant`, with the parameters of every other kernel."""
    builder = Emitter(3, isa.lane_count)
    arguments_address, item_index, scratch = builder.function.args
    arguments = load_arguments(builder, arguments_address)
    emitter = _BatchEmitter(builder, variant, arguments, scratch)
    patch_count = builder.mul(
        builder.divide_rounding_up(arguments.source_width, PATCH_WIDTH),
        builder.divide_rounding_up(arguments.source_height, TILE_SIDE),
    )
    item_patch_count = builder.sum_terms((arguments.batch_count, PATCHES_PER_BATCH))
    start = builder.mul(item_index, item_patch_count)
    stop = builder.emit_min(builder.add(start, item_patch_count), patch_count)
    with builder.emit_loop(start, stop, PATCHES_PER_BATCH) as first_patch:
        with builder.emit_loop(0, 2) as vector_index:
            emitter.transform_inputs(first_patch, vector_index)
        emitter.multiply_positions()
        with builder.emit_loop(0, 2) as vector_index:
            emitter.transform_outputs(first_patch, vector_index)
    builder.ret_void()
    return builder.module


class _BatchEmitter:
    """Emits the three phases of one batch."""

    def __init__(
        self, builder: Emitter, variant: Variant, arguments: Arguments, scratch: ir.Value
    ) -> None:
        self.builder = builder
        self.variant = variant
        self.arguments = arguments
        # [position, group, vector, pair]. Two spare vectors give each position an odd number of
        # cache lines, which spreads the positions over the cache's sets.
        position_stride = builder.sum_terms((arguments.group_count, 4), 2)
        self.inputs = VectorArray(builder, scratch, (position_stride, 4, 2, 1))
        # [block, vector, position, channel]
        strides = (2 * POSITION_COUNT * BLOCK_SIZE, POSITION_COUNT * BLOCK_SIZE, BLOCK_SIZE, 1)
        self.sums = VectorArray(builder, self.inputs.locate_element(POSITION_COUNT), strides)

    def transform_inputs(self, first_patch: ir.Value, vector_index: ir.Value) -> None:
        """Emit code that activates, pads and transforms every input channel of one vector."""
        builder = self.builder
        arguments = self.arguments
        patches = PatchPair(builder, arguments, builder.sum_terms(first_patch, (vector_index, 2)))
        masks = patches.emit_bounds_masks()
        rows = builder.declare_array(INPUT_SIDE, 2, INPUT_SIDE)  # [row, pair, column]
        with builder.emit_loop(0, arguments.group_count) as group:
            for activate in iterate_activations(builder, self.variant, arguments.activation, group):
                with builder.emit_loop(0, INPUT_SIDE) as row:
                    columns = patches.load_input_row(row, group, activate, masks)
                    for pair, vectors in enumerate(widen_channels(builder, columns)):
                        for column, vector in enumerate(_transform_input(builder, vectors)):
                            rows[row, pair, column] = vector
            with builder.emit_loop(0, INPUT_SIDE) as column:
                for pair in (0, 1):
                    vectors = [
                        builder.reinterpret_vector(rows[row, pair, column], I16)
                        for row in range(INPUT_SIDE)
                    ]
                    for row, vector in enumerate(_transform_input(builder, vectors)):
                        position = builder.sum_terms(INPUT_SIDE * row, column)
                        self.inputs[position, group, vector_index, pair] = vector

    def multiply_positions(self) -> None:
        """Emit, for each position, the product of its weight matrix and its transformed inputs."""
        builder = self.builder
        arguments = self.arguments
        bias_bytes = (arguments.block_count, 4 * BLOCK_SIZE)
        weight_cursor = builder.declare_variable(builder.sum_terms(arguments.weights, bias_bytes))
        with (
            builder.emit_loop(0, POSITION_COUNT) as position,
            builder.emit_loop(0, arguments.block_count) as block_index,
        ):
            accumulators = {
                key: builder.declare_variable(builder.int_vector(0))
                for key in product(range(BLOCK_SIZE), (0, 1))
            }
            with builder.emit_loop(0, arguments.group_count) as group:
                weights = builder.load(weight_cursor)
                builder.prefetch_at(weights, WEIGHT_PREFETCH_BYTES)
                for pair, (channel, vector_index) in product((0, 1), accumulators):
                    word = builder.load_at(I32, weights, 4 * (pair * BLOCK_SIZE + channel))
                    pixels = self.inputs[position, group, vector_index, pair]
                    variable = accumulators[channel, vector_index]
                    sums = builder.load(variable)
                    sums = emit_int16_dot(builder, sums, pixels, builder.broadcast_scalar(word))
                    builder.store(sums, variable)
                builder.store(builder.sum_terms(weights, 8 * BLOCK_SIZE), weight_cursor)
            for (channel, vector_index), variable in accumulators.items():
                self.sums[block_index, vector_index, position, channel] = builder.load(variable)

    def transform_outputs(self, first_patch: ir.Value, vector_index: ir.Value) -> None:
        """Emit code that transforms, requantizes and stores every output channel of one vector."""
        builder = self.builder
        arguments = self.arguments
        patches = PatchPair(builder, arguments, builder.sum_terms(first_patch, (vector_index, 2)))
        results = builder.declare_array(4, TILE_SIDE, TILE_SIDE)  # [channel, row, column]
        with builder.emit_loop(0, arguments.block_count) as group:
            with builder.emit_loop(0, 4) as channel:
                self._transform_channel(group, vector_index, channel, results)
            scales = load_scales(builder, arguments.scales, group)
            with builder.emit_loop(0, TILE_SIDE) as row:
                accumulate = self.variant.accumulate
                previous = patches.load_output_row(row, group) if accumulate else [None] * TILE_SIDE
                columns = []
                for column in range(TILE_SIDE):
                    sums = [
                        builder.sitofp(results[channel, row, column], builder.float_vector)
                        for channel in range(4)
                    ]
                    columns.append(emit_requantization(builder, sums, scales, previous[column]))
                patches.store_output_row(columns, row, group)

    def _transform_channel(
        self, group: ir.Value, vector_index: ir.Value, channel: ir.Value, results: VectorArray
    ) -> None:
        """Emit 2^OUTPUT_SHIFT times the convolution's sums for one channel, into `results`."""
        builder = self.builder
        rows = builder.declare_array(TILE_SIDE, INPUT_SIDE)
        with builder.emit_loop(0, INPUT_SIDE) as column:
            positions = [builder.sum_terms(INPUT_SIDE * row, column) for row in range(INPUT_SIDE)]
            vectors = [self.sums[group, vector_index, position, channel] for position in positions]
            for row, vector in enumerate(_transform_output(builder, vectors)):
                rows[row, column] = vector
        bias = builder.load_at(I32, self.arguments.weights, (group, 16), (channel, 4))
        inverse = pow(OUTPUT_FACTOR >> OUTPUT_SHIFT, -1, 2**32)
        with builder.emit_loop(0, TILE_SIDE) as row:
            vectors = [rows[row, column] for column in range(INPUT_SIDE)]
            # The transform adds this element to each of its outputs once.
            vectors[1] = builder.add(vectors[1], builder.broadcast_scalar(bias))
            for column, vector in enumerate(_transform_output(builder, vectors)):
                results[channel, row, column] = builder.scale_vector(vector, inverse)


def _transform_input(builder: Emitter, inputs: list[ir.Value]) -> list[ir.Value]:
    """Emit the product of Lavin and Gray's matrix B^T and the six `inputs`."""
    add, sub, scale = builder.add, builder.sub, builder.scale_vector
    even = sub(inputs[4], inputs[2])
    odd = sub(inputs[3], inputs[1])
    weighted_even = sub(inputs[4], scale(inputs[2], 4))
    weighted_odd = sub(inputs[3], scale(inputs[1], 4))
    return [
        add(scale(sub(inputs[0], inputs[2]), 4), even),
        add(weighted_even, weighted_odd),
        sub(weighted_even, weighted_odd),
        add(even, scale(odd, 2)),
        sub(even, scale(odd, 2)),
        sub(sub(inputs[5], inputs[3]), scale(odd, 4)),
    ]


def _transform_output(builder: Emitter, sums: list[ir.Value]) -> list[ir.Value]:
    """Emit the product of the matrix A^T, with its last column tripled, and the six `sums`."""
    add, sub, scale = builder.add, builder.sub, builder.scale_vector
    inner_sum, inner_difference = add(sums[1], sums[2]), sub(sums[1], sums[2])
    outer_sum, outer_difference = add(sums[3], sums[4]), sub(sums[3], sums[4])
    return [
        add(add(sums[0], inner_sum), outer_sum),
        add(inner_difference, scale(outer_difference, 2)),
        add(inner_sum, scale(outer_sum, 4)),
        add(add(inner_difference, scale(outer_difference, 8)), scale(sums[5], 3)),
    ]
