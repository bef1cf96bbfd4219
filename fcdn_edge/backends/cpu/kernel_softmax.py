"""The head's extra output: the logits, or the softmax probability of the winning class.

Each row of the head's target holds the mask's bytes, and then one float32 row for each plane of
the extra output. A float32 row has as many pixels as the mask's row.
"""

from __future__ import annotations

import math

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I64, Emitter
from fcdn_edge.backends.cpu.kernel_context import Address, KernelContext
from fcdn_edge.ir.plan import count_output_planes

_MIN_EXPONENT = -64.0  # 2^-64 is negligible in a sum of at least 1, and far from subnormal
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_MANTISSA_BIT_COUNT = 23
# 2^x for |x| <= 0.5, highest power first, within 3e-6. The constant term makes 2^0 exactly 1.
_EXP2_COEFFICIENTS = (0.009582850, 0.05590642, 0.24024099, 0.69312420, 1.0)


class ExtraOutputEmitter:
    """Keeps the logits of tile index `tile` on the stack, and emits the head's extra output."""

    def __init__(self, context: KernelContext, tile: ir.Value) -> None:
        builder = context.builder
        self._context = context
        self._tile = tile
        padded_class_count = -(-context.variant.class_count // 4) * 4
        with builder.goto_entry_block():
            logits = builder.alloca(builder.float_vector, 4 * padded_class_count)
        self._logits_address = builder.ptrtoint(logits, I64)

    def save_logits(self, logits: ir.Value, class_id: ir.Value, position: tuple[int, int]) -> None:
        """Emit the store of one class's `logits`, at the (row, vector index) `position`."""
        self._context.builder.store_at(logits, *self._locate_logits(class_id, position))

    def store_planes(self, maxima: dict[tuple[int, int], ir.Value]) -> None:
        """Emit the stores of the output, given the maximum logit at each position."""
        builder = self._context.builder
        variant = self._context.variant
        float_vector = builder.float_vector
        totals = {position: builder.declare_variable(float_vector(0.0)) for position in maxima}
        with builder.emit_loop(0, variant.class_count) as class_id:
            for position, maximum in maxima.items():
                logits = builder.load_at(float_vector, *self._locate_logits(class_id, position))
                if variant.extra_output == "logits":
                    builder.store_at(logits, *self._locate_output(class_id, position))
                else:
                    term = emit_exp(builder, builder.fsub(logits, maximum))
                    total = totals[position]
                    builder.store(builder.fadd(builder.load(total), term), total)
        if variant.extra_output == "confidence":
            for position, total in totals.items():
                confidence = builder.fdiv(float_vector(1.0), builder.load(total))
                builder.store_at(confidence, *self._locate_output(I64(0), position))

    def _locate_logits(self, class_id: ir.Value, position: tuple[int, int]) -> Address:
        row, vector_index = position
        vector_bytes = self._context.vector_bytes
        offset = (2 * row + vector_index) * vector_bytes
        return self._logits_address, (class_id, 4 * vector_bytes), offset

    def _locate_output(self, plane: ir.Value, position: tuple[int, int]) -> Address:
        context = self._context
        builder = context.builder
        row, vector_index = position
        plane_count = count_output_planes(context.variant.extra_output, context.variant.class_count)
        row_stride = context.arguments.target_row_stride
        mask_row_bytes = builder.udiv(row_stride, I64(1 + 4 * plane_count))
        return (
            context.arguments.target,
            (builder.sum_terms((context.row_pair, 2), row), row_stride),
            (builder.sum_terms(1, (plane, 4)), mask_row_bytes),
            (builder.sum_terms((self._tile, 2), vector_index), context.vector_bytes),
        )


def emit_exp(builder: Emitter, values: ir.Value) -> ir.Value:
    """Emit `exp(values)` for a float vector with no positive element.

    `llvm.exp` would call the C library once per lane.
    """
    float_vector = builder.float_vector
    exponent = builder.fmul(values, float_vector(math.log2(math.e)))
    minimum = float_vector(_MIN_EXPONENT)
    exponent = builder.select(builder.fcmp_ordered(">", exponent, minimum), exponent, minimum)
    biased = builder.fadd(exponent, float_vector(_ROUNDING_BIAS))
    fraction = builder.fsub(exponent, builder.fsub(biased, float_vector(_ROUNDING_BIAS)))
    power = float_vector(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        power = builder.emit_fma(power, fraction, float_vector(coefficient))
    # The shift discards the bias, and moves the integer part to the exponent's bits.
    int_vector = builder.int_vector
    integer_part = builder.shl(builder.bitcast(biased, int_vector), int_vector(_MANTISSA_BIT_COUNT))
    bits = builder.add(builder.bitcast(power, int_vector), integer_part)
    return builder.bitcast(bits, float_vector)
