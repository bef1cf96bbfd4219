"""Determine the color matrix of a video frame, and convert HDR and wide-gamut pixels to BT.709."""

from __future__ import annotations

import math
from functools import cache

import av
import cv2
import numpy as np

from fcdn_edge.utils.concurrency import count_usable_cores, map_concurrently

# The code points of ITU-T H.273, which FFmpeg's enumerations use.
MATRIX_BT709 = 1
MATRIX_BT470BG = 5
MATRIX_BT601 = 6
MATRIX_BT2020 = 9
UNSPECIFIED_MATRICES = (2, 3)  # Some cameras write the reserved value 3 for "unspecified".
UNSPECIFIED = 2
RESERVED_CODES = (0, 3)  # Of primaries and transfer functions. FFmpeg 8 refuses to convert these.
PRIMARIES_BT2020 = 9
PRIMARIES_DISPLAY_P3 = 12
TRANSFER_PQ = 16
TRANSFER_HLG = 18
HDR_TRANSFERS = (TRANSFER_PQ, TRANSFER_HLG)
RANGE_LIMITED = 1  # FFmpeg's AVColorRange
RANGE_FULL = 2

# Maps a matrix to the contributions of red, green and blue to luma.
LUMA_WEIGHTS = {
    MATRIX_BT709: (0.2126, 0.7152, 0.0722),
    MATRIX_BT470BG: (0.299, 0.587, 0.114),
    MATRIX_BT601: (0.299, 0.587, 0.114),
    MATRIX_BT2020: (0.2627, 0.6780, 0.0593),
}

MIN_HD_WIDTH = 1280
MAX_SD_HEIGHT = 576
SDR_GAMMA = 2.4  # ITU-R BT.1886
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408. Linear light in this module is 1 at this luminance.
PQ_PEAK_NITS = 10_000
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2  # ITU-R BT.2100, for a display of `HLG_PEAK_NITS`
TONE_CURVE_KNEE = 0.6  # Linear light up to this value is not compressed.

_BT2020_LUMINANCE_WEIGHTS = np.array([LUMA_WEIGHTS[MATRIX_BT2020]])
# Maps primaries to the matrix that converts their linear RGB to BT.709.
_GAMUT_MATRICES = {
    PRIMARIES_BT2020: np.array(
        [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
    ),
    PRIMARIES_DISPLAY_P3: np.array(
        [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]]
    ),
}
_TABLE_SIZE = 1 << 16
# The output table is indexed by this times the square root of linear light, to resolve shadows.
_OUTPUT_INDEX_SCALE = 4096
_BLOCK_PIXEL_COUNT = 1 << 16  # The intermediates of a block of rows stay in the CPU cache.
_MAX_THREADS = 4


def select_color_matrix(video_frame: av.VideoFrame) -> int:
    """Return the frame's YUV matrix or, if it has none, the one that video players assume."""
    if video_frame.colorspace not in UNSPECIFIED_MATRICES:
        return video_frame.colorspace
    if _select_primaries(video_frame) == PRIMARIES_BT2020:
        return MATRIX_BT2020
    is_hd = video_frame.width >= MIN_HD_WIDTH or video_frame.height > MAX_SD_HEIGHT
    return MATRIX_BT709 if is_hd else MATRIX_BT601


def complete_color_tags(video_frame: av.VideoFrame) -> None:
    """Set the frame's matrix with `select_color_matrix`, and clear its reserved tags."""
    if video_frame.color_primaries in RESERVED_CODES:
        video_frame.color_primaries = UNSPECIFIED
    if video_frame.color_trc in RESERVED_CODES:
        video_frame.color_trc = UNSPECIFIED
    video_frame.colorspace = select_color_matrix(video_frame)


def build_yuv_transform(matrix: int, is_full_range: bool, bit_count: int = 8) -> np.ndarray:
    """Return the affine map [4, 4] from (R, G, B, 1), from 0 to 255, to the codes (Y, U, V, 1).

    `matrix` is a key of `LUMA_WEIGHTS`. The equations are those of ITU-T H.273.
    """
    luma = np.array(LUMA_WEIGHTS[matrix])
    red, _, blue = np.eye(3)
    rows = np.stack([luma, (blue - luma) / (2 - 2 * luma[2]), (red - luma) / (2 - 2 * luma[0])])
    step = 1 << (bit_count - 8)
    spans = np.full(3, 2**bit_count - 1) if is_full_range else step * np.array([219, 224, 224])
    transform = np.eye(4)
    transform[:3, :3] = rows * spans[:, None] / 255
    transform[:3, 3] = step * np.array([0 if is_full_range else 16, 128, 128])
    return transform


