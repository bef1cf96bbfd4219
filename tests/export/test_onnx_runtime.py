"""Tests of the export for a default ONNX Runtime session."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fcdn_edge
from fcdn_edge.backends.tensorrt.graphs import list_engine_graphs
from fcdn_edge.errors import InputError
from fcdn_edge.export import candidates, onnx_runtime, pipeline, targets
from fcdn_edge.onnx_model.builder import build_onnx_graph
from fcdn_edge.onnx_model.serialization import Model, deserialize_model
from fcdn_edge.runtime.loading import load_model
from tests.helpers import ROOT, get_cli_error, infer_with_numpy, run_cli, run_cli_json

WEIGHTS = ROOT / "tests/stored/2/weights.safetensors"
STORED_MODEL = ROOT / "tests/stored/5/model.onnx"  # exported from WEIGHTS for this target
TARGET_OPTIONS = ("--target", "onnxruntime", "--max-drop", 100, "--max-class-drop", 100)


@pytest.fixture(autouse=True)
def shorten_exports(monkeypatch):
    monkeypatch.setattr(pipeline, "measure_latency", lambda backend, size: 0.001)
    monkeypatch.setattr(candidates, "MAX_SYNTHETIC_GATE_FRAMES", 1)


@pytest.fixture(scope="module")
def stored_sample():
    return np.load(ROOT / "tests/stored/2/expected.npz")


def test_a_default_session_gives_the_mask_of_the_stored_plan(stored_sample):
    result = run_cli_json("export", WEIGHTS, "--int8", "--logits", *TARGET_OPTIONS)
    assert (result["measured"], result["verdict"]["backend"]) == (True, "onnxruntime")
    assert list(Path().rglob("*.*")) == [Path("onnxruntime/model.onnx")]
    frame = stored_sample["frame"]
    session = onnxruntime.InferenceSession(result["output"])
    masks, logits = session.run(["mask", "logits"], {"image": frame[None]})
    expected = infer_with_numpy(load_model(result["output"]).plan, frame)
    np.testing.assert_array_equal(masks[0], expected)
    np.testing.assert_array_equal(logits[0].argmax(0), expected)


def test_removing_ties_makes_float32_rounding_exact_for_every_sum():
    step = load_model(WEIGHTS, "int8").plan[1]
    step = replace(step, weight_scale=1 / np.arange(200, 200 + len(step.bias), dtype="f4"))
    sums = np.arange(-25_000, 25_000)[:, None]

    def count_mismatches(scale):
        return (np.rint(sums.astype("f4") * scale) != np.rint(sums * scale.astype("f8"))).sum()

    scale = onnx_runtime.remove_rounding_ties(step).weight_scale
    assert count_mismatches(scale) == 0 < count_mismatches(step.weight_scale)
    np.testing.assert_allclose(scale, step.weight_scale, rtol=1e-6)


def test_the_gate_scores_the_graph_and_not_the_plan(monkeypatch):
    def convert_with_last_class_only(model):
        head = model.plan[-1]
        bias = np.zeros_like(head.bias)
        bias[-1] = 2**30
        damaged = replace(model, plan=(*model.plan[:-1], replace(head, bias=bias)))
        return replace(onnx_runtime.convert_model(damaged), plan=model.plan)

    run_cli("export", WEIGHTS, "--int8", "--target", "onnxruntime", "--max-class-drop", 20)
    target = targets.EXPORT_TARGETS["onnxruntime"]
    target = replace(target, convert_model=convert_with_last_class_only)
    monkeypatch.setitem(targets.EXPORT_TARGETS, "onnxruntime", target)
    options = ("--target", "onnxruntime", "--max-class-drop", 20, "-o", "damaged.onnx")
    run_cli("export", WEIGHTS, "--int8", *options, expected_status=3)
    assert not Path("damaged.onnx").exists()


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_a_stored_export_gives_its_stored_mask(stored_sample, backend):
    mask = fcdn_edge.load(STORED_MODEL, backend)(stored_sample["frame"])
    assert (mask == stored_sample["mask"]).mean() > 0.99


def test_the_confidence_is_that_of_the_logits(stored_sample):
    model = load_model(STORED_MODEL)
    feeds = {"image": stored_sample["frame"][None]}
    (masks, logits), (_, confidence) = (
        onnxruntime.InferenceSession(model.with_extra_output(name).graph).run(None, feeds)
        for name in ("logits", "confidence")
    )
    np.testing.assert_array_equal(logits.argmax(1), masks)
    np.testing.assert_allclose(confidence, np.exp(logits).max(1) / np.exp(logits).sum(1), 1e-5)


def test_tensorrt_gets_the_qdq_graphs_of_the_stored_plan():
    model = load_model(STORED_MODEL)
    qdq_model = Model(model.metadata, (), build_onnx_graph(model.plan, model.metadata.size))
    assert list_engine_graphs(model) == list_engine_graphs(qdq_model)


def test_an_export_with_floating_point_steps_runs_only_on_onnx_runtime(stored_sample):
    result = run_cli_json("export", WEIGHTS, "--int8", "--keep-float", "up*", *TARGET_OPTIONS)
    mask = fcdn_edge.load(result["output"])(stored_sample["frame"])
    assert (mask == stored_sample["mask"]).mean() > 0.97
    with pytest.raises(InputError, match="--backend onnxruntime"):
        list_engine_graphs(load_model(result["output"]))


def test_an_integer_graph_that_claims_to_be_resizable_is_rejected():
    model = load_model(STORED_MODEL)
    model = replace(model, metadata=replace(model.metadata, keep_aspect_ratio=True))
    with pytest.raises(InputError, match="keep_aspect_ratio"):
        deserialize_model(model.serialize({}), "the model")


@pytest.mark.parametrize("option", [("--backend", "cpu"), ("--backend", "tensorrt"), ("--dla", 0)])
def test_other_backends_cannot_score_the_export(option):
    error = get_cli_error("export", WEIGHTS, "--fp16", *TARGET_OPTIONS, *option)
    assert "scored on the onnxruntime backend" in error


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_the_summary_of_a_default_int8_export_names_the_target(precision):
    result = run_cli("export", WEIGHTS, f"--{precision}", "--size", "40x32")
    assert ("--target onnxruntime" in result.stdout) == (precision == "int8")
