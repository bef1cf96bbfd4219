"""The second phase of a kernel: accumulates the products of staged pixels and packed weights."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I32, I64, Term
from fcdn_edge.backends.cpu.isa import widen_int16_sums
from fcdn_edge.backends.cpu.kernel_context import KernelContext
from fcdn_edge.backends.cpu.weight_packing import Tap

OUTLIER_BYTES = 12  # three int32 fields: tap offset, output index and weights


def emit_accumulation(context: KernelContext, tile: ir.Value, weight_cursor: ir.Value) -> None:
    """Emit code that stores all the int32 sums of one block in scratch memory.

    Args:
        context: The kernel to emit into.
        tile: The index of the staged tile.
        weight_cursor: The variable with the address of the block's packed weights. The code
            advances it to the next block.
    """
    builder = context.builder
    isa = context.isa
    # The end of a row, or an entire row at a deep level, may fit in one vector.
    first_vector_stop = builder.sum_terms((tile, isa.tile_width), isa.lane_count)
    fits_one_vector = builder.icmp_signed("<=", context.arguments.column_count, first_vector_stop)
    with builder.if_else(fits_one_vector, likely=False) as branches:
        for vector_count, branch in enumerate(branches, 1):
            with branch:
                for sum_index in range(len(context.scheme.sum_taps)):
                    emitter = _SumEmitter(context, tile, weight_cursor, sum_index, vector_count)
                    if isa.has_int16_sums and not context.variant.has_int16_pixels:
                        emitter.accumulate_int16()
                    else:
                        emitter.accumulate_int32()


@dataclass(frozen=True)
class _SumEmitter:
    """Emits sum `sum_index` of one block, for the first `vector_count` vectors of a tile."""

    context: KernelContext
    tile: ir.Value
    weight_cursor: ir.Value
    sum_index: int
    vector_count: int

    def accumulate_int32(self) -> None:
        """Emit one loop over all groups, which keeps the int32 sums in registers."""
        context = self.context
        if context.isa.has_matrix_product:
            sums = self._accumulate_group_pairs()
        else:
            sums = self._accumulate_groups(0, context.slots_per_plane)
        for output, vectors in enumerate(sums):
            for vector_index, vector in enumerate(vectors):
                address = context.locate_sum(self.sum_index, output, vector_index)
                context.builder.store_at(vector, *address)

    def accumulate_int16(self) -> None:
        """Emit a loop over the runs, then one over the outliers, that `pack_int16_runs` packed."""
        context = self.context
        builder = context.builder
        block_size = context.variant.block_size
        group_count = context.arguments.group_count
        vector_indices = list(product(range(block_size), range(self.vector_count)))

        header = builder.load(self.weight_cursor)
        run_length = builder.sext(builder.load_at(I32, header, 0), I64)
        outlier_count = builder.sext(builder.load_at(I32, header, 4), I64)
        for output, vector_index in vector_indices:
            initial_sum = builder.broadcast_scalar(builder.load_at(I32, header, 8 + 4 * output))
            builder.store_at(initial_sum, *context.locate_sum(self.sum_index, output, vector_index))
        builder.store(builder.sum_terms(header, 8 + 4 * block_size), self.weight_cursor)

        with builder.emit_loop(0, group_count, run_length) as first_group:
            run_group_count = builder.emit_min(run_length, builder.sub(group_count, first_group))
            sums = self._accumulate_groups(first_group, run_group_count)
            for output, vector_index in vector_indices:
                self._add_int16_sums(output, vector_index, sums[output][vector_index])
        self._accumulate_outliers(outlier_count)

    def _accumulate_outliers(self, outlier_count: ir.Value) -> None:
        """Emit a loop that adds each outlier's products, and advance the cursor past them."""
        builder = self.context.builder
        outliers = builder.load(self.weight_cursor)
        outliers_end = builder.sum_terms(outliers, (outlier_count, OUTLIER_BYTES))
        builder.store(outliers_end, self.weight_cursor)
        with (
            builder.if_then(builder.icmp_signed(">", outlier_count, I64(0))),
            builder.emit_loop(0, outlier_count) as outlier_index,
        ):
            tap_offset, output, word = (
                builder.load_at(I32, outliers, (outlier_index, OUTLIER_BYTES), 4 * field)
                for field in range(3)
            )
            pixels = self._load_staged_pixels((0, 0), I64(0), builder.sext(tap_offset, I64))
            for vector_index, vector in enumerate(pixels):
                output_index = builder.sext(output, I64)
                weights = builder.broadcast_scalar(word)
                sums = self.context.emit_dot(builder, builder.int_vector(0), vector, weights)
                self._add_int16_sums(output_index, vector_index, sums)

    def _add_int16_sums(self, output: int | ir.Value, vector_index: int, sums: ir.Value) -> None:
        """Emit code that widens `sums` and adds them to their int32 totals in scratch memory."""
        builder = self.context.builder
        address = self.context.locate_sum(self.sum_index, output, vector_index)
        totals = builder.load_at(builder.int_vector, *address)
        builder.store_at(builder.add(totals, widen_int16_sums(builder, sums)), *address)

    def _accumulate_groups(
        self, first_group: int | ir.Value, group_count: ir.Value
    ) -> list[list[ir.Value]]:
        """Emit the sums [output][vector] over `group_count` groups, starting at `first_group`.

        The code advances the cursor past the initial sums and the weights that it reads.
        """
        context = self.context
        builder = context.builder
        block_size = context.variant.block_size
        taps = context.scheme.sum_taps[self.sum_index]
        group_bytes = 4 * block_size * len(taps)

        base = builder.load(self.weight_cursor)
        initial_sums = [
            builder.broadcast_scalar(builder.load_at(I32, base, 4 * output))
            for output in range(block_size)
        ]
        accumulators = [
            [builder.declare_variable(initial_sum) for _ in range(self.vector_count)]
            for initial_sum in initial_sums
        ]
        with builder.emit_loop(0, group_count) as iteration:
            group = builder.sum_terms(first_group, iteration)
            context.prefetch_weights(base, (iteration, group_bytes))
            context.prefetch_next_input(self.tile, group, self.sum_index)
            for tap_index, tap in enumerate(taps):
                pixels = self._load_staged_pixels(tap, group)
                for output, variables in enumerate(accumulators):
                    word_index = block_size * (1 + tap_index) + output  # after the initial sums
                    weights = self._broadcast_weights(base, (iteration, group_bytes), word_index)
                    self._add_products(variables, pixels, weights)
        weights_end = builder.sum_terms(base, 4 * block_size, (group_count, group_bytes))
        builder.store(weights_end, self.weight_cursor)
        return [[builder.load(variable) for variable in variables] for variables in accumulators]

    def _accumulate_group_pairs(self) -> list[list[ir.Value]]:
        """Emit `_accumulate_groups` of all groups, with matrix products of two groups at a time."""
        context = self.context
        builder = context.builder
        block_size = context.variant.block_size
        taps = context.scheme.sum_taps[self.sum_index]
        pair_bytes = 8 * block_size * len(taps)
        pair_count = builder.divide_rounding_up(context.arguments.group_count, 2)

        base = builder.load(self.weight_cursor)
        accumulators = []  # [output pair][pixel pair]
        for output in range(0, block_size, 2):
            words = builder.load_at(builder.int_vector, base, 4 * output)
            initial_sums = builder.shuffle_lanes(words, words, (0, 0, 1, 1))
            accumulators.append(
                [builder.declare_variable(initial_sums) for _ in range(2 * self.vector_count)]
            )
        with builder.emit_loop(0, pair_count) as pair:
            groups = [builder.sum_terms((pair, 2), index) for index in (0, 1)]
            for group in groups:
                context.prefetch_next_input(self.tile, group, self.sum_index)
            for tap_index, tap in enumerate(taps):
                vectors = (self._load_staged_pixels(tap, group) for group in groups)
                pixels = [
                    builder.shuffle_lanes(first, second, lanes)
                    for first, second in zip(*vectors, strict=True)
                    for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))
                ]
                for index, variables in enumerate(accumulators):
                    offset = 4 * block_size * (1 + 2 * tap_index) + 16 * index
                    weights = builder.load_at(builder.int_vector, base, (pair, pair_bytes), offset)
                    self._add_products(variables, pixels, weights)
        weights_end = builder.sum_terms(base, 4 * block_size, (pair_count, pair_bytes))
        builder.store(weights_end, self.weight_cursor)
        return [
            [
                builder.shuffle_lanes(builder.load(left), builder.load(right), lanes)
                for left, right in zip(variables[::2], variables[1::2], strict=True)
            ]
            for variables in accumulators
            for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def _add_products(
        self, variables: list[ir.Value], pixels: list[ir.Value], weights: ir.Value
    ) -> None:
        """Emit the dot product of `weights` and each of `pixels`, into its one of `variables`."""
        builder = self.context.builder
        for variable, vector in zip(variables, pixels, strict=True):
            sums = self.context.emit_dot(builder, builder.load(variable), vector, weights)
            builder.store(sums, variable)

    def _load_staged_pixels(self, tap: Tap, group: ir.Value, *offset: Term) -> list[ir.Value]:
        """Emit loads of the pixel vectors of `tap` and `group`, displaced by `offset` bytes."""
        context = self.context
        builder = context.builder
        plane, column_offset = tap
        column_bytes = 4 * (column_offset - context.lookahead)
        address = (*context.locate_slot(plane, group), column_bytes, *offset)
        return [
            builder.load_at(builder.int_vector, *address, vector_index * context.vector_bytes)
            for vector_index in range(self.vector_count)
        ]

    def _broadcast_weights(self, base: ir.Value, offset: Term, word_index: int) -> ir.Value:
        """Emit a vector with the word at `word_index` from `base + offset` in every lane."""
        builder = self.context.builder
        if self.context.isa.lane_count > 4:
            return builder.broadcast_scalar(builder.load_at(I32, base, offset, 4 * word_index))
        # Arm's sdot can index one lane of a register, so one load serves four words.
        words = builder.load_at(builder.int_vector, base, offset, 16 * (word_index // 4))
        return builder.shuffle_lanes(words, words, [word_index % 4] * 4)