def needs_color_mapping(video_frame: av.VideoFrame) -> bool:
    """Return whether the frame is HDR or has a wide gamut, and so needs `map_to_bt709`."""
    return video_frame.color_trc in HDR_TRANSFERS or video_frame.color_primaries in _GAMUT_MATRICES


def map_to_bt709(image: np.ndarray, video_frame: av.VideoFrame) -> np.ndarray:
    """Convert `image` to the BT.709 gamut, and tone-map it if it is HDR.

    FFmpeg's `tonemap` filter needs linear light from `zscale`, which PyAV's wheels do not include.
    The tone curve is fixed, so a pixel's result depends on no other pixel or frame.

    Args:
        image: uint16 RGB [H, W, 3].
        video_frame: The frame whose transfer function and primaries `image` has.

    Returns:
        SDR uint8 RGB [H, W, 3].
    """
    transfer = video_frame.color_trc
    input_table = _build_input_table(transfer)
    output_table = _build_output_table(transfer in HDR_TRANSFERS)
    gamut_matrix = _GAMUT_MATRICES.get(_select_primaries(video_frame), np.eye(3))
    index_matrix = gamut_matrix * _OUTPUT_INDEX_SCALE**2
    output = np.empty(image.shape, np.uint8)
    block_row_count = math.ceil(_BLOCK_PIXEL_COUNT / image.shape[1])

    def map_block(start_row: int) -> None:
        rows = slice(start_row, start_row + block_row_count)
        light = input_table.take(image[rows], mode="clip")
        if transfer == TRANSFER_HLG:
            light = _apply_hlg_ootf(light)
        indices = np.sqrt(cv2.transform(light, index_matrix).clip(0)).astype(np.intp)
        output_table.take(indices, out=output[rows], mode="clip")

    start_rows = range(0, len(image), block_row_count)
    list(map_concurrently(map_block, start_rows, min(count_usable_cores(), _MAX_THREADS)))
    return output


def _select_primaries(video_frame: av.VideoFrame) -> int:
    """Return the frame's primaries. HDR without any has those of BT.2020, as BT.2100 specifies."""
    primaries = video_frame.color_primaries
    if primaries == UNSPECIFIED and video_frame.color_trc in HDR_TRANSFERS:
        return PRIMARIES_BT2020
    return primaries


def _apply_hlg_ootf(scene_light: np.ndarray) -> np.ndarray:
    """Convert HLG scene light [H, W, 3], from 0 to 1, to display light."""
    luminance = cv2.transform(scene_light, _BT2020_LUMINANCE_WEIGHTS)
    gain = luminance ** (HLG_SYSTEM_GAMMA - 1) * (HLG_PEAK_NITS / REFERENCE_WHITE_NITS)
    return scene_light * cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB)


@cache
def _build_input_table(transfer: int) -> np.ndarray:
    """Return the float32 linear light of each 16-bit code. The constants are from BT.2100."""
    signal = np.linspace(0, 1, _TABLE_SIZE)
    if transfer == TRANSFER_PQ:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * PQ_PEAK_NITS / REFERENCE_WHITE_NITS
    elif transfer == TRANSFER_HLG:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    else:
        light = signal**SDR_GAMMA
    return light.astype(np.float32)


@cache
def _build_output_table(is_hdr: bool) -> np.ndarray:
    """Return the 8-bit SDR code of each index. HDR highlights follow a Reinhard curve."""
    light = (np.arange(_TABLE_SIZE) / _OUTPUT_INDEX_SCALE) ** 2
    if is_hdr:
        headroom = 1 - TONE_CURVE_KNEE
        excess = (light - TONE_CURVE_KNEE).clip(0)
        light = light - excess + headroom * excess / (headroom + excess)
    return np.rint(255 * light.clip(0, 1) ** (1 / SDR_GAMMA)).astype(np.uint8)
