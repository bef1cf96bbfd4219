"""Each kernel against the CPU path, in Triton's interpreter, and its real cubins."""

import os
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from fcdn_edge.gpu_video.nvdec import NvdecPixelBuffer
from fcdn_edge.gpu_video.tables import measure_filters
from fcdn_edge.resizing import measure_mask_indices, resize_frame, resize_mask
from fcdn_edge.types import CAMVID_CLASSES, Size
from fcdn_edge.video.color import MATRIX_BT601, MATRIX_BT709, MATRIX_BT2020, RANGE_FULL
from fcdn_edge.video.overlay import OverlayRenderer
from fcdn_edge.video.pixels import DecodedPixelBuffer, Orientation
from tests.helpers import ROOT

ORIENTATIONS = [
    Orientation(is_transposed, row_step, column_step)
    for is_transposed in (False, True)
    for row_step in (1, -1)
    for column_step in (1, -1)
]


def generate_sizes(seed):
    """Return a random frame size and input size, from enlarging to reducing 20 times."""
    rng = np.random.default_rng(seed)
    input_size = rng.integers(5, 60, 2)
    ratios = np.exp(rng.uniform(-1, 3) + rng.uniform(-0.7, 0.7, 2))
    return Size(*np.ceil(input_size * ratios).astype(int).tolist()), Size(*input_size.tolist())


@pytest.mark.parametrize("seed", range(40))
def test_the_tables_reproduce_the_cpu_resizing(seed):
    frame_size, input_size = generate_sizes(seed)
    rng = np.random.default_rng(seed)
    image = rng.uniform(0, 255, (*frame_size[::-1], 3)).astype(np.float32)
    rows, columns = measure_filters(frame_size, input_size)
    actual = np.einsum("ty,tyxc->yxc", rows.weights, image[rows.indices])
    actual = np.einsum("tx,ytxc->yxc", columns.weights, actual[:, columns.indices])
    assert actual == pytest.approx(resize_frame(image, input_size), abs=0.05)
    mask = rng.integers(0, 255, input_size[::-1], np.uint8)
    mask_indices = np.ix_(*measure_mask_indices(input_size, frame_size))
    assert np.array_equal(mask[mask_indices], resize_mask(mask, frame_size))


@pytest.fixture
def launcher(gpu):
    from fcdn_edge.gpu_video.launches import KernelLauncher
    from fcdn_edge.gpu_video.memory import MemoryPool

    return KernelLauncher(MemoryPool())


def create_surface(gpu, size, pixel_format, orientation, matrix=MATRIX_BT709, color_range=1):
    """Return a surface with noisy luma and saturated chroma, and the CPU path's RGB image."""
    from tests.fakes.nvdec import register_device_memory

    rng = np.random.default_rng(0)
    is_10_bit = pixel_format == "p010le"
    frame = av.VideoFrame(*size, "yuv420p10le" if is_10_bit else "yuv420p")
    for index, plane in enumerate(frame.planes):
        samples = np.frombuffer(plane, np.uint16 if is_10_bit else np.uint8)
        samples = samples.reshape(plane.height, -1)[:, : plane.width]
        # FFmpeg interpolates the chroma of some formats, so only the luma has sharp edges.
        grid = rng.uniform(40, 215, (2, 2) if index else samples.shape)
        samples[:] = cv2.resize(grid, samples.shape[::-1]) * (4 if is_10_bit else 1)
    frame.colorspace = matrix
    frame.color_range = color_range
    surface = frame.reformat(format=pixel_format)
    if is_10_bit:  # FFmpeg does not write the last chroma column of an odd width.
        u, v, chroma = (
            np.frombuffer(plane, np.uint16).reshape(plane.height, -1)
            for plane in (*frame.planes[1:], surface.planes[1])
        )
        column = (size[0] - 1) // 2
        chroma[:, 2 * column], chroma[:, 2 * column + 1] = u[:, column] << 6, v[:, column] << 6
    pixels = NvdecPixelBuffer(surface, orientation, pixel_format)
    for plane in pixels.video_frame.planes:
        register_device_memory(gpu, plane)
    return pixels, DecodedPixelBuffer(frame, orientation).to_rgb()


def create_frame_launcher(launcher, pixels, input_size):
    from fcdn_edge.gpu_video.launches import FrameLauncher

    return FrameLauncher(launcher, pixels.device_frame.layout, input_size)


