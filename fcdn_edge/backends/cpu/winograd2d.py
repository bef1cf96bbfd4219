"""Packs and partitions a 3x3 step for Winograd's F(4x4, 3x3), in exact integer arithmetic.

A 4x4 tile of outputs takes 36 multiplications per channel instead of 144. The transformed
activations and weights fit int16, and everything after them wraps modulo 2^32. The transforms have
no fractions, so they give OUTPUT_FACTOR times each sum, which the kernel divides out.

A patch is four tiles side by side, which fill half of an AVX2 vector. The kernel computes a batch
of four patches at a time. Patches are numbered in raster order, so a batch can span several rows.
"""

from __future__ import annotations

import numpy as np

from fcdn_edge.backends.cpu.isa import Isa
from fcdn_edge.backends.cpu.schedule import ItemRows
from fcdn_edge.ir.plan import MAX_ACTIVATION, Step
from fcdn_edge.types import Size

TILE_SIDE = 4
INPUT_SIDE = TILE_SIDE + 2
PATCH_WIDTH = 4 * TILE_SIDE
PATCHES_PER_BATCH = 4
BLOCK_SIZE = 4

# 24 times Lavin and Gray's matrix G. Its last row is divided by 3, so that the results fit int16,
# and the output transform restores that factor.
WEIGHT_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 8]], np.int16
)
OUTPUT_FACTOR = 24**2
OUTPUT_SHIFT = 6  # OUTPUT_FACTOR is 9 * 2^6, and only 9 has an inverse modulo 2^32.
MAX_SUM = 2 ** (31 - OUTPUT_SHIFT) - 1

MIN_BATCH_COUNT = 2  # With fewer, the weights, which are six times larger, are not reused enough.
# A step finishes this many rows before the next one follows, so its weights stay in the cache.
LAG_ROW_COUNT = 32


def should_use_winograd2d(step: Step, isa: Isa, size: Size, thread_count: int) -> bool:
    """Return whether this method is exact for `step`, and the fastest on feature maps of `size`.

    An instruction that sums four byte products leaves too little to gain. With fewer batches than
    threads, some threads would be idle.
    """
    if not (isa.has_int16_sums and step.has_relu):
        return False
    if step.kernel_size != 3 or step.resample != "none":
        return False
    batch_count = size.width * size.height / (PATCHES_PER_BATCH * PATCH_WIDTH * TILE_SIDE)
    if batch_count < max(MIN_BATCH_COUNT, thread_count):
        return False
    max_products = MAX_ACTIVATION * np.abs(step.weight).sum((1, 2, 3), dtype=np.int64)
    max_sum = (max_products + np.abs(step.bias.astype(np.int64))).max()
    return bool(max_sum <= MAX_SUM)


def pack_winograd2d_weights(step: Step) -> np.ndarray:
    """Return int32 words: the scaled biases, then [position, block, group, pair, output].

    A word has the int16 weights of a group's even channels, or of its odd channels.
    """
    # [block, output, group, element, pair, row, column] -> [row, column, block, group, pair, ...]
    weight = step.weight.reshape(-1, BLOCK_SIZE, step.source.channels // 4, 2, 2, 3, 3)
    taps = weight.transpose(5, 6, 0, 2, 4, 1, 3).astype(np.int16, order="C").reshape(3, 3, -1)
    # A matrix product would start the BLAS threads, which then spin against the kernels' threads.
    rows = np.einsum("ir,rcn->icn", WEIGHT_TRANSFORM, taps)
    words = np.einsum("jc,icn->ijn", WEIGHT_TRANSFORM, rows, order="C").view(np.int32)
    return np.concatenate([step.bias * np.int32(OUTPUT_FACTOR), words.ravel()])


def partition_patches(size: Size, thread_count: int) -> tuple[int, ItemRows]:
    """Return the number of batches per work item, and the items' rows, for features of `size`.

    An item is about a row of patches, or less if the threads would otherwise have too few items.
    """
    patches_per_row = -(-size.width // PATCH_WIDTH)
    patch_count = patches_per_row * -(-size.height // TILE_SIDE)
    item_patch_limit = min(patches_per_row, patch_count // (8 * thread_count))
    batch_count = max(1, item_patch_limit // PATCHES_PER_BATCH)
    first_patches = np.arange(0, patch_count, batch_count * PATCHES_PER_BATCH)
    last_patches = np.r_[first_patches[1:], patch_count] - 1
    starts = first_patches // patches_per_row * TILE_SIDE
    stops = (last_patches // patches_per_row + 1) * TILE_SIDE
    return batch_count, ItemRows(starts - 1, stops + 1, starts, stops, LAG_ROW_COUNT)
