# mypy: disable-error-code="no-untyped-def"
"""The convolution kernel: activation, convolution, resampling, and then requantization or argmax.

Features are int8 [frame, row, column, channel]. A position is one column of a pair of output rows.
Triton interprets annotations as its own types, so only the compile-time parameters have them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fcdn_edge.backends.cuda.convolution import (
    accumulate_slices,
    convolve_by_shifting,
    convolve_image,
    sum_splits,
)

# Adding this to a float32 rounds it to an integer, and leaves that integer in the low bits.
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)


@triton.jit
def _wait_for_previous_step():
    """Wait until the previous launch is complete, and then allow the next launch to start.

    This order means that a launch overlaps only its predecessor: all earlier ones are complete.
    """
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def store_features(
    biased, target, pixel_index, pixel_mask, scale, channel, output_count, pitch, min_output,
    ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """Store float32 `biased` [position, output] times `scale`, rounded and clamped to int8."""
    channel_mask = (channel < output_count)[None, :]
    pointers = target + pixel_index.to(tl.int64)[:, None] * pitch + channel[None, :]
    addend = tl.full(biased.shape, ROUNDING_BIAS, tl.float32)
    if ACCUMULATE:
        addend += tl.load(pointers, pixel_mask[:, None] & channel_mask, 0).to(tl.float32)
    rounded = tl.fma(biased, tl.broadcast_to(scale, biased.shape), addend)
    clamped = tl.maximum(rounded, ROUNDING_BIAS + min_output.to(tl.float32))
    clamped = tl.minimum(clamped, ROUNDING_BIAS + 127)
    quantized = clamped.to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(pointers, quantized, pixel_mask[:, None] & channel_mask)


@triton.jit
def _store_outputs(
    sums, target, pixel_index, pixel_mask, bias, scale, channel, output_count, pitch, min_output,
    MODE: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """Store int32 `sums` [position, output] as requantized int8, or the head's as class indices."""
    biased = (sums + bias).to(tl.float32)
    if MODE == "head":
        channel_mask = (channel < output_count)[None, :]
        class_index = tl.argmax(tl.where(channel_mask, biased * scale, float("-inf")), 1)
        tl.store(target + pixel_index, class_index.to(tl.int8), pixel_mask)
    else:
        store_features(
            biased, target, pixel_index, pixel_mask,
            scale, channel, output_count, pitch, min_output, ACCUMULATE,
        )  # fmt: skip


