"""The first phase of a kernel: activates and pads one input tile, and stores it as planes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from llvmlite import ir

from fcdn_edge.backends.cpu.ir_builder import I8, I16, I32, I64, Emitter, Term
from fcdn_edge.backends.cpu.kernel_context import Address, KernelContext
from fcdn_edge.backends.cpu.weight_packing import (
    ACTIVATION_WORD_COUNT,
    STRIDED_STEM_SCHEMES,
    Variant,
    list_stem_bytes,
)


def emit_staging(context: KernelContext, tile: ir.Value) -> None:
    """Emit code that fills every staging slot from the input rows, at tile index `tile`."""
    if context.variant.scheme in STRIDED_STEM_SCHEMES:
        _emit_strided_staging(context, tile)
        return
    builder = context.builder
    arguments = context.arguments
    rows, row_addresses = zip(
        *map(context.locate_input_row, context.scheme.row_offsets), strict=True
    )
    tile_addresses = [
        builder.sum_terms(address, (tile, arguments.source_tile_stride))
        for address in row_addresses
    ]
    masks = _emit_bounds_masks(context, tile, rows)
    with builder.emit_loop(0, arguments.group_count) as group:
        pixels = [
            vector for address in tile_addresses for vector in _load_tile(context, address, group)
        ]
        if context.variant.has_relu:
            for activate in iterate_activations(
                builder, context.variant, arguments.activation, group
            ):
                activations = list(map(activate, pixels))
                _store_planes(context, group, activations, masks, builder.int_vector(0))
        else:
            padding = builder.load_at(I32, arguments.activation, (group, 4 * ACTIVATION_WORD_COUNT))
            _store_planes(context, group, pixels, masks, builder.broadcast_scalar(padding))


def _emit_strided_staging(context: KernelContext, tile: ir.Value) -> None:
    """Emit code that stages the taps of the target's `tile`, as `list_stem_bytes` arranges them.

    The source is the image, whose rows are contiguous, and whose margins contain the padding.
    """
    builder = context.builder
    vector_bytes = context.vector_bytes
    int_vector = builder.int_vector
    offsets = context.scheme.row_offsets
    taps = list(product(offsets, offsets))

    def load_tap(tap_index: int, vector_index: ir.Value) -> ir.Value:
        row_offset, column_offset = taps[tap_index]
        _, row_address = context.locate_input_row(row_offset)
        address = (row_address, (tile, 4 * vector_bytes), (vector_index, 2 * vector_bytes))
        left, right = (
            builder.load_at(int_vector, *address, 4 * column_offset + offset)
            for offset in (0, vector_bytes)
        )
        return builder.shuffle_lanes(left, right, range(0, context.isa.tile_width, 2))

    with builder.emit_loop(0, 2) as vector_index:
        for group, fourth_byte in enumerate(list_stem_bytes(len(offsets))[:, 3].tolist()):
            pixels = load_tap(group, vector_index)
            if fourth_byte >= 0:
                tap_index, channel = divmod(fourth_byte, 3)
                if not channel:
                    other_tap = load_tap(tap_index, vector_index)
                shifted = builder.shl(other_tap, int_vector(24 - 8 * channel))
                pixels = builder.or_(
                    builder.and_(pixels, int_vector(0xFFFFFF)),
                    builder.and_(shifted, int_vector(-(1 << 24))),
                )
            stage_vector(context, pixels, group, vector_index)


def stage_vector(context: KernelContext, pixels: ir.Value, group: Term, vector_index: Term) -> None:
    """Emit the store of one vector of `pixels`, for a scheme that stages one plane."""
    (plane,) = _transform_rows(context, [context.builder.reinterpret_vector(pixels, I8)])
    _store_vector(context, plane, 0, group, vector_index)


def iterate_activations(
    builder: Emitter, variant: Variant, activation: ir.Value, group: ir.Value
) -> Iterator[Callable[[ir.Value], ir.Value]]:
    """Emit a branch on whether `group` has unit multipliers, and yield within each of its arms.

    Each yielded function emits that arm's activation of one vector. `activation` is the address of
    `PackedWeights.activation`. A plain ReLU needs no branch, and yields once, as does a variant
    without an activation.
    """
    if not variant.has_relu:
        yield lambda pixels: pixels
        return
    if variant.has_plain_relu:
        yield partial(_emit_plain_relu, builder)
        return
    *words, unit_flag = (
        builder.load_at(I32, activation, (group, 4 * ACTIVATION_WORD_COUNT), 4 * word_index)
        for word_index in range(1, ACTIVATION_WORD_COUNT)
    )
    constants = list(map(builder.broadcast_scalar, words))
    with builder.if_else(builder.icmp_signed("!=", unit_flag, I32(0))) as branches:
        for branch, has_unit_multipliers in zip(branches, (True, False), strict=True):
            with branch:
                yield partial(_emit_activation, builder, constants, has_unit_multipliers)


def _emit_bounds_masks(
    context: KernelContext, tile: ir.Value, rows: tuple[ir.Value, ...]
) -> list[ir.Value]:
    """Emit, for both vectors of each of `rows`, the mask of the lanes inside the frame."""
    builder = context.builder
    arguments = context.arguments
    lane_count = context.isa.lane_count
    first_column = builder.sum_terms((tile, context.isa.tile_width), context.lookahead)
    first_columns = builder.broadcast_scalar(builder.trunc(first_column, I32))
    column_vectors = [
        builder.add(first_columns, builder.int_vector(list(range(start, start + lane_count))))
        for start in (0, lane_count)
    ]
    # A row outside the frame has width 0. Unsigned comparisons also reject negative indices.
    row_widths = [
        builder.select(
            builder.icmp_unsigned("<", row, arguments.source_height), arguments.source_width, I64(0)
        )
        for row in rows
    ]
    return [
        builder.icmp_unsigned("<", columns, builder.broadcast_scalar(builder.trunc(width, I32)))
        for width in row_widths
        for columns in column_vectors
    ]


def _load_tile(context: KernelContext, tile_address: ir.Value, group: ir.Value) -> list[ir.Value]:
    """Emit the two vectors of `group` in one row's tile, advanced by `context.lookahead` pixels."""
    builder = context.builder
    address = (tile_address, (group, 2 * context.vector_bytes))
    vectors = [
        builder.load_at(builder.int_vector, *address, offset)
        for offset in (0, context.vector_bytes)
    ]
    if not context.lookahead:
        return vectors
    next_tile_offset = context.arguments.source_tile_stride
    vectors.append(builder.load_at(builder.int_vector, *address, next_tile_offset))
    shifted_lanes = range(1, context.isa.lane_count + 1)
    return [builder.shuffle_lanes(vectors[i], vectors[i + 1], shifted_lanes) for i in (0, 1)]


