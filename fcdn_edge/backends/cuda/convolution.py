# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
"""The Triton functions that load features and compute a tile's int32 sums, for `kernel.py`.

Each returns the sums of two output rows, so a 3x3 step loads and activates four input rows instead
of six. A step with a stride has only the upper row. These parameters are common to the functions:

- `x` and `top` [position, 1]: the input column, and the first input row.
- `top_pointers` [position, 1]: the address of the first input channel at (x, top).
- `is_valid` [position, 1]: whether the position exists.
- `weights` [1, output]: the address of each output's first weight.

`launches.Arguments` describes the others.
"""

import triton
import triton.language as tl

# The activation of four packed bytes. Operands: $0 result, $1 features, $2 a byte mask, $3 to $6
# multipliers, $7 to $10 addends. The high byte of a saturated int16 is the clamped quotient.
ACTIVATE_PTX = tl.constexpr("""{
.reg .b32 a, b, c, d, signs;
and.b32 a, $3, 0xffff; shl.b32 b, $4, 16; and.b32 c, $5, 0xffff; shl.b32 d, $6, 16;
dp2a.lo.s32.s32 a, a, $1, $7; dp2a.lo.s32.s32 b, b, $1, $8;
dp2a.hi.s32.s32 c, c, $1, $9; dp2a.hi.s32.s32 d, d, $1, $10;
cvt.pack.sat.s16.s32 a, b, a; cvt.pack.sat.s16.s32 c, d, c;
prmt.b32 signs, a, c, 0xfdb9; prmt.b32 a, a, c, 0x7531;
not.b32 signs, signs; and.b32 a, a, signs; and.b32 $0, a, $2;
}""")


@triton.jit
def convolve_image(
    top_pointers, x, top, is_valid, weights, zero_points, width, height, KERNEL_SIZE: tl.constexpr,
):  # fmt: skip
    """Return one output row's sums of a stem, whose inputs are the bytes of an RGB patch.

    Padding is the values at `zero_points`, and 128 is subtracted from every input.
    """
    ROW_BYTES: tl.constexpr = 3 * KERNEL_SIZE
    PATCH_BYTES: tl.constexpr = ROW_BYTES * KERNEL_SIZE
    PADDING: tl.constexpr = KERNEL_SIZE // 2
    sums = tl.zeros((x.shape[0], weights.shape[1]), tl.int32)
    for first_byte in range(0, PATCH_BYTES, 32):  # unrolled, a 7x7 stem uses every register
        lanes = first_byte + tl.arange(0, 32)
        zero_point = tl.load(zero_points + lanes)[None, :]
        matrix = tl.load(weights + lanes[:, None])
        lane = lanes[None, :]
        column = x + lane % ROW_BYTES // 3 - PADDING
        row = top + lane // ROW_BYTES
        mask = is_valid & (lane < PATCH_BYTES) & (column >= 0) & (column < width)
        mask = mask & (row >= 0) & (row < height)
        offset = lane // ROW_BYTES * 3 * width + lane % ROW_BYTES - 3 * PADDING
        pixels = tl.load(top_pointers + offset, mask, 0).to(tl.int32)
        patch = (tl.where(mask, pixels & 255, zero_point) - 128).to(tl.int8)
        sums = tl.dot(patch, matrix, sums, out_dtype=tl.int32)
    return sums


