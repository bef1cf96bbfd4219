"""Tests of the tensorrt backend and its engine cache, against a fake driver and TensorRT."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fcdn_edge
from fcdn_edge.backends.tensorrt.graphs import list_engine_graphs
from fcdn_edge.export import tensorrt_engine
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.runtime.loading import load_model
from tests.helpers import ROOT, SMALL_SIZE, run_cli


def compute_qdq_masks(path, frames):
    """Run the file's Q/DQ graph in ONNX Runtime. The integer graph rounds some ties differently."""
    with mock.patch.object(Model, "with_integer_graph", lambda model: model):
        return list(map(fcdn_edge.load(path, "onnxruntime"), frames))


@pytest.mark.parametrize(
    "version, is_integrated", [("10.3.0", True), ("10.16.1.11", False), ("11.4.0", False)]
)
def test_concurrent_frames_each_get_the_correct_mask(
    install_fake_gpu, small_model, version, is_integrated
):
    driver, _ = install_fake_gpu(version, is_integrated)
    frames = list(np.random.default_rng(0).integers(0, 256, (10, 8, 12, 3), np.uint8))
    expected = compute_qdq_masks(small_model, frames)
    with fcdn_edge.load(small_model) as segmenter, ThreadPoolExecutor(3) as executor:
        assert segmenter.backend == "tensorrt"
        np.testing.assert_array_equal(list(executor.map(segmenter, frames)), expected)
    assert driver.calls.count("cuGraphLaunch") == 10
    assert not driver.context_thread_ids  # the context is current only during a call
    assert ("cuMemcpyHtoDAsync" in driver.calls) != is_integrated
    with pytest.raises(fcdn_edge.FcdnError, match="closed"):
        segmenter(frames[0])


def test_engines_are_cached_and_rebuilt_if_damaged_or_stale(install_fake_gpu, small_model):
    _, state = install_fake_gpu()

    def load_and_count_builds():
        fcdn_edge.load(small_model, "tensorrt").close()
        return len(state.builds)

    assert (load_and_count_builds(), load_and_count_builds()) == (1, 1)
    (engine_path,) = Path("cache/engines").glob("*.plan")
    engine_path.write_bytes(engine_path.read_bytes()[:-1])
    assert load_and_count_builds() == 2
    state.engine_header = b"B"
    assert (load_and_count_builds(), load_and_count_builds()) == (3, 3)
    assert [timings for *_, timings in state.builds] == [b"", b"+", b"++"]


@pytest.mark.parametrize("backend", ["auto", "tensorrt"])
def test_one_engine_is_built_and_cached_per_input_size_in_use(install_fake_gpu, backend):
    _, state = install_fake_gpu()
    path = ROOT / "tests/stored/3/model.onnx"
    rng = np.random.default_rng(0)
    frames = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in [(9, 16), (16, 9)] * 2]
    expected = compute_qdq_masks(path, frames)
    for _ in range(2):
        with fcdn_edge.load(path, backend) as segmenter:
            for frame, expected_mask in zip(frames, expected, strict=True):
                np.testing.assert_array_equal(segmenter(frame), expected_mask)
            assert segmenter.backend == "tensorrt"
        assert len(state.builds) == 2


def test_auto_falls_back_to_the_cpu_when_a_deferred_build_fails(install_fake_gpu, caplog):
    _, state = install_fake_gpu("11.4.0")
    state.failing_stages.add("parse")
    assert fcdn_edge.load(ROOT / "tests/stored/3/model.onnx").backend == "cpu"
    assert "the CPU will be used" in caplog.text


def test_tensorrt_10_falls_back_to_weak_typing_and_11_reports_the_failing_node(
    install_fake_gpu, small_model
):
    _, state = install_fake_gpu("10.3.0")
    state.failing_stages.add("strong")
    fcdn_edge.load(small_model, "tensorrt").close()
    assert [build[:2] for build in state.builds] == [(True, []), (False, ["FP16", "INT8"])]
    for failure_mode in ("strong", "parse"):
        _, state = install_fake_gpu("11.4.0")
        state.failing_stages.add(failure_mode)
        with pytest.raises(fcdn_edge.FcdnError, match="up0/"):
            fcdn_edge.load(small_model, "tensorrt")


def test_auto_warns_when_tensorrt_is_too_old(install_fake_gpu, small_model, caplog):
    install_fake_gpu("8.6.2")
    assert fcdn_edge.load(small_model).backend == "cpu"
    assert caplog.records[-1].levelno == logging.WARNING
    assert "10.3 (JetPack 6.1) to 11.x" in caplog.text


@pytest.mark.parametrize(
    "function_name",
    [
        "cuInit",
        "cuMemAlloc",
        "cuMemHostAlloc",
        "cuEventCreate",
        "cuMemcpyHtoDAsync",
        "cuGraphLaunch",
        "cuEventSynchronize",
    ],
)
def test_driver_errors_are_reported_and_leak_no_resources(
    install_fake_gpu, small_model, function_name
):
    driver, _ = install_fake_gpu()
    driver.failing_functions.add(function_name)
    with (
        pytest.raises(
            fcdn_edge.FcdnError, match=f"{function_name} failed with CUDA_ERROR_OUT_OF_MEMORY"
        ),
        fcdn_edge.load(small_model, "tensorrt") as segmenter,
    ):
        segmenter(np.zeros((9, 9, 3), np.uint8))


def test_inference_continues_if_graph_capture_fails(install_fake_gpu, small_model, caplog):
    driver, _ = install_fake_gpu()
    driver.failing_functions.add("cuGraphInstantiate")
    frame = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    with fcdn_edge.load(small_model, "tensorrt") as segmenter:
        assert (segmenter(frame) == compute_qdq_masks(small_model, [frame])[0]).all()
    assert "without a CUDA graph" in caplog.text


def test_export_evaluates_the_engine_and_reports_its_layers_and_latency(
    install_fake_gpu, synthetic_dataset, monkeypatch
):
    _, state = install_fake_gpu()
    monkeypatch.setattr(
        tensorrt_engine,
        "measure_latency",
        lambda backend, size: {"int8": 0.002, "fp16": 0.001}[backend.model.metadata.precision],
    )
    options = (
        "--data",
        synthetic_dataset,
        "--size",
        SMALL_SIZE,
        "--max-drop",
        2,
        "--max-class-drop",
        9,
    )
    output = run_cli("export", "--int8", "--logits", *options).stdout
    assert "val at 160x120, on the tensorrt backend" in output
    assert len(state.builds) == 2
    assert "1 in INT8, 1 in floating point, 1 copies" in output
    assert "INT8 is slower" in output
    fp32_graph = list_engine_graphs(load_model("model.onnx"))[-1]
    assert Path("model.engine").read_bytes() == state.engine_header + fp32_graph