def _emit_plain_relu(builder: Emitter, pixels: ir.Value) -> ir.Value:
    """Emit the ReLU of one vector of `pixels`, whose bytes are the plan's integers plus 128."""
    stored = builder.reinterpret_vector(pixels, I8)
    name = f"llvm.usub.sat.v{stored.type.count}i8"
    activations = builder.call_intrinsic(name, stored.type, stored, stored.type(-128))
    return builder.reinterpret_vector(activations, I32)


def _emit_activation(
    builder: Emitter, constants: list[ir.Value], has_unit_multipliers: bool, pixels: ir.Value
) -> ir.Value:
    """Emit the fixed-point affine transform and ReLU of one vector of `pixels`.

    `constants` are words 1 to 7 of the group's `PackedWeights.activation`, broadcast.
    """
    minimum, maximum, addend = (builder.reinterpret_vector(word, I8) for word in constants[:3])
    clamped = builder.emit_max(builder.reinterpret_vector(pixels, I8), minimum, signed=False)
    clamped = builder.emit_min(clamped, maximum, signed=False)
    if has_unit_multipliers:
        return builder.reinterpret_vector(builder.add(clamped, addend), I32)
    even_multiplier, odd_multiplier, even_addend, odd_addend = (
        builder.reinterpret_vector(word, I16) for word in constants[3:]
    )
    channel_pairs = builder.reinterpret_vector(clamped, I16)
    int16_vector = channel_pairs.type
    even = builder.and_(channel_pairs, int16_vector(0xFF))
    even = builder.add(builder.mul(even, even_multiplier), even_addend)
    odd = builder.lshr(channel_pairs, int16_vector(8))
    odd = builder.add(builder.mul(odd, odd_multiplier), odd_addend)
    # The result of each channel is the high byte of its 16-bit value.
    low_bytes = builder.lshr(even, int16_vector(8))
    high_bytes = builder.and_(odd, int16_vector(-256))
    return builder.reinterpret_vector(builder.or_(low_bytes, high_bytes), I32)


