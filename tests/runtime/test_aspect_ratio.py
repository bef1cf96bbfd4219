"""Tests of aspect ratio preservation: size selection, exported files, video and accuracy."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import fcdn_edge
from benchmarks.aspect_ratio import measure_aspect_ratio
from fcdn_edge.calib import observers
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.input_size import ASPECT_RATIOS, select_input_size
from fcdn_edge.onnx_model.serialization import create_model, deserialize_model
from fcdn_edge.synthetic.scene import write_dataset
from fcdn_edge.types import Size
from tests.helpers import (
    ROOT,
    VARIANT_SEEDS,
    generate_random_case,
    get_cli_error,
    require_program,
    run_cli,
    run_cli_json,
)
from tests.videos import H264_OPTIONS, probe_video, run_ffmpeg

STORED_DIRECTORY = ROOT / "tests/stored"
WEIGHTS = STORED_DIRECTORY / "2/weights.safetensors"
MODEL = STORED_DIRECTORY / "3/model.onnx"  # exported from WEIGHTS without a size
BASE_SIZE = Size(64, 48)
WIDE_SIZE = Size(72, 40)  # for 16:9
LOOSE_BOUNDS = ("--max-drop", 100, "--max-class-drop", 100)


@pytest.mark.parametrize("seed", range(20))
def test_input_sizes_are_bounded_in_number_and_preserve_area_and_aspect_ratio(seed):
    rng = np.random.default_rng(seed)
    base_size = Size(*rng.integers(200, 700, 2).tolist())
    sizes = set()
    for ratio in np.exp(rng.uniform(-math.log(3.9), math.log(3.9), 300)):
        pixel_aspect_ratio = rng.uniform(0.5, 2)
        frame_size = Size(round(4000 * ratio / pixel_aspect_ratio), 4000)
        size = select_input_size(base_size, frame_size, pixel_aspect_ratio)
        assert abs(math.log(size.width / size.height / ratio)) < math.log(1.08)
        assert math.prod(size) == pytest.approx(math.prod(base_size), rel=0.15)
        sizes.add(size)
    assert len(sizes) <= len(ASPECT_RATIOS) + 1
    assert (
        select_input_size(base_size, Size(3 * base_size.width, 3 * base_size.height)) == base_size
    )


@pytest.mark.parametrize("base_size", [Size(32, 32), Size(4096, 2304), Size(8000, 32)])
def test_extreme_sizes_select_a_valid_size(base_size):
    for frame_size in (
        Size(1, 8000),
        Size(8000, 1),
        *(Size(width, 100) for width in range(20, 400, 7)),
    ):
        size = select_input_size(base_size, frame_size)
        assert min(size) >= 32
        assert math.prod(size) <= 4096 * 2304


@pytest.mark.parametrize("seed", [0, 1, *VARIANT_SEEDS[:6]])
def test_a_resized_file_equals_an_export_at_that_size(seed):
    weights, frame = generate_random_case(seed)
    rng = np.random.default_rng(seed)
    plan = lower_weights(weights)
    precision = ("int8", "fp16", "int8", "fp32")[seed % 4]
    if precision == "int8":
        calibration = observers.PlanObserver(plan, [frame], 1).compute_calibration("minmax")
        float_step_names = [step.name for step in plan[1::3]] if seed % 4 else []
        plan = quantize_plan(plan, calibration, float_step_names)
    has_logits = seed % 3 > 0
    content = create_model(weights, plan, precision, None, has_logits).serialize({})
    stored_model = deserialize_model(content, "model")
    for _ in range(3):
        size = Size(*rng.integers(32, 200, 2).tolist())
        expected = create_model(weights, plan, precision, size, has_logits)
        assert stored_model.with_size(size).graph == expected.graph


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_a_format_3_file_gives_its_stored_mask_at_another_aspect_ratio(backend):
    expected = np.load(STORED_DIRECTORY / "3/expected.npz")
    segmenter = fcdn_edge.load(MODEL, backend)
    assert (segmenter(expected["frame"]) == expected["mask"]).mean() > 0.99
    assert segmenter.size == BASE_SIZE != Size.from_image(expected["frame"])


def test_explicit_sizes_and_older_formats_fix_the_input_size():
    fcdn_edge.export_model(WEIGHTS, "fp32", "exact.onnx", size=BASE_SIZE)
    for path in (
        "exact.onnx",
        STORED_DIRECTORY / "1/model.onnx",
        STORED_DIRECTORY / "2/model.onnx",
    ):
        assert fcdn_edge.load(path).select_input_size((1920, 1080)) == BASE_SIZE
        assert "export again" in get_cli_error("run", "--demo", "--model", path, "--size", "80x40")
    for path in (WEIGHTS, MODEL):
        assert fcdn_edge.load(path).select_input_size((1920, 1080)) == WIDE_SIZE
        for size in (BASE_SIZE, Size(51, 77)):
            assert fcdn_edge.load(path, size=size).select_input_size((1920, 1080)) == size


def test_the_checksum_covers_initializer_names():
    proto = onnx.load(MODEL)
    first, second = [tensor for tensor in proto.graph.initializer if tensor.dims == [3, 1, 1]]
    first.name, second.name = second.name, first.name
    with pytest.raises(fcdn_edge.InputError, match="edited"):
        deserialize_model(proto.SerializeToString(), "model")


@pytest.mark.parametrize("pixel_aspect_ratio", [0, -1, math.nan, math.inf])
def test_an_invalid_pixel_aspect_ratio_is_rejected(pixel_aspect_ratio):
    with pytest.raises(fcdn_edge.InputError, match="pixel_aspect_ratio"):
        fcdn_edge.load(MODEL)(np.zeros((9, 9, 3), np.uint8), pixel_aspect_ratio=pixel_aspect_ratio)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("is_rotated", [False, True])
def test_non_square_pixels_set_the_input_size_and_are_preserved_in_the_overlay(is_rotated, suffix):
    run_ffmpeg(f"-f lavfi -i testsrc=s=128x96:d=0.2 -vf setsar=4/3 {H264_OPTIONS} a.mp4")
    if is_rotated:  # overwrite the display matrix in the track header with a 90-degree rotation
        content = bytearray(Path("a.mp4").read_bytes())
        offset = content.index(b"tkhd") + 44
        content[offset : offset + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
        Path("a.mp4").write_bytes(content)
    summary = run_cli_json("run", "--model", MODEL, "--video", "a.mp4", "-o", f"out.{suffix}")
    assert summary["input_sizes"] == [[42, 74] if is_rotated else [72, 40]]
    (stream,) = probe_video(f"out.{suffix}", "stream=display_aspect_ratio")
    assert stream["display_aspect_ratio"] == ("9:16" if is_rotated else "16:9")


def test_a_live_sources_pixel_aspect_ratio_sets_the_input_size():
    require_program("gst-launch-1.0")
    camera = "gst:videotestsrc ! video/x-raw,width=128,height=96,pixel-aspect-ratio=4/3"
    output = run_cli("run", "--model", MODEL, "--video", camera, "--frames", 2, "--stats", "s.csv")
    assert f"Network input size: {WIDE_SIZE}" in output.stdout


def test_the_overlay_letterboxes_frames_of_another_shape():
    Image.new("RGB", (160, 90), "white").save("0.png")
    Image.new("RGB", (100, 100), "white").save("1.png")
    run_cli("run", "--model", MODEL, "--video", "0.png", "1.png", "-o", "out.mp4")
    frames = np.frombuffer(run_ffmpeg("-i out.mp4 -f rawvideo -pix_fmt gray -"), np.uint8)
    visible_widths = (frames.reshape(2, 90, 160)[:, 45] > 60).sum(1)
    assert visible_widths.tolist() == [160, 90]


@pytest.fixture
def mixed_dataset(tmp_path):
    """A dataset whose odd-numbered frames are cropped from 16:9 to a square."""
    write_dataset(tmp_path / "data", {"train": 4, "val": 4}, Size(128, 72))
    for samples in open_dataset(tmp_path / "data").splits.values():
        for sample in samples[1::2]:
            for path in sample:
                Image.open(path).crop((28, 0, 100, 72)).save(path)
    return tmp_path / "data"


@pytest.mark.parametrize("option", ["--data", "--calib"])
def test_calibration_and_the_gate_use_the_same_input_sizes_as_inference(
    mixed_dataset, monkeypatch, option
):
    calibration_sizes = set()
    is_blank = observers.is_blank

    def record_frame_size(frame):
        calibration_sizes.add(Size.from_image(frame))
        return is_blank(frame)

    monkeypatch.setattr(observers, "is_blank", record_frame_size)
    images = [mixed_dataset / split / "images" for split in ("train", "val")]
    inputs = ["--calib", images[0], "--calib", images[1]]
    if option == "--data":
        inputs = ["--data", mixed_dataset, "--report", "report.html"]
    accuracy = run_cli_json("export", WEIGHTS, "--int8", *inputs, *LOOSE_BOUNDS)["verdict"]
    summary = run_cli_json("run", "--model", "model.onnx", "--video", *images, "--stats", "s.csv")
    expected_sizes = set(map(tuple, summary["input_sizes"]))
    assert len(expected_sizes) == 2
    assert calibration_sizes == set(map(tuple, accuracy["input_sizes"])) == expected_sizes
    if option == "--data":
        for key, arguments in {"exported": ["model.onnx"], "fp32": [WEIGHTS, "--fp32"]}.items():
            scores = run_cli_json("eval", *arguments, "--data", mixed_dataset)
            assert accuracy[key]["miou"] == scores["miou"]


@pytest.mark.parametrize("aspect_ratio", [16 / 9, 2.4, 9 / 16])
def test_accuracy_on_camvid_crops_is_within_one_point_of_the_exact_shape(shared_data, aspect_ratio):
    dataset = open_dataset(shared_data / "camvid-compact")
    pairs = [dataset.read_pair(sample) for sample in dataset.get_split("val")[::8]]
    results = measure_aspect_ratio("fcdn-lite", pairs, aspect_ratio)
    assert results["default"]["miou"] >= results["exact"]["miou"] - 1
    assert results["default"]["size"] != results["stretched"]["size"]