@triton.jit
def _store_extra_output(
    sums, extra_target, pixel_index, pixel_mask, bias, scale, channel, class_count, plane_size,
    EXTRA_OUTPUT: tl.constexpr,
):  # fmt: skip
    """Store the logits of the head's `sums`, or the softmax probability of the largest one."""
    logits = (sums + bias).to(tl.float32) * scale
    channel_mask = (channel < class_count)[None, :]
    if EXTRA_OUTPUT == "confidence":
        logits = tl.where(channel_mask, logits, float("-inf"))
        total = tl.sum(tl.exp(logits - tl.max(logits, 1)[:, None]), 1)
        tl.store(extra_target + pixel_index, tl.div_rn(1.0, total), pixel_mask)
    else:
        plane = (pixel_index // plane_size).to(tl.int64)[:, None] * class_count + channel[None, :]
        pointers = extra_target + plane * plane_size + (pixel_index % plane_size)[:, None]
        tl.store(pointers, logits, pixel_mask[:, None] & channel_mask)


@triton.jit
def compute_step(
    source, target, weights, bias, scales, activation, extra_target,
    source_pitch, target_pitch, weight_pitch, weight_plane_pitch, output_count, input_count,
    source_width, source_height, target_width, target_height,
    column_count, row_count, frame_count, min_output, ready_input_count,
    MODE: tl.constexpr, KERNEL_SIZE: tl.constexpr, ACTIVATE: tl.constexpr, ACCUMULATE: tl.constexpr,
    EXTRA_OUTPUT: tl.constexpr, ALGORITHM: tl.constexpr, POSITION_COUNT: tl.constexpr,
    OUTPUT_COUNT: tl.constexpr, INPUT_COUNT: tl.constexpr, WARP_COUNT: tl.constexpr,
    USE_PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Compute one tile of one convolution of a quantized plan, on tensor cores.

    The lowercase parameters are the fields of `launches.Arguments`. The uppercase ones are those of
    `launches.Variant` and `tiles.Tile`, except the last two: USE_PTX selects the activation in
    inline assembly, and OVERLAP is for programmatic dependent launch, which a stem cannot use.
    `tiles.compute_grid` gives the grid.
    """
    offset = tl.arange(0, POSITION_COUNT)
    if ALGORITHM == "shift":  # consecutive tiles share two positions
        position = tl.program_id(0) * (POSITION_COUNT - 2) - 1 + offset
    else:
        position = tl.program_id(0) * POSITION_COUNT + offset
    x = position % column_count
    row_pair = position // column_count % row_count
    frame = position // (column_count * row_count)
    channel = tl.program_id(1) * OUTPUT_COUNT + tl.arange(0, OUTPUT_COUNT)
    column_parity = tl.program_id(2)  # of a transposed convolution's output
    HAS_STRIDE: tl.constexpr = MODE == "stride" or MODE == "strided_stem"
    if HAS_STRIDE:  # computes only the upper row of each pair, and the even columns
        x = 2 * x
    top = row_pair - 1 if MODE == "up" else 2 * row_pair - KERNEL_SIZE // 2
    top_index = (frame * source_height + top) * source_width + x
    top_pointers = source + top_index.to(tl.int64)[:, None] * source_pitch
    is_valid = ((position >= 0) & (frame < frame_count))[:, None]
    weights += channel[None, :] * weight_pitch
    bias = tl.load(bias + channel)[None, :]
    scale = tl.load(scales + channel)[None, :]
    tap_count = 2 - column_parity if MODE == "up" else KERNEL_SIZE
    slice_count = tap_count * tl.cdiv(input_count, INPUT_COUNT)
    if OVERLAP and ALGORITHM != "split":
        _wait_for_previous_step()

    if MODE == "stem" or MODE == "strided_stem":
        upper_sums = convolve_image(
            top_pointers, x[:, None], top[:, None], is_valid,
            weights, activation, source_width, source_height, KERNEL_SIZE,
        )  # fmt: skip
        if MODE == "stem":
            lower_sums = convolve_image(
                top_pointers + source_width * source_pitch, x[:, None], top[:, None] + 1, is_valid,
                weights, activation, source_width, source_height, KERNEL_SIZE,
            )  # fmt: skip
    elif ALGORITHM == "shift":
        upper_sums, lower_sums = convolve_by_shifting(
            input_count, top_pointers, x[:, None], top[:, None], is_valid, weights, activation,
            source_pitch, weight_pitch, weight_plane_pitch, source_width, source_height,
            ACTIVATE, USE_PTX, INPUT_COUNT,
        )  # fmt: skip
    elif ALGORITHM == "split":
        upper_splits = tl.zeros((WARP_COUNT, POSITION_COUNT, OUTPUT_COUNT), tl.int32)
        lower_splits = upper_splits
        # The first phase reads only channels that the previous launch does not write.
        ready_count = tap_count * (ready_input_count // INPUT_COUNT) if OVERLAP else 0
        for phase in range(0 if OVERLAP else 1, 2):
            if OVERLAP and phase == 1:
                _wait_for_previous_step()
            upper_splits, lower_splits = accumulate_slices(
                upper_splits, lower_splits,
                phase * ready_count, tl.where(phase == 1, slice_count, ready_count),
                top_pointers, x[:, None], top[:, None], is_valid, weights, activation,
                source_pitch, weight_pitch, weight_plane_pitch, source_width, source_height,
                MODE, KERNEL_SIZE, ACTIVATE, USE_PTX, INPUT_COUNT, WARP_COUNT,
            )  # fmt: skip
        upper_sums = sum_splits(upper_splits)
        lower_sums = sum_splits(lower_splits)
    else:
        zeros = tl.zeros((POSITION_COUNT, OUTPUT_COUNT), tl.int32)
        upper_sums, lower_sums = accumulate_slices(
            zeros, zeros, 0, slice_count,
            top_pointers, x[:, None], top[:, None], is_valid, weights, activation,
            source_pitch, weight_pitch, weight_plane_pitch, source_width, source_height,
            MODE, KERNEL_SIZE, ACTIVATE, USE_PTX, INPUT_COUNT, 1,
        )  # fmt: skip

    if MODE == "pool":
        row_maxima = tl.maximum(upper_sums, lower_sums)
        pooled_sums = tl.max(tl.reshape(row_maxima, (POSITION_COUNT // 2, 2, OUTPUT_COUNT)), 1)
        pixel_index = tl.program_id(0) * (POSITION_COUNT // 2) + tl.arange(0, POSITION_COUNT // 2)
        pixel_mask = pixel_index < frame_count * target_height * target_width
        _store_outputs(
            pooled_sums, target, pixel_index, pixel_mask,
            bias, scale, channel, output_count, target_pitch, min_output, MODE, ACCUMULATE,
        )  # fmt: skip
    elif HAS_STRIDE:
        _store_outputs(
            upper_sums, target, position, frame < frame_count,
            bias, scale, channel, output_count, target_pitch, min_output, MODE, ACCUMULATE,
        )  # fmt: skip
    else:
        if MODE == "up":
            x = 2 * x + column_parity
        pixel_index = (frame * target_height + 2 * row_pair) * target_width + x
        pixel_mask = (frame < frame_count) & (x < target_width)
        if ALGORITHM == "shift":
            pixel_mask &= (offset > 0) & (offset < POSITION_COUNT - 1)
        _store_outputs(
            upper_sums, target, pixel_index, pixel_mask,
            bias, scale, channel, output_count, target_pitch, min_output, MODE, ACCUMULATE,
        )  # fmt: skip
        lower_index = pixel_index + target_width
        lower_mask = pixel_mask & (2 * row_pair + 1 < target_height)
        _store_outputs(
            lower_sums, target, lower_index, lower_mask,
            bias, scale, channel, output_count, target_pitch, min_output, MODE, ACCUMULATE,
        )  # fmt: skip
        if EXTRA_OUTPUT != "none":
            _store_extra_output(
                upper_sums, extra_target, pixel_index, pixel_mask,
                bias, scale, channel, output_count, target_width * target_height, EXTRA_OUTPUT,
            )  # fmt: skip
            _store_extra_output(
                lower_sums, extra_target, lower_index, lower_mask,
                bias, scale, channel, output_count, target_width * target_height, EXTRA_OUTPUT,
            )  # fmt: skip