def _store_planes(
    context: KernelContext,
    group: ir.Value,
    pixels: list[ir.Value],
    masks: list[ir.Value],
    padding: ir.Value,
) -> None:
    """Emit the stores to the slots of `group`, with `padding` in the lanes that `masks` exclude.

    `pixels` and `masks` contain two vectors for each input row, in row order.
    """
    builder = context.builder
    padded_pixels = [
        builder.reinterpret_vector(builder.select(mask, vector, padding), I8)
        for mask, vector in zip(masks, pixels, strict=True)
    ]
    if context.lookahead:
        # The last two pixels (8 bytes) of the previous tile become the left halo of this tile.
        planes = range(len(context.scheme.row_offsets))
        for slot in (slot for plane in planes for slot in _locate_slots(context, plane, group)):
            builder.store_at(builder.load_at(I64, *slot, 2 * context.vector_bytes - 8), *slot, -8)
    for vector_index in (0, 1):
        for plane, vector in enumerate(_transform_rows(context, padded_pixels[vector_index::2])):
            _store_vector(context, vector, plane, group, vector_index)


def _store_vector(
    context: KernelContext, vector: ir.Value, plane: int, group: Term, vector_index: Term
) -> None:
    """Emit the store of one byte `vector` of a tile, in the slots of `plane` and `group`."""
    vectors = [vector]
    if context.variant.has_int16_pixels:
        (even,), (odd,) = widen_channels(context.builder, vectors)
        vectors = [even, odd]
    for slot, part in zip(_locate_slots(context, plane, group), vectors, strict=True):
        context.builder.store_at(part, *slot, (vector_index, context.vector_bytes))


def _locate_slots(context: KernelContext, plane: int, group: Term) -> list[Address]:
    slot_count = context.variant.slots_per_group
    return [
        context.locate_slot(plane, context.builder.sum_terms((group, slot_count), index))
        for index in range(slot_count)
    ]


def widen_channels(builder: Emitter, vectors: list[ir.Value]) -> list[list[ir.Value]]:
    """Emit the even channels of each of the uint8 `vectors` as int16, then their odd channels."""
    words = [builder.reinterpret_vector(vector, I16) for vector in vectors]
    return [
        [builder.and_(word, word.type(0xFF)) for word in words],
        [builder.lshr(word, word.type(8)) for word in words],
    ]


def _transform_rows(context: KernelContext, rows: list[ir.Value]) -> list[ir.Value]:
    """Emit one byte vector per plane from one per input row, in the pixel type of the ISA."""
    builder = context.builder
    planes = rows
    if context.variant.scheme == "winograd":
        above, first, second, below = rows
        planes = [
            builder.sub(above, second),
            builder.add(first, second),
            builder.sub(second, first),
            builder.sub(first, below),
        ]
    sign_flips = context.variant.get_sign_flips(context.isa)
    return [
        builder.xor(plane, plane.type(-128)) if flip else plane
        for plane, flip in zip(planes, sign_flips, strict=False)
    ]
