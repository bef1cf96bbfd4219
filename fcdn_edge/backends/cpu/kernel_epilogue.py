"""The last phase of a kernel: resamples the sums, then requantizes them or takes their argmax."""

from __future__ import annotations

from itertools import product

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import F32, I8, I32, I64, Emitter
from fcdn_edge.backends.cpu.kernel_context import Address, KernelContext
from fcdn_edge.backends.cpu.kernel_softmax import ExtraOutputEmitter
from fcdn_edge.backends.cpu.weight_packing import STRIDED_STEM_SCHEMES

# The bits of the float 2^23. Adding it rounds a value, and leaves the integer in the low bits.
ROUNDING_BIAS_BITS = 0x4B000000


def load_scales(builder: Emitter, address: ir.Value, group: ir.Value) -> list[ir.Value]:
    """Emit the broadcast scale of each channel of `group`, from the scales at `address`."""
    scales = (builder.load_at(F32, address, (group, 16), 4 * channel) for channel in range(4))
    return list(map(builder.broadcast_scalar, scales))


def emit_requantization(
    builder: Emitter, sums: list[ir.Value], scales: list[ir.Value], previous: ir.Value | None = None
) -> ir.Value:
    """Emit four channels, scaled, rounded, clamped to 0..255 and packed into a byte each.

    Each is added to its byte of `previous` before rounding, or else to the zero point 128.
    """
    int_vector = builder.int_vector
    packed = int_vector(0)
    for channel, (channel_sum, scale) in enumerate(zip(sums, scales, strict=True)):
        shift = int_vector(8 * channel)
        addend = int_vector(128)
        if previous is not None:
            addend = builder.and_(builder.lshr(previous, shift), int_vector(255))
        addend = builder.or_(addend, int_vector(ROUNDING_BIAS_BITS))
        addend = builder.bitcast(addend, builder.float_vector)
        rounded = builder.emit_fma(channel_sum, scale, addend)
        bits = builder.bitcast(rounded, int_vector)
        bits = builder.emit_max(bits, int_vector(ROUNDING_BIAS_BITS))
        bits = builder.emit_min(bits, int_vector(ROUNDING_BIAS_BITS + 255))
        byte = builder.and_(bits, int_vector(255))
        packed = builder.or_(packed, builder.shl(byte, shift))
    return packed


