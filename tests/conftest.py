import itertools
import os
import re
from pathlib import Path

import pytest
from _pytest.mark.expression import Expression
from PIL import Image

import fcdn_edge
from fcdn_edge.backends.onnx_runtime import disable_telemetry
from fcdn_edge.backends.tensorrt import builder as tensorrt_builder
from fcdn_edge.export.pipeline import export_model
from fcdn_edge.synthetic.scene import StreetScene, write_dataset
from fcdn_edge.types import Size
from tests.helpers import SMALL_SIZE, require_program, run_cli_json
from tests.videos import AUDIO_OPTIONS, FRAME_COUNT, H264_OPTIONS, run_ffmpeg


def selects_only_gpu_tests(mark_expression):
    """Return whether `-m mark_expression` excludes every test that lacks the `gpu` marker."""
    if not mark_expression:
        return False
    expression = Expression.compile(mark_expression)
    other_names = set(re.findall(r"\w+", mark_expression)) - {"gpu", "and", "or", "not"}
    return not any(
        expression.evaluate(lambda name, markers=markers, **_: name in markers)
        for marker_count in range(len(other_names) + 1)
        for markers in itertools.combinations(other_names, marker_count)
    )


def pytest_configure(config):
    disable_telemetry()
    if not selects_only_gpu_tests(config.option.markexpr):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, as it is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("TRITON_INTERPRET=1 disables the GPU; select only GPU tests, with -m gpu")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(request, tmp_path_factory):
    if not selects_only_gpu_tests(request.config.option.markexpr):  # GPU engines build slowly
        os.environ["FCDN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def hide_nvidia_gpu(request, monkeypatch):
    """Hide the GPU and TensorRT from tests without the `gpu` marker or the `rtx` fixture."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        if "rtx" not in request.fixturenames:
            monkeypatch.setattr(tensorrt_builder, "find_spec", lambda name: None)


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="session")
def shared_data():
    """Return the directory that holds data/camvid-compact, data/clips and data/fcdn56-pilot.pth."""
    if not os.environ.get("FCDN_SHARED"):
        pytest.skip("FCDN_SHARED is not set")
    return Path(os.environ["FCDN_SHARED"]).resolve() / "data"


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets")
    write_dataset(directory, {"train": 8, "val": 4, "test": 2}, SMALL_SIZE)
    return directory


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "small.onnx"
    export_model(output=path, size=(96, 64), backend="cpu")
    return path


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=require_program("chromium"))
        yield chromium.new_page()
        chromium.close()


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stills")
    street = StreetScene(3)
    for index in range(FRAME_COUNT):
        Image.fromarray(street.render(index / 5, Size(192, 128))[0]).save(
            directory / f"{index}.png"
        )
    return directory


@pytest.fixture(scope="session")
def clip_path(image_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clean.mp4"
    run_ffmpeg(
        f"-i {image_directory}/%d.png {AUDIO_OPTIONS} {H264_OPTIONS} "
        f"-g 5 -movflags +faststart {path}"
    )
    return path


@pytest.fixture(scope="session")
def segmenter(small_model):
    return fcdn_edge.load(small_model, "cpu")


@pytest.fixture
def run_video_cli(small_model):
    return lambda *arguments, expected_status=0: run_cli_json(
        "run", "--model", small_model, "--video", *arguments, expected_status=expected_status
    )
