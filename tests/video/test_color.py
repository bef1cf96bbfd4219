"""Color matrices, wide gamuts and tone mapping, against videos that FFmpeg's zscale encoded."""

from pathlib import Path

import numpy as np
import pytest

from fcdn_edge.video import overlay
from tests.video.helpers import decode_frames, read_ffmpeg_frames
from tests.videos import H264_OPTIONS, run_ffmpeg

GREEN = (30, 200, 30)


def encode_image(image, options):
    """Encode the uint8 RGB `image` as input.mkv."""
    Path("input.rgb").write_bytes(image.tobytes())
    size = f"{image.shape[1]}x{image.shape[0]}"
    run_ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s {size} -i input.rgb {options} input.mkv")


def encode_bt1886_image(image, transfer, primaries="bt2020", white_nits=203, filters="null"):
    """Convert the SDR `image` to `transfer` and `primaries`, and encode it losslessly."""
    conversion = (
        f"format=gbrp,zscale=tin=bt709:pin=bt709:min=gbr:rin=full:t={transfer}:p={primaries}:"
        f"m=bt2020nc:r=limited:npl={white_nits}:agamma=0,format=yuv444p10le,{filters}"
    )
    encode_image(image, f"-vf {conversion} -c:v libx264 -qp 0 -preset ultrafast")


@pytest.mark.parametrize(
    ("width", "height", "matrix", "tag"),
    [
        (1280, 16, "bt709", "unknown"),
        (16, 720, "bt709", "unknown"),
        (1024, 576, "bt601", "unknown"),
        (1280, 16, "bt601", "smpte170m"),
        (16, 16, "bt709", "bt709"),
    ],
)
def test_the_matrix_follows_the_tag_or_else_the_frame_size(width, height, matrix, tag):
    filters = f"scale=out_color_matrix={matrix},format=yuv420p,setparams=colorspace={tag}"
    encode_image(np.full((height, width, 3), GREEN, np.uint8), f"-vf {filters} {H264_OPTIONS}")
    assert np.abs(decode_frames("input.mkv")[0].to_rgb() - GREEN).max() <= 3


@pytest.mark.parametrize("code", [0, 3])
def test_reserved_primaries_and_transfer_functions_count_as_unspecified(code):
    metadata = f"h264_metadata=colour_primaries={code}:transfer_characteristics={code}"
    encode_image(np.full((16, 16, 3), GREEN, np.uint8), f"{H264_OPTIONS} -bsf:v {metadata}")
    assert np.abs(decode_frames("input.mkv")[0].to_rgb() - GREEN).max() <= 3


@pytest.mark.parametrize(
    ("transfer", "primaries", "filters"),
    [
        ("smpte2084", "bt2020", "null"),
        ("smpte2084", "bt2020", "setparams=colorspace=unknown:color_primaries=unknown"),
        ("smpte2084", "smpte432", "null"),
        ("bt709", "bt2020", "null"),
        ("bt709", "smpte432", "null"),
    ],
)
def test_pq_and_wide_gamut_colors_below_the_knee_match_the_sdr_original(
    transfer, primaries, filters
):
    image = np.random.default_rng(0).integers(60, 200, (20, 32, 3), np.uint8)
    encode_bt1886_image(image, transfer, primaries, filters=filters)
    errors = np.abs(decode_frames("input.mkv")[0].to_rgb() - image.astype(int))
    assert errors.mean() < 2
    assert errors.max() < 10


def test_hlg_grays_below_the_knee_match_the_sdr_original():
    # zscale applies the OOTF to each channel, which equals that of BT.2100 only for grays.
    image = np.tile(np.arange(200, dtype=np.uint8)[:, None], (16, 1, 3))
    encode_bt1886_image(image, "arib-std-b67")
    assert np.abs(decode_frames("input.mkv")[0].to_rgb() - image.astype(int)).max() <= 2


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_highlights_up_to_1000_nits_are_compressed_without_clipping(transfer):
    image = np.tile(np.arange(0, 256, 17, dtype=np.uint8)[:, None], (16, 1, 3))
    encode_bt1886_image(image, transfer, white_nits=1000)
    levels = decode_frames("input.mkv")[0].to_rgb()[0, :, 1].astype(int)
    assert np.diff(levels).min() >= 0
    assert levels[0] == 0
    assert 225 < levels[8] < levels[11] < levels[15] < 255


@pytest.mark.parametrize("input_kind", ["untagged HD", "HDR"])
def test_the_overlay_plays_with_the_colors_of_the_input(run_video_cli, monkeypatch, input_kind):
    image = np.full((64, 1280, 3), GREEN, np.uint8)
    if input_kind == "HDR":
        encode_bt1886_image(image, "smpte2084")
    else:
        filters = "scale=out_color_matrix=bt709,format=yuv420p,setparams=colorspace=unknown"
        encode_image(image, f"-vf {filters} {H264_OPTIONS}")
    monkeypatch.setattr(overlay, "OPACITY", 0)
    run_video_cli("input.mkv", "-o", "out.mp4")
    # zscale fails unless the matrix, the transfer function and the primaries are all tagged.
    filters = "zscale=t=bt709:p=bt709,format=gbrp"
    assert np.abs(read_ffmpeg_frames("out.mp4", filters, image.shape) - image).mean() < 4