@triton.jit
def load_row(
    pointers, mask, multiplier, addend,
    ACTIVATE: tl.constexpr, USE_PTX: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """Return one input row as int8 [position, input], activated and then padded outside `mask`."""
    row = tl.load(pointers, mask, 0, cache_modifier=CACHE)
    if ACTIVATE and USE_PTX:
        operands = [row, tl.where(mask, -1, 0).to(tl.int8), multiplier, addend]
        CONSTRAINTS: tl.constexpr = "=r,r,r,r,r,r,r,r,r,r,r"
        row = tl.inline_asm_elementwise(ACTIVATE_PTX, CONSTRAINTS, operands, tl.int8, True, 4)
    elif ACTIVATE:
        affine = row.to(tl.int32) * multiplier + addend
        row = tl.where(mask, tl.minimum(tl.maximum(affine >> 8, 0), 127), 0).to(tl.int8)
    return row


@triton.jit
def accumulate_slices(
    upper_sums, lower_sums, start, stop, top_pointers, x, top, is_valid, weights, activation,
    source_pitch, weight_pitch, weight_plane_pitch, source_width, source_height,
    MODE: tl.constexpr, KERNEL_SIZE: tl.constexpr, ACTIVATE: tl.constexpr, USE_PTX: tl.constexpr,
    INPUT_COUNT: tl.constexpr, SPLIT_COUNT: tl.constexpr,
):  # fmt: skip
    """Add the products of the slices from `start` to `stop` to both rows' sums, and return them.

    A slice is one kernel column of INPUT_COUNT input channels, and slices are ordered by channel.
    The sums are [position, output]. If SPLIT_COUNT is above 1, they have a leading axis of that
    length, along which the warps process different slices.
    """
    lane = tl.arange(0, INPUT_COUNT)
    # Split tiles load features before `gdc_wait`, when an L1 cache can hold stale values.
    CACHE: tl.constexpr = ".cg" if SPLIT_COUNT > 1 else ""
    HAS_LOWER_ROW: tl.constexpr = MODE != "stride"
    for first_index in range(start, stop, SPLIT_COUNT):
        index = first_index
        column_mask = is_valid
        if SPLIT_COUNT > 1:
            indices = first_index + tl.arange(0, SPLIT_COUNT)[:, None, None]
            column_mask = is_valid & (indices < stop)
            index = tl.minimum(indices, stop - 1)
        if MODE == "up":  # odd columns have one tap, and even columns have two
            is_even = 1 - tl.program_id(2)
            dx = -(index & is_even)
            kernel_column = tl.program_id(2) - 2 * dx
            first_channel = (index >> is_even) * INPUT_COUNT
        else:
            kernel_column = index % KERNEL_SIZE
            dx = kernel_column - KERNEL_SIZE // 2
            first_channel = index // KERNEL_SIZE * INPUT_COUNT
        column_mask = column_mask & (x + dx >= 0) & (x + dx < source_width)
        input_channel = first_channel + lane[None, :]
        tap_pointers = top_pointers + (dx * source_pitch + input_channel)
        multiplier = tl.load(activation + input_channel)
        addend = tl.load(activation + weight_pitch + input_channel)
        weight_offset = kernel_column * KERNEL_SIZE * weight_plane_pitch + first_channel
        weight_pointers = weights + (weight_offset + lane[:, None])

        for dy in tl.static_range(2 if MODE == "up" else KERNEL_SIZE + HAS_LOWER_ROW):
            mask = column_mask & (top + dy >= 0) & (top + dy < source_height)
            row_pointers = tap_pointers + dy * source_width * source_pitch
            row = load_row(row_pointers, mask, multiplier, addend, ACTIVATE, USE_PTX, CACHE)
            if HAS_LOWER_ROW and dy > 0:
                lower_offset = (1 if MODE == "up" else dy - 1) * weight_plane_pitch
                lower_weights = tl.load(weight_pointers + lower_offset)
                lower_sums = tl.dot(row, lower_weights, lower_sums, out_dtype=tl.int32)
            if dy < KERNEL_SIZE:
                upper_offset = (2 - 2 * dy if MODE == "up" else dy) * weight_plane_pitch
                upper_weights = tl.load(weight_pointers + upper_offset)
                upper_sums = tl.dot(row, upper_weights, upper_sums, out_dtype=tl.int32)
    return upper_sums, lower_sums


@triton.jit
def sum_splits(sums):
    """Return the sum of `sums` [split, position, output] over its first axis, of at most 16.

    `tl.sum` would leave a copy of the result in every warp, and each would requantize all of it.
    """
    SPLIT_COUNT: tl.constexpr = sums.shape[0]
    POSITION_COUNT: tl.constexpr = sums.shape[1]
    OUTPUT_COUNT: tl.constexpr = sums.shape[2]
    sums = tl.permute(sums, 1, 2, 0)
    for level in tl.static_range(1, 5):
        if SPLIT_COUNT >> level:
            pairs = tl.reshape(sums, (POSITION_COUNT, OUTPUT_COUNT, SPLIT_COUNT >> level, 2))
            first, second = tl.split(pairs)
            sums = first + second
    return tl.reshape(sums, (POSITION_COUNT, OUTPUT_COUNT))


@triton.jit
def convolve_by_shifting(
    input_count, top_pointers, x, top, is_valid, weights, activation,
    source_pitch, weight_pitch, weight_plane_pitch, source_width, source_height,
    ACTIVATE: tl.constexpr, USE_PTX: tl.constexpr, INPUT_COUNT: tl.constexpr,
):  # fmt: skip
    """Return both rows' sums of a 3x3 step, which are invalid at the first and last position.

    Each kernel column has its own sums, which are shifted along the row and added at the end. So
    each input is loaded and activated once for all three columns.
    """
    lane = tl.arange(0, INPUT_COUNT)
    zeros = tl.zeros((x.shape[0], weights.shape[1]), tl.int32)
    upper_sums = (zeros, zeros, zeros)
    lower_sums = (zeros, zeros, zeros)
    for first_channel in range(0, input_count, INPUT_COUNT):
        input_channel = first_channel + lane[None, :]
        multiplier = tl.load(activation + input_channel)
        addend = tl.load(activation + weight_pitch + input_channel)
        weight_pointers = weights + (first_channel + lane[:, None])
        for dy in tl.static_range(4):
            mask = is_valid & (top + dy >= 0) & (top + dy < source_height)
            pointers = top_pointers + (dy * source_width * source_pitch + input_channel)
            row = load_row(pointers, mask, multiplier, addend, ACTIVATE, USE_PTX, "")
            if dy > 0:
                lower_pointers = weight_pointers + (dy - 1) * weight_plane_pitch
                lower_sums = _multiply_columns(row, lower_pointers, weight_plane_pitch, lower_sums)
            if dy < 3:
                upper_pointers = weight_pointers + dy * weight_plane_pitch
                upper_sums = _multiply_columns(row, upper_pointers, weight_plane_pitch, upper_sums)
    return _add_columns(upper_sums, x, source_width), _add_columns(lower_sums, x, source_width)


@triton.jit
def _multiply_columns(row, weight_pointers, weight_plane_pitch, sums):
    """Add the products of `row` and the three columns of one kernel row to the tuple `sums`."""
    column_pitch = 3 * weight_plane_pitch
    return (
        tl.dot(row, tl.load(weight_pointers), sums[0], out_dtype=tl.int32),
        tl.dot(row, tl.load(weight_pointers + column_pitch), sums[1], out_dtype=tl.int32),
        tl.dot(row, tl.load(weight_pointers + 2 * column_pitch), sums[2], out_dtype=tl.int32),
    )


@triton.jit
def _add_columns(sums, x, width):
    """Return the center column's `sums`, plus the left and right ones of the adjacent positions."""
    left, center, right = sums
    POSITION_COUNT: tl.constexpr = center.shape[0]
    index = tl.broadcast_to(tl.arange(0, POSITION_COUNT)[:, None], center.shape)
    left = tl.gather(left, tl.maximum(index - 1, 0), 0)
    right = tl.gather(right, tl.minimum(index + 1, POSITION_COUNT - 1), 0)
    return center + tl.where(x > 0, left, 0) + tl.where(x < width - 1, right, 0)
