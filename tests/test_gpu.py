"""Tests that need an NVIDIA GPU. Run them with `pytest -m gpu -s`."""

from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

import fcdn_edge
from fcdn_edge import defaults
from fcdn_edge.backends.nvidia.driver import CudaDevice
from fcdn_edge.backends.outputs import measure_agreement
from fcdn_edge.backends.selection import MIN_AGREEMENT, open_backend, select_cpu_backend
from fcdn_edge.backends.tensorrt.builder import list_installed_packages
from fcdn_edge.ir.exits import select_exits
from fcdn_edge.model.classifiers import CLASSIFIERS
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.synthetic.scene import StreetScene, write_dataset
from fcdn_edge.types import CAMVID_SIZE, Size
from fcdn_edge.video.file_source import SyntheticSource
from tests.backends.classifiers import ARCHITECTURES, assert_outputs_match, generate_classifier
from tests.backends.cuda.helpers import enqueue_on_stream
from tests.helpers import run_cli_json

pytestmark = pytest.mark.gpu
requires_tensorrt = pytest.mark.skipif(
    not list_installed_packages(), reason="TensorRT is not installed"
)
requires_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")

GPU_BACKENDS = [
    pytest.param("tensorrt", marks=requires_tensorrt),
    pytest.param("cuda", marks=requires_triton),
]


@requires_triton
@pytest.mark.parametrize("size, batch_size", [(CAMVID_SIZE, 1), (Size(161, 123), 3)])
@pytest.mark.parametrize("name", [defaults.MODEL_NAME, "fcdn56"])
def test_cuda_backend_matches_cpu_backend(name, size, batch_size, caplog):
    frames = [StreetScene(seed).render(0, size)[0] for seed in range(batch_size)]
    reference = fcdn_edge.load(name, "cpu", size=size)
    with fcdn_edge.load(name, "cuda", size=size, batch=batch_size) as segmenter:
        for frame, outputs in zip(frames, segmenter.base_backend.infer_batch(frames), strict=True):
            assert (outputs["mask"] == reference(frame)).mean() >= 0.999
    assert "reference kernels" not in caplog.text


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_confidence_matches_cpu_backend_and_keeps_the_mask(backend):
    frame = StreetScene(0).render(0, CAMVID_SIZE)[0]
    expected = fcdn_edge.load(backend="cpu").predict(frame, confidence=True).confidence
    with fcdn_edge.load(backend=backend) as segmenter:
        mask = segmenter(frame)
        for probabilities in (False, True):
            prediction = segmenter.predict(frame, confidence=True, probabilities=probabilities)
            assert (prediction.mask == mask).all()
            error = abs(prediction.confidence - expected).mean()
            assert error < (1e-5 if backend == "cuda" else 0.02)


@requires_tensorrt
@pytest.mark.parametrize(
    "precision, min_agreement", [("fp32", 0.999), ("fp16", 0.997), ("int8", 0.985)]
)
def test_tensorrt_backend_matches_onnx_runtime(precision, min_agreement):
    frame = StreetScene(0).render(0, CAMVID_SIZE)[0]
    expected = fcdn_edge.load(backend="onnxruntime", precision=precision)(frame)
    with fcdn_edge.load(backend="tensorrt", precision=precision) as segmenter:
        assert (segmenter(frame) == expected).mean() >= min_agreement


@requires_triton
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_cuda_classifier_matches_numpy_reference(name, caplog):
    model, frames = generate_classifier(ARCHITECTURES[name])
    with closing(open_backend(model, "cuda", batch=3)) as backend:
        for batch in (frames, frames[:1]):
            assert_outputs_match(backend.infer_batch(batch), model.plan, batch, tolerance=1e-4)
    assert "reference kernels" not in caplog.text


@requires_tensorrt
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_classifier_matches_onnx_runtime(name, precision):
    model, frames = generate_classifier(ARCHITECTURES[name], precision=precision)
    if model.metadata.exit_thresholds:  # rounding cannot change the exit at these thresholds
        model = replace(model, plan=select_exits(model.plan, {0: 1.0, 1: 0.0}))
    reference = open_backend(model, "onnxruntime")
    with closing(open_backend(model, "tensorrt")) as backend:
        for frame in frames:
            outputs, expected = backend.infer(frame), reference.infer(frame)
            assert outputs.get("exit") == expected.get("exit")
            assert measure_agreement("classify", outputs, expected) >= 0.98


@pytest.mark.parametrize("backend_name", GPU_BACKENDS)
def test_densenet121_matches_cpu(backend_name, caplog):
    architecture = CLASSIFIERS["densenet121"]
    model, (frame, _) = generate_classifier(architecture, architecture.default_size, 1000)
    reference_name = select_cpu_backend(model)
    with closing(open_backend(model, reference_name)) as reference:
        expected = reference.infer(frame)
    with closing(open_backend(model, backend_name)) as backend:
        agreement = measure_agreement("classify", backend.infer(frame), expected)
    assert agreement >= (MIN_AGREEMENT[reference_name] if backend_name == "cuda" else 0.98)
    assert "reference kernels" not in caplog.text


@pytest.mark.parametrize("backend_name", GPU_BACKENDS)
def test_enqueue_on_callers_stream_matches_infer(backend_name):
    model = load_model(defaults.MODEL_NAME, "int8")
    frames = [StreetScene(seed).render(0, model.metadata.size)[0] for seed in range(4)]
    with closing(open_backend(model, backend_name)) as backend, closing(CudaDevice()) as device:
        streams = [device.create_stream() for _ in frames]
        results = [
            enqueue_on_stream(backend, device, stream, frame[None])
            for stream, frame in zip(streams, frames, strict=True)
        ]
        for stream, frame, outputs in zip(streams, frames, results, strict=True):
            device.call("cuStreamSynchronize", stream)
            mask = outputs["mask"][0].copy()
            assert np.array_equal(mask, backend.infer(frame)["mask"])


@requires_tensorrt
def test_tensorrt_engine_passes_accuracy_gate_and_has_int8_layers(tmp_path):
    write_dataset(tmp_path / "data", {"train": 32, "val": 32}, CAMVID_SIZE)
    result = run_cli_json("export", "--int8", "--data", "data", "--backend", "tensorrt")
    layers = result["engine"]["layers"]
    assert result["passed"]
    assert layers["int8"]
    print({category: len(names) for category, names in layers.items()})


@requires_tensorrt
def test_bench_measures_tensorrt_in_fp16_and_int8():
    timings = run_cli_json("bench", "--fp16", "--int8", "--backend", "tensorrt")["timings"]
    configurations = {(timing["precision"], timing["backend"]) for timing in timings}
    assert configurations == {("fp16", "tensorrt"), ("int8", "tensorrt")}
    print(*timings, sep="\n")


@pytest.mark.parametrize("backend_name", GPU_BACKENDS)
def test_long_stream_is_deterministic_and_does_not_leak_memory(backend_name):
    class LoopingSource(SyntheticSource):
        def read(self, *arguments, **options):
            yield from list(super().read()) * 1000

    frame_count = 5
    first_masks = []
    resident_bytes = []
    with fcdn_edge.load(backend=backend_name) as segmenter:
        for result in segmenter.stream(LoopingSource(frame_count=frame_count)):
            if result.index < frame_count:
                first_masks.append(result.mask)
            assert np.array_equal(result.mask, first_masks[result.index % frame_count])
            if result.index % 1000 == 999:
                resident_bytes.append(psutil.Process().memory_info().rss)
    assert resident_bytes[-1] < resident_bytes[0] + 30e6
