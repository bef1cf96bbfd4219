# mypy: disable-error-code="no-untyped-def"
"""The kernels of the operators that are not convolutions: pooling, and the linear step.

The lowercase parameters are fields of `launches.Arguments`, and the uppercase ones are fields of
`launches.Variant` and `tiles.Tile`. These kernels do not use programmatic dependent launch: each
starts after the previous launch is complete, and is complete before the next one starts.
"""

import triton
import triton.language as tl

from fcdn_edge.backends.cuda.convolution import load_row
from fcdn_edge.backends.cuda.kernel import store_features


@triton.jit
def _apply_weights(pooled, weights, bias, channel):
    """Return int32 `pooled` [position, output] times its weights plus its bias, as float32."""
    weight = tl.broadcast_to(tl.load(weights + channel)[None, :], pooled.shape)
    addend = tl.broadcast_to(tl.load(bias + channel).to(tl.float32)[None, :], pooled.shape)
    return tl.fma(pooled.to(tl.float32), weight, addend)


@triton.jit
def pool_windows(
    source, target, weights, bias, scales, activation,
    source_pitch, target_pitch, weight_pitch, output_count,
    source_width, source_height, column_count, row_count, frame_count, min_output,
    OPERATOR: tl.constexpr, ACTIVATE: tl.constexpr,
    POSITION_COUNT: tl.constexpr, OUTPUT_COUNT: tl.constexpr,
):  # fmt: skip
    """Compute one tile of "max_pool" or "average_pool". A position is one output pixel."""
    position = tl.program_id(0) * POSITION_COUNT + tl.arange(0, POSITION_COUNT)
    channel = tl.program_id(1) * OUTPUT_COUNT + tl.arange(0, OUTPUT_COUNT)
    x = 2 * (position % column_count)[:, None]
    y = 2 * (position // column_count % row_count)[:, None]
    frame = position // (column_count * row_count)
    pixel_index = (frame[:, None] * source_height + y) * source_width + x
    pointers = source + pixel_index.to(tl.int64) * source_pitch + channel[None, :]
    is_valid = (frame < frame_count)[:, None] & (channel < output_count)[None, :]
    multiplier = tl.load(activation + channel)[None, :]
    addend = tl.load(activation + weight_pitch + channel)[None, :]
    pooled = tl.zeros((POSITION_COUNT, OUTPUT_COUNT), tl.int32)  # activations are not negative
    # A window can start before the first row and column, but never ends after the last.
    FIRST_OFFSET: tl.constexpr = -1 if OPERATOR == "max_pool" else 0
    for dy in tl.static_range(FIRST_OFFSET, 2):
        for dx in tl.static_range(FIRST_OFFSET, 2):
            mask = is_valid & (x + dx >= 0) & (y + dy >= 0)
            tap_pointers = pointers + (dy * source_width + dx) * source_pitch
            row = load_row(tap_pointers, mask, multiplier, addend, ACTIVATE, False, "").to(tl.int32)
            pooled = tl.maximum(pooled, row) if OPERATOR == "max_pool" else pooled + row
    store_features(
        _apply_weights(pooled, weights, bias, channel), target, position, frame < frame_count,
        tl.load(scales + channel)[None, :], channel, output_count, target_pitch, min_output, False,
    )  # fmt: skip


@triton.jit
def pool_globally(
    source, target, weights, bias, scales, activation,
    source_pitch, target_pitch, weight_pitch, output_count, source_width, source_height,
    ACTIVATE: tl.constexpr, OUTPUT_COUNT: tl.constexpr, INPUT_COUNT: tl.constexpr,
):  # fmt: skip
    """Compute OUTPUT_COUNT channels of one frame's "global_pool", INPUT_COUNT pixels at a time."""
    frame = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * OUTPUT_COUNT + tl.arange(0, OUTPUT_COUNT)
    channel_mask = (channel < output_count)[None, :]
    multiplier = tl.load(activation + channel)[None, :]
    addend = tl.load(activation + weight_pitch + channel)[None, :]
    pixel_count = source_width * source_height
    sums = tl.zeros((INPUT_COUNT, OUTPUT_COUNT), tl.int32)
    for first_pixel in range(0, pixel_count, INPUT_COUNT):
        pixel = first_pixel + tl.arange(0, INPUT_COUNT)[:, None]
        pointers = source + (frame * pixel_count + pixel) * source_pitch + channel[None, :]
        mask = (pixel < pixel_count) & channel_mask
        sums += load_row(pointers, mask, multiplier, addend, ACTIVATE, False, "").to(tl.int32)
    biased = _apply_weights(tl.sum(sums, 0)[None, :], weights, bias, channel)
    vector = biased * tl.load(scales + channel)[None, :]
    tl.store(target + frame * target_pitch + channel[None, :], vector, channel_mask)


@triton.jit
def compute_linear(
    source, target, weights, bias, scales,
    source_pitch, target_pitch, weight_pitch, output_count, input_count,
    OUTPUT_COUNT: tl.constexpr, INPUT_COUNT: tl.constexpr,
):  # fmt: skip
    """Compute OUTPUT_COUNT logits of one frame, from float32 inputs and int8 weights."""
    frame = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * OUTPUT_COUNT + tl.arange(0, OUTPUT_COUNT)
    sums = tl.zeros((OUTPUT_COUNT, INPUT_COUNT), tl.float32)
    for first_channel in range(0, input_count, INPUT_COUNT):
        input_channel = first_channel + tl.arange(0, INPUT_COUNT)[None, :]
        # A zero weight would not cancel an uninitialized input, which can be NaN.
        vector_pointers = source + frame * source_pitch + input_channel
        vector = tl.load(vector_pointers, input_channel < input_count, 0)
        weight_pointers = weights + channel[:, None] * weight_pitch + input_channel
        sums += vector * tl.load(weight_pointers, input_channel < weight_pitch, 0).to(tl.float32)
    logits = (tl.sum(sums, 1) + tl.load(bias + channel).to(tl.float32)) * tl.load(scales + channel)
    tl.store(target + frame * target_pitch + channel, logits, channel < output_count)
