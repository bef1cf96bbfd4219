"""Generates the kernel of a linear step, which also decides whether the frame exits there.

The target begins with a header of HEADER_BYTES, and the float32 logits follow it. The header's
first int32 is 0 until a frame exits, and then 1 plus the exit's index.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import F32, I8, I32, Emitter
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.kernel_context import load_arguments
from fcdn_edge.backends.cpu.kernel_softmax import emit_exp
from fcdn_edge.backends.cpu.weight_packing import PackedWeights, Variant, create_variant
from fcdn_edge.ir.plan import Step

HEADER_BYTES = 64
BLOCK_SIZE = 32  # a multiple of every lane count
_PADDING_LOGIT = -1e30


def count_logits_bytes(class_count: int) -> int:
    """Return the size of the target of a linear step with `class_count` outputs."""
    return HEADER_BYTES + 4 * (class_count + -class_count % BLOCK_SIZE)


def pack_linear(step: Step, exit_index: int) -> PackedWeights:
    """Pack the linear `step`, which is exit `exit_index`.

    `weights` is the float32 threshold and the int32 header value, then for each block its float32
    biases and its int8 weights as [input, output].
    """
    padding = (0, -step.target.channels % BLOCK_SIZE)
    weight = np.pad(step.weight[:, :, 0, 0], [padding, (0, 0)])
    bias = np.pad(step.bias.astype(np.float32), padding, constant_values=_PADDING_LOGIT)
    blocks = weight.reshape(-1, BLOCK_SIZE, step.source.channels).transpose(0, 2, 1).copy()
    words = np.c_[
        bias.view(np.int32).reshape(-1, BLOCK_SIZE), blocks.reshape(len(blocks), -1).view(np.int32)
    ]
    threshold = np.array([step.exit_threshold or 0], np.float32).view(np.int32)
    return PackedWeights(
        create_variant(step, step.operator, BLOCK_SIZE),
        weights=np.concatenate([threshold, [1 + exit_index], words.ravel()], dtype=np.int32),
        scales=np.pad(np.asarray(step.weight_scale), padding, constant_values=1),
        activation=np.zeros((step.source.channels // 4, 1), np.int32),
    )


def build_linear_module(variant: Variant, isa: Isa) -> ir.Module:
    """Return the kernel of "linear", which has one work item."""
    builder = Emitter(3, isa.lane_count)
    arguments = load_arguments(builder, builder.function.args[0])
    float_vector = builder.float_vector
    byte_vector = ir.VectorType(I8, isa.lane_count)
    first_outputs = range(0, BLOCK_SIZE, isa.lane_count)
    input_count = builder.sum_terms((arguments.group_count, 4))
    logits_address = builder.sum_terms(arguments.target, HEADER_BYTES)

    def emit_float_max(left: ir.Value, right: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", left, right), left, right)

    maxima = builder.declare_variable(float_vector(_PADDING_LOGIT))
    with builder.emit_loop(0, arguments.block_count) as block:
        block_bytes = builder.sum_terms((input_count, BLOCK_SIZE), 4 * BLOCK_SIZE)
        base = builder.sum_terms(arguments.weights, 8, (block, block_bytes))
        sums = {
            output: builder.declare_variable(builder.load_at(float_vector, base, 4 * output))
            for output in first_outputs
        }
        with builder.emit_loop(0, input_count) as index:
            value = builder.broadcast_scalar(builder.load_at(F32, arguments.source, (index, 4)))
            for output, variable in sums.items():
                offset = 4 * BLOCK_SIZE + output
                weights = builder.load_at(byte_vector, base, (index, BLOCK_SIZE), offset)
                weights = builder.sitofp(weights, float_vector)
                builder.store(builder.emit_fma(weights, value, builder.load(variable)), variable)
        for output, variable in sums.items():
            offset = builder.sum_terms((block, 4 * BLOCK_SIZE), 4 * output)
            scales = builder.load_at(float_vector, arguments.scales, offset)
            logits = builder.fmul(builder.load(variable), scales)
            builder.store_at(logits, logits_address, offset)
            builder.store(emit_float_max(logits, builder.load(maxima)), maxima)

    maximum = builder.reduce_lanes(emit_float_max, builder.load(maxima))
    totals = builder.declare_variable(float_vector(0.0))
    with builder.emit_loop(0, (arguments.block_count, BLOCK_SIZE), isa.lane_count) as output:
        logits = builder.load_at(float_vector, logits_address, (output, 4))
        terms = emit_exp(builder, builder.fsub(logits, maximum))
        builder.store(builder.fadd(builder.load(totals), terms), totals)
    total = builder.extract_element(
        builder.reduce_lanes(builder.fadd, builder.load(totals)), I32(0)
    )
    threshold = builder.load_at(F32, arguments.weights)
    with builder.if_then(builder.fcmp_unordered(">=", builder.fdiv(F32(1), total), threshold)):
        header = builder.get_pointer(I32, arguments.target)
        builder.store_atomic(builder.load_at(I32, arguments.weights, 4), header, "release", 4)
    builder.ret_void()
    return builder.module
