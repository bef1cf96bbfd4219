"""Selects the convolution scheme of each step, and packs its constants in the kernels' layout.

A kernel call processes one pair of rows. It stages some input rows in scratch memory as planes,
accumulates a few sums, each over a set of (plane, column offset) taps, and converts the sums to
output. A group is 4 consecutive channels, and a block is the outputs that are accumulated together.

The "winograd" scheme is Winograd's F(2,3) along the vertical axis, with 12 taps instead of 18.
Activations span 7 bits, so their sums and differences fit in a byte, and the result equals direct
convolution exactly.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fcdn_edge.backends.cpu import winograd2d
from fcdn_edge.backends.cpu.int16_accumulation import pack_int16_runs
from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.ir.plan import (
    FIXED_POINT_SCALE,
    MAX_ACTIVATION,
    ExtraOutput,
    Step,
    compute_winograd_magnitude,
)
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL

# A slot stages one plane of one group: a vector for the two pixels left of the tile, then the tile.
VECTORS_PER_SLOT = 3
ACTIVATION_WORD_COUNT = 9  # per group; see `pack_activation`
# If runs and outliers enlarge the weights by more than this factor, int16 pixels are faster.
MAX_RUN_EXPANSION = 2

Tap = tuple[int, int]  # plane index, column offset


class Scheme(NamedTuple):
    """The decomposition of a convolution into sums of products.

    Attributes:
        row_stride: The number of input rows between consecutive row pairs.
        row_offsets: Row pair `index` stages input row `index * row_stride + offset` for each.
        sum_taps: The taps of each sum.
    """

    row_stride: int
    row_offsets: tuple[int, ...]
    sum_taps: tuple[tuple[Tap, ...], ...]

    @property
    def reads_adjacent_columns(self) -> bool:
        """Whether any tap has a nonzero column offset."""
        return any(column_offset for taps in self.sum_taps for _, column_offset in taps)


def _list_row_taps(*planes: int) -> tuple[Tap, ...]:
    """Return the left, center and right taps of each of `planes`."""
    return tuple((plane, column_offset) for plane in planes for column_offset in (-1, 0, 1))


# On each axis, a transposed convolution's even outputs use two kernel entries and its odd outputs
# one. Each entry is (input offset, kernel index).
_UP_PHASES = (((0, 0), (-1, 2)), ((0, 1),))
_UP_ENTRIES = [
    [(row_entry, column_entry) for row_entry in row_phase for column_entry in column_phase]
    for row_phase in _UP_PHASES
    for column_phase in _UP_PHASES
]
_UP_TAPS = tuple(
    tuple((1 + row_offset, column_offset) for (row_offset, _), (column_offset, _) in entries)
    for entries in _UP_ENTRIES
)
_POINTWISE_SCHEME = Scheme(2, (0, 1), (((0, 0),), ((1, 0),)))
SCHEMES = {
    "winograd": Scheme(2, (-1, 0, 1, 2), tuple(_list_row_taps(plane) for plane in range(4))),
    "direct": Scheme(2, (-1, 0, 1, 2), (_list_row_taps(0, 1, 2), _list_row_taps(1, 2, 3))),
    "up": Scheme(1, (-1, 0), _UP_TAPS),
    # A strided stem stages its taps as groups. See `list_stem_bytes`.
    "stem3": Scheme(2, (-1, 0, 1), (((0, 0),),)),
    "stem7": Scheme(2, (-3, -2, -1, 0, 1, 2, 3), (((0, 0),),)),
    "stride": Scheme(2, (-1, 0, 1), (_list_row_taps(0, 1, 2),)),  # It discards the odd columns.
    "pointwise": Scheme(1, (0,), (((0, 0),),)),  # See `kernel_pointwise`.
    "pool": _POINTWISE_SCHEME,
    "head": _POINTWISE_SCHEME,
}
STRIDED_STEM_SCHEMES = ("stem3", "stem7")


def list_stem_bytes(kernel_size: int) -> np.ndarray:
    """Return the `3 * tap + channel` of each staged byte of a strided stem, as [group, 4].

    A group is one tap's RGB pixel. Its fourth byte is from one of the taps that have no group. The
    byte that is left over is -1.
    """
    byte_count = 3 * kernel_size**2
    group_count = -(-byte_count // 4)
    fourth_bytes = np.r_[3 * group_count : byte_count, -1]
    return np.c_[np.arange(3 * group_count).reshape(-1, 3), fourth_bytes]


class Variant(NamedTuple):
    """The compile-time parameters of a kernel.

    Attributes:
        scheme: A key of `SCHEMES`, "winograd2d", or an operator other than convolution.
        block_size: The number of output channels that are accumulated at a time.
        has_relu: Whether the input passes through the fixed-point affine transform and ReLU.
        has_plain_relu: Whether that transform is the identity.
        accumulate: Whether the result is added to the values in the target channels.
        has_int16_pixels: Whether each group is staged as two, of its even and its odd channels as
            int16. That doubles the multiplications, but their sums need no runs or outliers.
        extra_output: What the head writes in addition to the mask.
        class_count: The number of classes if there is an extra output, and otherwise 0.
    """

    scheme: str
    block_size: int
    has_relu: bool
    has_plain_relu: bool
    accumulate: bool
    has_int16_pixels: bool = False
    extra_output: ExtraOutput | None = None
    class_count: int = 0

    @property
    def slots_per_group(self) -> int:
        """The number of slots in which one plane of one group is staged."""
        return 2 if self.has_int16_pixels else 1

    def get_sign_flips(self, isa: Isa) -> list[bool]:
        """Return, per plane, whether its top bit is flipped to match the pixel type of `isa`.

        Winograd's planes 0, 2 and 3 are differences and so int8. All other planes are uint8.
        """
        planes = range(len(SCHEMES[self.scheme].row_offsets))
        return [
            (self.scheme == "winograd" and plane != 1) != isa.has_signed_pixels for plane in planes
        ]


class PackedWeights(NamedTuple):
    """The constants of one step, in the layout that its kernel reads.

    Attributes:
        variant: The kernel that runs the step.
        weights: For each block and sum, the int32 initial sums, then the int8 weights as
            [group, tap, output, 4]. With int16 sums, the layout is that of `pack_int16_runs`. With
            a matrix product, the weights are those of `_interleave_group_pairs`, and with int16
            pixels, those of `_widen_groups`.
        scales: The float32 requantization scale of each output channel.
        activation: The int32 activation constants, as [group, ACTIVATION_WORD_COUNT].
    """

    variant: Variant
    weights: np.ndarray
    scales: np.ndarray
    activation: np.ndarray

    @property
    def group_count(self) -> int:
        """The number of groups of input channels."""
        return len(self.activation)

    @property
    def block_count(self) -> int:
        """The number of blocks of output channels."""
        return len(self.scales) // self.variant.block_size


def pack_weights(step: Step, isa: Isa, extra_output: ExtraOutput | None = None) -> PackedWeights:
    """Select the kernel variant for the quantized `step` on `isa`, and pack the step's constants.

    The input and output channels are padded to multiples of 4. Only the head uses `extra_output`.
    """
    # Padding outputs repeat the last class, which wins every argmax tie against them.
    output_count = -(-step.target.channels // 4) * 4
    output_indices = np.arange(output_count).clip(max=step.target.channels - 1)
    input_padding = [(0, 0), (0, -step.source.channels % 4), (0, 0), (0, 0)]
    weight = np.pad(step.weight[output_indices].astype(np.int16), input_padding)
    bias = step.bias[output_indices].astype(np.int64)
    block_size = next(size for size in isa.block_sizes if output_count % size == 0)
    variant = create_variant(step, _select_scheme(step, weight), block_size)
    if extra_output and variant.scheme == "head":
        variant = variant._replace(extra_output=extra_output, class_count=step.target.channels)

    # A channel's zero point is the staged byte that represents 0.
    zero_points = np.full(weight.shape[1], 0 if step.has_relu else 128)
    if step.source.level == IMAGE_LEVEL:
        zero_points[:3] = step.get_stem_zero_point()
    if variant.scheme in STRIDED_STEM_SCHEMES:
        byte_indices = list_stem_bytes(step.kernel_size).ravel()
        taps = weight[:, :3].transpose(0, 2, 3, 1).reshape(output_count, -1)
        weight = (taps[:, byte_indices] * (byte_indices >= 0))[..., None, None]
        zero_points = zero_points[byte_indices % 3]
    words = _pack_sums(weight, bias, zero_points, variant, isa)
    tap_count = sum(map(len, SCHEMES[variant.scheme].sum_taps))
    min_word_count = tap_count * output_count * len(zero_points) // 4
    if isa.has_int16_sums and len(words) > MAX_RUN_EXPANSION * min_word_count:
        variant = variant._replace(has_int16_pixels=True)
        words = _pack_sums(weight, bias, zero_points, variant, isa)
    return PackedWeights(
        variant,
        weights=words,
        scales=np.asarray(step.weight_scale)[output_indices],
        activation=pack_activation(step, zero_points),
    )


def pack_winograd2d(step: Step) -> PackedWeights:
    """Pack the constants of `step`, which `should_use_winograd2d` accepts, for that scheme."""
    return PackedWeights(
        create_variant(step, "winograd2d", winograd2d.BLOCK_SIZE),
        weights=winograd2d.pack_winograd2d_weights(step),
        scales=np.asarray(step.weight_scale) / np.float32(2**winograd2d.OUTPUT_SHIFT),
        activation=pack_activation(step, np.zeros(step.source.channels)),
    )


def create_variant(step: Step, scheme: str, block_size: int) -> Variant:
    """Return the variant that runs `step` with `scheme`."""
    return Variant(scheme, block_size, step.has_relu, step.has_plain_relu, step.accumulate)


def _select_scheme(step: Step, weight: np.ndarray) -> str:
    """Return the key in `SCHEMES` for `step`, whose weights widened to int16 are `weight`."""
    if step.target.level == LOGITS_LEVEL:
        return "head"
    if step.resample == "stride" and step.source.level == IMAGE_LEVEL:
        return f"stem{step.kernel_size}"
    if step.resample != "none":
        return step.resample
    if step.kernel_size == 1:
        return "pointwise"
    if step.has_relu and compute_winograd_magnitude(weight).max() <= 127:
        return "winograd"
    return "direct"


def _pack_sums(
    weight: np.ndarray, bias: np.ndarray, zero_points: np.ndarray, variant: Variant, isa: Isa
) -> np.ndarray:
    """Return `PackedWeights.weights` for `weight` [outputs, inputs, k, k] and `bias` [outputs]."""
    group_count = len(zero_points) // 4
    is_winograd = variant.scheme == "winograd"
    flip_offset = -128 if isa.has_signed_pixels else 128
    plane_zero_points = [zero_points + flip * flip_offset for flip in variant.get_sign_flips(isa)]
    bias_signs = (1, 0, 0, -1) if is_winograd else (1, 1, 1, 1)
    sum_taps = SCHEMES[variant.scheme].sum_taps
    sum_matrices = _compute_tap_matrices(variant.scheme, weight)
    packed_sums: list[Iterable[np.ndarray]] = []  # [sum][block]
    for taps, matrices, bias_sign in zip(sum_taps, sum_matrices, bias_signs, strict=False):
        # The initial sums cancel the contribution of the zero points.
        zero_point_sums = sum(
            matrix @ plane_zero_points[plane]
            for (plane, _), matrix in zip(taps, matrices, strict=True)
        )
        initial_sums = (bias_sign * bias - zero_point_sums).reshape(-1, variant.block_size)
        tap_weights = np.stack(matrices).astype(np.int8)
        tap_weights = tap_weights.reshape(len(taps), -1, variant.block_size, group_count, 4)
        # [tap, block, output, group, 4] -> [block, group, tap, output, 4]
        block_weights = np.ascontiguousarray(tap_weights.transpose(1, 3, 0, 2, 4))
        if variant.has_int16_pixels:
            block_weights = _widen_groups(block_weights)
        if isa.has_int16_sums and not variant.has_int16_pixels:
            max_pixel = MAX_ACTIVATION if variant.has_relu and not is_winograd else 255
            tap_offsets = _compute_tap_offsets(taps, group_count, isa)
            packed_sums.append(pack_int16_runs(initial_sums, block_weights, tap_offsets, max_pixel))
        else:
            if isa.has_matrix_product:
                block_weights = _interleave_group_pairs(block_weights)
            words = block_weights.reshape(len(block_weights), -1).view(np.int32)
            packed_sums.append(np.c_[initial_sums.astype(np.int32), words])
    blocks = zip(*packed_sums, strict=True)
    return np.concatenate([packed_sum for block in blocks for packed_sum in block])


def _widen_groups(weights: np.ndarray) -> np.ndarray:
    """Return int16 [block, group, parity, tap, output, 2] from [block, group, tap, output, 4]."""
    pairs = weights.reshape(*weights.shape[:-1], 2, 2)
    return pairs.transpose(0, 1, 5, 2, 3, 4).astype(np.int16, order="C")


def _interleave_group_pairs(weights: np.ndarray) -> np.ndarray:
    """Return [block, pair, tap, output, 2, 4] from [block, group, tap, output, 4].

    If the group count is odd, a group of zeros completes the last pair.
    """
    padded = np.pad(weights, [(0, 0), (0, weights.shape[1] % 2), (0, 0), (0, 0), (0, 0)])
    pairs = padded.reshape(len(padded), -1, 2, *padded.shape[2:])
    return np.ascontiguousarray(pairs.transpose(0, 1, 3, 4, 2, 5))


def _compute_tap_offsets(taps: tuple[Tap, ...], group_count: int, isa: Isa) -> np.ndarray:
    """Return the byte offsets [group, tap] of the staged pixels, from plane 0 of group 0."""
    planes, column_offsets = np.transpose(taps)
    slot_indices = planes * group_count + np.arange(group_count)[:, None]
    return 4 * (slot_indices * VECTORS_PER_SLOT * isa.lane_count + column_offsets)


def _compute_tap_matrices(scheme_name: str, weight: np.ndarray) -> list[list[np.ndarray]]:
    """Return the [outputs, inputs] weight matrix of each tap, indexed [sum][tap]."""
    if scheme_name == "winograd":
        top, middle, bottom = weight.transpose(2, 3, 0, 1)
        return [list(row) for row in (top, top + middle + bottom, top - middle + bottom, bottom)]
    if scheme_name == "up":
        return [
            [weight[:, :, row, column] for (_, row), (_, column) in entries]
            for entries in _UP_ENTRIES
        ]
    matrices = list(weight.reshape(*weight.shape[:2], -1).transpose(2, 0, 1))
    return [matrices] * len(SCHEMES[scheme_name].sum_taps)


def pack_activation(step: Step, zero_points: np.ndarray) -> np.ndarray:
    """Return the activation constants of `step`, as int32 [group, ACTIVATION_WORD_COUNT].

    Words 0 to 3 contain a byte per channel: the padding value, the minimum input, the maximum input
    and the addend. Words 4 and 5 are the 16-bit multipliers of the even and the odd channels, and
    words 6 and 7 their 16-bit addends. Word 8 is 1 if all four multipliers represent 1, in which
    case byte arithmetic is sufficient.

    Stored bytes are the plan's integers plus 128. Clamping them to [minimum, maximum] first gives a
    result that needs no clamp, so it can be computed modulo 2^16, for even and odd channels
    separately.
    """
    padding = zero_points.astype(np.uint8).reshape(-1, 4).view(np.int32)
    if not step.has_relu:
        return np.pad(padding, [(0, 0), (0, ACTIVATION_WORD_COUNT - 1)])
    multipliers, addends = step.get_fixed_point()
    addends = addends - 128 * multipliers
    results = (np.arange(256)[:, None] * multipliers + addends) // FIXED_POINT_SCALE
    is_in_range = (results >= 0) & (results <= MAX_ACTIVATION)  # [input byte, channel]

    # A channel that is out of range for every input has a constant output.
    is_constant = ~is_in_range.any(0)
    constant_addends = results[0].clip(0, MAX_ACTIVATION) * FIXED_POINT_SCALE
    multipliers = np.where(is_constant, 0, multipliers)
    addends = np.where(is_constant, constant_addends, addends)

    min_inputs = is_in_range.argmax(0)
    max_inputs = 255 - is_in_range[::-1].argmax(0)
    byte_fields = [
        values.astype(np.uint8).reshape(-1, 4)
        for values in (min_inputs, max_inputs, addends // FIXED_POINT_SCALE)
    ]
    int16_fields = [
        values.astype(np.uint16).reshape(-1, 4)[:, [0, 2, 1, 3]]
        for values in (multipliers, addends)
    ]
    words = [np.ascontiguousarray(field).view(np.int32) for field in (*byte_fields, *int16_fields)]
    has_unit_multipliers = (multipliers == FIXED_POINT_SCALE).reshape(-1, 4).all(1, keepdims=True)
    return np.ascontiguousarray(np.hstack([padding, *words, has_unit_multipliers.astype(np.int32)]))