@pytest.mark.parametrize("index", range(12))
def test_preprocessing_matches_the_cpu_path(gpu, launcher, index):
    matrix = (MATRIX_BT601, MATRIX_BT709, MATRIX_BT2020)[index % 3]
    color_range = RANGE_FULL if index // 3 % 2 else 1
    pixel_format = "p010le" if index >= 6 else "nv12"
    size = [(150, 98), (97, 71), (40, 90), (200, 200)][index % 4]
    pixels, image = create_surface(
        gpu, size, pixel_format, ORIENTATIONS[index % 8], matrix, color_range
    )
    input_size = Size(45, 33)
    frame_launcher = create_frame_launcher(launcher, pixels, input_size)
    expected = resize_frame(image, input_size)
    output = launcher.pool.allocate_block(expected.size)
    with launcher.pool.acquire_stream() as stream:
        frame_launcher.enqueue_preprocessing(pixels.device_frame, output.address, stream)
    errors = abs(
        launcher.pool.download_array(output.address, expected.shape) - expected.astype(int)
    )
    assert errors.mean() < 1.7  # FFmpeg's conversion is darker than the exact one.
    assert errors.max() <= 7


@pytest.mark.parametrize("size", [(150, 98), (97, 71), (20, 20)])
@pytest.mark.parametrize("class_count", [2, 40])
def test_counts_and_upsampled_masks_equal_those_of_the_cpu_path(gpu, launcher, size, class_count):
    pool = launcher.pool
    pixels, _ = create_surface(gpu, size, "nv12", Orientation())
    mask = np.random.default_rng(0).integers(0, class_count, (41, 57), np.uint8)
    frame_launcher = create_frame_launcher(launcher, pixels, Size.from_image(mask))
    expected_mask = resize_mask(mask, Size(*size))
    mask_block = pool.upload_array(mask)
    counts_block = pool.upload_array(np.zeros(class_count, np.int32))
    output = pool.allocate_block(expected_mask.size)
    with pool.acquire_stream() as stream:
        frame_launcher.enqueue_counting(
            mask_block.address, counts_block.address, class_count, stream
        )
        frame_launcher.enqueue_upsampling(mask_block.address, output, stream)
        counts = pool.enqueue_download(counts_block.address, (class_count,), np.int32, stream)
    assert np.array_equal(counts, np.bincount(expected_mask.ravel(), minlength=class_count))
    assert np.array_equal(pool.download_array(output.address, expected_mask.shape), expected_mask)


@pytest.mark.parametrize(
    ("size", "pixel_format", "orientation", "visible_names", "show_legend"),
    [
        ((150, 98), "nv12", ORIENTATIONS[0], None, False),
        ((97, 171), "nv12", ORIENTATIONS[5], ["Road", "Car"], True),
        ((64, 60), "p010le", ORIENTATIONS[3], None, True),
    ],
)
def test_the_overlay_matches_the_cpu_path(
    gpu, launcher, size, pixel_format, orientation, visible_names, show_legend
):
    pool = launcher.pool
    pixels, image = create_surface(gpu, size, pixel_format, orientation)
    renderer = OverlayRenderer(CAMVID_CLASSES, visible_names, show_legend)
    mask = np.random.default_rng(0).integers(0, len(CAMVID_CLASSES), (33, 45), np.uint8)
    overlay = renderer.render(image, resize_mask(mask, pixels.size))
    overlay = np.pad(overlay, [(0, len(overlay) % 2), (0, overlay.shape[1] % 2), (0, 0)], "edge")
    planes = cv2.cvtColor(overlay, cv2.COLOR_RGB2YUV_I420)
    expected = av.VideoFrame.from_ndarray(planes, "yuv420p").to_ndarray(format="nv12")
    frame_launcher = create_frame_launcher(launcher, pixels, Size.from_image(mask))
    mask_block = pool.upload_array(mask)
    output = pool.allocate_block(expected.size)
    with pool.acquire_stream() as stream:
        frame_launcher.enqueue_overlay(
            pixels.device_frame, mask_block.address, renderer, output, stream
        )
    errors = abs(pool.download_array(output.address, expected.shape) - expected.astype(int))
    assert errors.mean() < 1
    assert errors.max() <= 3


COMPILE_SCRIPT = """
from fcdn_edge.backends.cuda.compiler import compile_kernel
from fcdn_edge.gpu_video import kernels
from fcdn_edge.gpu_video.launches import create_spec

specs = [create_spec(kernels.count_classes), create_spec(kernels.upsample_mask)]
for name in "nv12", "p010le", "rgb24":
    specs += [create_spec(kernels.preprocess_frame, ROW_TAPS=4, COLUMN_TAPS=4, PIXEL_FORMAT=name)]
specs += [create_spec(kernels.draw_overlay, PIXEL_FORMAT=name) for name in ("nv12", "p010le")]
for spec in specs:
    for capability in 87, 89, 90:
        compiled = compile_kernel(spec, capability)
        print(compiled.asm["cubin"][1:4].decode(), compiled.metadata.global_scratch_size)
"""


def test_every_kernel_compiles_for_orin_ada_and_hopper():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(Path("triton").resolve())}
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    assert subprocess.check_output(command, env=environment).splitlines() == [b"ELF 0"] * 21
