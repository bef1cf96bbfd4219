"""Tests of the backend pool: lazy opening, eviction and thread safety."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import fcdn_edge
from fcdn_edge.backends.base import Backend
from fcdn_edge.backends.pool import MAX_OPEN_BACKENDS, BackendPool
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.types import Size
from fcdn_edge.video.frames import Frame, Source
from tests.helpers import ROOT

MODEL = ROOT / "tests/stored/3/model.onnx"
FRAME_SIZES = [Size(width, 60) for width in (20, 30, 40, 48, 60, 75, 90, 106, 120, 144, 180)]


class FakeBackend(Backend):
    """Returns the red channel as the mask, and appends itself to `opened_backends`."""

    name = "fake"
    max_concurrency = 2

    def __init__(self, size, opened_backends):
        self.size = size
        self.close_count = 0
        self.opening_thread = threading.current_thread()
        opened_backends.append(self)

    def infer(self, image):
        assert not self.close_count
        assert Size.from_image(image) == self.size
        return {"mask": image[..., 0].copy()}

    def close(self):
        self.close_count += 1


class FrameSource(Source):
    name = "frames"

    def __init__(self, frames, live=False):
        super().__init__()
        self.frames = frames
        self.is_live = live

    def read(self, include_audio=False):
        yield from (Frame(frame, index, 1) for index, frame in enumerate(self.frames))


def create_segmenter(opened_backends, batch_size=1):
    model = load_model(MODEL)
    pool = BackendPool(
        model,
        lambda resized, _: FakeBackend(resized.metadata.size, opened_backends),
        "auto",
        batch_size,
    )
    return fcdn_edge.Segmenter(model, pool)


def create_frames(sizes):
    """Return one frame per size, filled with its index."""
    return [np.full((*size[::-1], 3), index, np.uint8) for index, size in enumerate(sizes)]


@pytest.mark.parametrize("live, batch_size", [(False, 1), (False, 3), (True, 1)])
def test_a_stream_opens_a_bounded_number_of_backends_on_the_consuming_thread(live, batch_size):
    opened_backends = []
    indices = np.random.default_rng(0).integers(len(FRAME_SIZES), size=60)
    frames = create_frames(FRAME_SIZES[index] for index in indices.repeat(2))
    with create_segmenter(opened_backends, batch_size) as segmenter:
        results = segmenter.stream(FrameSource(frames, live))
        for frame, result in zip(frames, results, strict=True):
            np.testing.assert_array_equal(result.mask, frame[..., 0])
            open_count = sum(not backend.close_count for backend in opened_backends)
            assert open_count <= MAX_OPEN_BACKENDS
    assert len(opened_backends) > MAX_OPEN_BACKENDS
    assert {backend.opening_thread for backend in opened_backends} == {threading.current_thread()}
    assert {backend.close_count for backend in opened_backends} == {1}


def test_alternating_sizes_open_once_each_from_any_number_of_threads():
    opened_backends = []
    with create_segmenter(opened_backends) as segmenter, ThreadPoolExecutor(8) as executor:
        list(executor.map(segmenter, create_frames(FRAME_SIZES[:MAX_OPEN_BACKENDS] * 20)))
        assert segmenter.backend == "fake"
    assert len(opened_backends) == MAX_OPEN_BACKENDS
    assert segmenter.size not in [backend.size for backend in opened_backends]


def test_a_backend_in_use_survives_eviction_and_close():
    segmenter = create_segmenter([])
    with segmenter.backends.acquire_backend(segmenter.size) as backend:
        for frame in create_frames(FRAME_SIZES):
            segmenter(frame)
        segmenter.close()
        assert backend.close_count == 0
    assert backend.close_count == 1
    with pytest.raises(fcdn_edge.FcdnError, match="closed"):
        segmenter(frame)


def test_a_backend_that_fails_to_open_drops_no_earlier_frame():
    def open_backend(model, name):
        if model.metadata.size.width < model.metadata.size.height:
            raise fcdn_edge.FcdnError("out of memory")
        return FakeBackend(model.metadata.size, [])

    model = load_model(MODEL)
    segmenter = fcdn_edge.Segmenter(model, BackendPool(model, open_backend, "fake"))
    indices = []
    with pytest.raises(fcdn_edge.FcdnError, match="out of memory"):
        for result in segmenter.stream(FrameSource(create_frames([(80, 60)] * 3 + [(30, 60)]))):
            indices.append(result.index)
    assert indices == [0, 1, 2]


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_concurrent_mixed_sizes_match_fixed_size_models(backend):
    frame = np.load(MODEL.with_name("expected.npz"))["frame"]
    frames = [cv2.resize(frame, size) for size in FRAME_SIZES]
    with fcdn_edge.load(MODEL, backend) as segmenter, ThreadPoolExecutor(4) as executor:
        masks = list(executor.map(segmenter, frames))
    for frame, mask in zip(frames, masks, strict=True):
        size = segmenter.select_input_size(Size.from_image(frame))
        np.testing.assert_array_equal(mask, fcdn_edge.load(MODEL, backend, size=size)(frame))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"backend": "cuda", "precision": "fp32"}, "requires a fully INT8 model"),
        ({"backend": "tensorrt"}, "fcdn-doctor"),
        ({"backend": "onnxruntime", "batch": 2}, "batch must be 1 .* got 2; use --backend cuda"),
    ],
)
def test_load_reports_an_unusable_backend_before_the_first_frame(options, message):
    with pytest.raises(fcdn_edge.InputError, match=message):
        fcdn_edge.load(ROOT / "tests/stored/2/weights.safetensors", **options)
