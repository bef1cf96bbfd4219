"""The network's input and the overlay from YUV planes, against their definitions in RGB."""

from itertools import islice, product

import av
import cv2
import numpy as np
import pytest

import fcdn_edge
from fcdn_edge.calib.calibration_data import CalibrationFrames
from fcdn_edge.resizing import resize_frame, resize_mask
from fcdn_edge.types import CAMVID_CLASSES, IGNORE_INDEX, Size
from fcdn_edge.video import color, overlay
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.pixels import DecodedPixelBuffer, Orientation
from fcdn_edge.video.planes import view_planes
from fcdn_edge.video.results import Result

ORIENTATIONS = [Orientation(*fields) for fields in product((False, True), (1, -1), (1, -1))]
PIXEL_FORMATS = ["yuv420p", "yuvj420p", "yuv422p", "yuv444p", "yuv420p10le", "yuv422p12le"]
MATRICES = [color.MATRIX_BT709, color.MATRIX_BT470BG, color.MATRIX_BT2020]
CASES = list(enumerate(product(PIXEL_FORMATS, ("MPEG", "JPEG"))))


def create_image(size):
    """Return smooth, saturated colors, which chroma subsampling hardly changes."""
    colors = np.random.default_rng(0).integers(10, 245, (3, 4, 3), np.uint8)
    return cv2.resize(colors, size)


def create_pixels(image, index, pixel_format, color_range):
    """Return `image` as FFmpeg converts it, with the matrix and the orientation for `index`."""
    matrix = MATRICES[index % 3]
    video_frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
        format=pixel_format,
        dst_colorspace=matrix,
        dst_color_range="JPEG" if "j" in pixel_format else color_range,
    )
    video_frame.colorspace = matrix
    return DecodedPixelBuffer(video_frame, ORIENTATIONS[index % 8])


def orient_image(image, orientation):
    image = image.transpose(1, 0, 2) if orientation.is_transposed else image
    return image[:: orientation.row_step, :: orientation.column_step].copy()


@pytest.fixture
def forbid_rgb_frames(monkeypatch):
    monkeypatch.setattr(DecodedPixelBuffer, "to_rgb", lambda _: pytest.fail("converted to RGB"))


@pytest.mark.parametrize(("index", "case"), CASES)
def test_the_input_from_planes_matches_the_resized_original(forbid_rgb_frames, index, case):
    image = create_image((250, 182))
    pixels = create_pixels(image, index, *case)
    size = Size(50, 44)
    expected = resize_frame(orient_image(image, pixels.orientation), size)
    errors = abs(pixels.resize_to_rgb(size) - expected.astype(int))
    # FFmpeg encodes full-range chroma 0.6 codes too low.
    assert errors.mean() < (1.3 if pixels.video_frame.color_range == color.RANGE_FULL else 0.8)
    assert errors.max() <= 5


@pytest.mark.parametrize("transfer", [color.TRANSFER_PQ, color.TRANSFER_HLG, 1])
@pytest.mark.parametrize(("pixel_format", "max_error"), [("yuv420p", 5), ("yuv420p10le", 2)])
def test_hdr_and_wide_gamut_inputs_match_the_mapped_frame(transfer, pixel_format, max_error):
    """FFmpeg's conversion from 8 to 16 bits is two levels too dark, which PQ amplifies."""
    pixels = create_pixels(create_image((250, 182)) // 4 + 90, 2, pixel_format, "MPEG")
    pixels.video_frame.color_trc = transfer
    pixels.video_frame.color_primaries = color.PRIMARIES_BT2020
    size = Size(50, 44)
    actual = pixels.resize_to_rgb(size)
    assert abs(actual - resize_frame(pixels.to_rgb(), size).astype(int)).mean() < max_error
    assert pixels.to_planes() is None


@pytest.mark.parametrize(
    ("size", "pixel_format"),
    [((98, 182), "yuv420p"), ((251, 182), "yuv444p"), ((250, 182), "gray")],
)
def test_small_odd_and_other_frames_are_resized_in_rgb(size, pixel_format):
    pixels = create_pixels(create_image(size), 0, pixel_format, "JPEG")
    input_size = Size(50, 44)
    assert np.array_equal(
        pixels.resize_to_rgb(input_size), resize_frame(pixels.to_rgb(), input_size)
    )


@pytest.mark.parametrize(("index", "case"), CASES)
def test_the_overlay_from_planes_matches_the_one_from_rgb(monkeypatch, index, case):
    monkeypatch.setattr(overlay, "_BAND_PIXEL_COUNT", 5000)
    image = create_image((250, 182))
    pixels = create_pixels(image, index, *case)
    mask = np.random.default_rng(index).integers(0, len(CAMVID_CLASSES), (33, 45), np.uint8)
    if index % 4 == 0:
        mask = resize_mask(mask, pixels.size)
        mask[101:, :77] = IGNORE_INDEX
    names = ["Road", "Car"] if index % 4 == 1 else None
    renderer = overlay.OverlayRenderer(CAMVID_CLASSES, names, show_legend=index % 3 == 0)
    upright_image = orient_image(image, pixels.orientation)
    expected = overlay.convert_to_yuv420p(
        renderer.render(upright_image, resize_mask(mask, pixels.size))
    )
    actual = renderer.render_planes(pixels.to_planes(), mask)
    for samples, expected_samples in zip(view_planes(actual), view_planes(expected), strict=True):
        errors = abs(samples - expected_samples.astype(int))
        assert errors.mean() < 0.7
        assert errors.max() <= 3


@pytest.mark.parametrize("seed", range(20))
def test_masks_and_class_counts_equal_those_from_opencv(seed):
    generator = np.random.default_rng(seed)
    width, height, *mask_shape = generator.integers(1, 90, 4).tolist()
    mask = generator.choice([0, 3, IGNORE_INDEX], mask_shape, p=[0.8, 0.1, 0.1]).astype(np.uint8)
    result = Result(Frame(np.zeros((height, width, 3), np.uint8), 0, 1), 0, {"mask": mask})
    expected = cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    assert np.array_equal(result.mask, expected)
    assert result.count_class_pixels(5).tolist() == [(expected == n).sum() for n in range(5)]


def test_no_output_needs_an_rgb_frame(forbid_rgb_frames, segmenter, clip_path):
    outputs = {"output": "out.mp4", "masks": "masks", "stats": "stats.csv"}
    summary = fcdn_edge.segment_video(segmenter, clip_path, smooth=True, frames=3, **outputs)
    assert summary.frames == 3


def test_calibration_and_inference_get_the_same_pixels(segmenter, clip_path):
    frames = CalibrationFrames([clip_path], segmenter.model.metadata, 100, hold_out=False)
    for image, result in zip(frames, segmenter.stream(clip_path), strict=True):
        assert np.array_equal(segmenter(image), result.network_outputs["mask"])


def test_a_stream_mask_agrees_with_that_of_its_frame(segmenter, shared_data):
    results = list(islice(segmenter.stream(shared_data / "clips/motorway.mp4", stride=5), 8))
    assert np.mean([result.mask == segmenter(result.frame) for result in results]) > 0.97
    assert results[0].frame is results[0].frame