class Epilogue:
    """Emits the code that converts the sums of tile index `tile` to output.

    Construct it before the loop over the blocks, because it initializes the running argmax.
    """

    def __init__(self, context: KernelContext, tile: ir.Value) -> None:
        builder = context.builder
        self._context = context
        self._tile = tile
        self._is_downsampling = context.variant.scheme in ("pool", "stride", *STRIDED_STEM_SCHEMES)
        # The head's variables (maximum logit, its class ID), by (row, vector index).
        self._argmax = {
            position: (
                builder.declare_variable(builder.float_vector(float("-inf"))),
                builder.declare_variable(builder.int_vector(0)),
            )
            for position in product((0, 1), (0, 1))
        }
        has_extra_output = context.variant.extra_output is not None
        self._extra_output = ExtraOutputEmitter(context, tile) if has_extra_output else None

    def finish_group(self, group: ir.Value, group_in_block: ir.Value) -> None:
        """Emit code that scales four output channels, and stores them or updates the argmax.

        `group` is their index among the step's output groups, and `group_in_block` among those of
        the block whose sums are in scratch memory.
        """
        context = self._context
        builder = context.builder
        scales = load_scales(builder, context.arguments.scales, group)
        channel_sums = [self._load_resampled_sums(group_in_block, channel) for channel in range(4)]

        def convert_sums(row: int, vector_index: int) -> list[ir.Value]:
            """Emit one float vector for each of the four channels."""
            return [
                builder.sitofp(sums[row][vector_index], builder.float_vector)
                for sums in channel_sums
            ]

        if context.variant.scheme in ("pool", "stride"):
            pixels = emit_requantization(builder, convert_sums(0, 0), scales)
            builder.store_at(pixels, *self._locate_output(group, 0, self._tile))
            return
        for row, vector_index in product((0,) if self._is_downsampling else (0, 1), (0, 1)):
            if context.variant.scheme == "head":
                position = (row, vector_index)
                self._update_argmax(position, convert_sums(*position), scales, group)
            elif context.variant.scheme == "up":
                even = emit_requantization(builder, convert_sums(2 * row, vector_index), scales)
                odd = emit_requantization(builder, convert_sums(2 * row + 1, vector_index), scales)
                self._store_interleaved(even, odd, group, row, vector_index)
            else:
                row_vector_index = builder.sum_terms((self._tile, 2), vector_index)
                address = self._locate_output(group, row, row_vector_index)
                previous = None
                if context.variant.accumulate:
                    previous = builder.load_at(builder.int_vector, *address)
                pixels = emit_requantization(
                    builder, convert_sums(row, vector_index), scales, previous
                )
                builder.store_at(pixels, *address)

    def store_head_outputs(self) -> None:
        """Emit the stores of the uint8 class IDs and any extra output, after the last block."""
        builder = self._context.builder
        arguments = self._context.arguments
        lane_count = self._context.isa.lane_count
        for (row, vector_index), (_, class_variable) in self._argmax.items():
            class_ids = builder.trunc(builder.load(class_variable), ir.VectorType(I8, lane_count))
            target_row = builder.sum_terms((self._context.row_pair, 2), row)
            builder.store_at(
                class_ids,
                arguments.target,
                (target_row, arguments.target_row_stride),
                (self._tile, arguments.target_tile_stride),
                vector_index * lane_count,
            )
        if self._extra_output:
            self._extra_output.store_planes(
                {position: builder.load(maximum) for position, (maximum, _) in self._argmax.items()}
            )

    def _load_resampled_sums(self, group_in_block: ir.Value, channel: int) -> list[list[ir.Value]]:
        """Emit the int32 results of one output channel, as [row][vector].

        For the "up" scheme, the first index is `2 * row + column parity`.
        """
        context = self._context
        builder = context.builder
        output = builder.sum_terms((group_in_block, 4), channel)
        sums = [
            [
                builder.load_at(builder.int_vector, *context.locate_sum(sum_index, output, index))
                for index in (0, 1)
            ]
            for sum_index in range(len(context.scheme.sum_taps))
        ]
        even_lanes = range(0, context.isa.tile_width, 2)
        odd_lanes = range(1, context.isa.tile_width, 2)
        if context.variant.scheme == "winograd":
            # The output transform. It halves sums 1 and 2, whose weights are packed doubled.
            means = [
                builder.ashr(builder.add(sums[1][index], sums[2][index]), builder.int_vector(1))
                for index in (0, 1)
            ]
            first_row = [builder.add(sums[0][index], means[index]) for index in (0, 1)]
            second_row = [
                builder.sub(builder.sub(means[index], sums[2][index]), sums[3][index])
                for index in (0, 1)
            ]
            return [first_row, second_row]
        if context.variant.scheme == "pool":
            left, right = map(builder.emit_max, sums[0], sums[1])
            even = builder.shuffle_lanes(left, right, even_lanes)
            odd = builder.shuffle_lanes(left, right, odd_lanes)
            return [[builder.emit_max(even, odd)]]
        if context.variant.scheme == "stride":
            return [[builder.shuffle_lanes(sums[0][0], sums[0][1], even_lanes)]]
        return sums

    def _locate_output(self, group: ir.Value, row: int, row_vector_index: ir.Value) -> Address:
        """Emit the address of the vector at `row_vector_index` in the pair's output `row`."""
        context = self._context
        builder = context.builder
        target_row = context.row_pair
        if not self._is_downsampling:
            target_row = builder.sum_terms((context.row_pair, 2), row)
        target_tile = builder.lshr(row_vector_index, I64(1))
        vector_index = builder.and_(row_vector_index, I64(1))
        return (
            context.arguments.target,
            (target_row, context.arguments.target_row_stride),
            (target_tile, context.arguments.target_tile_stride),
            (group, 2 * context.vector_bytes),
            (vector_index, context.vector_bytes),
        )

    def _store_interleaved(
        self, even: ir.Value, odd: ir.Value, group: ir.Value, row: int, vector_index: int
    ) -> None:
        """Emit the two stores that interleave the `even` and `odd` columns of an upsampled row."""
        builder = self._context.builder
        lane_count = self._context.isa.lane_count
        for half in (0, 1):
            first_lane = half * lane_count // 2
            lanes = [first_lane + lane // 2 + lane % 2 * lane_count for lane in range(lane_count)]
            pixels = builder.shuffle_lanes(even, odd, lanes)
            row_vector_index = builder.sum_terms((self._tile, 4), 2 * vector_index + half)
            builder.store_at(pixels, *self._locate_output(group, row, row_vector_index))

    def _update_argmax(
        self,
        position: tuple[int, int],
        sums: list[ir.Value],
        scales: list[ir.Value],
        group: ir.Value,
    ) -> None:
        """Emit the argmax's update at `position` with four classes. A tie keeps the lower ID."""
        builder = self._context.builder
        variables = self._argmax[position]
        max_variable, _ = variables
        for channel, (channel_sum, scale) in enumerate(zip(sums, scales, strict=True)):
            logits = builder.fmul(channel_sum, scale)
            class_id = builder.sum_terms((group, 4), channel)
            if self._extra_output:
                self._extra_output.save_logits(logits, class_id, position)
            class_ids = builder.broadcast_scalar(builder.trunc(class_id, I32))
            is_greater = builder.fcmp_ordered(">", logits, builder.load(max_variable))
            for variable, value in zip(variables, (logits, class_ids), strict=True):
                builder.store(builder.select(is_greater, value, builder.load(variable)), variable)
