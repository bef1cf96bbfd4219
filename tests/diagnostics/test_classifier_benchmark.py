"""Tests fcdn-bench with classifiers."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.diagnostics import classifier_benchmark
from tests.helpers import generate_random_classifier, get_cli_error, run_cli, run_cli_json
from tests.runtime.classifiers import write_case, write_images

OPTIONS = "--seconds", 0, "--backend", "onnxruntime"


@pytest.fixture(autouse=True)
def case(isolate_working_directory):
    case = write_case()
    names = np.array(case.names)
    write_images(case.images, [f"data/test/{name}" for name in names[case.logits.argmax(1)]])
    write_images(case.images, [f"data/val/{name}" for name in names[case.last_logits.argmax(1)]])
    write_images(case.images[:8], [f"data/train/{names[0]}"] * 8)
    return case


def test_the_latency_is_the_mean_over_the_images_of_the_split(case, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    infer = OnnxRuntimeBackend.infer

    def infer_with_clock(backend, image):
        outputs = infer(backend, image)
        clock.seconds += 1e-3 * 10 ** int(outputs["exit"])
        return outputs

    monkeypatch.setattr(OnnxRuntimeBackend, "infer", infer_with_clock)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.seconds, sleep=lambda _: None)
    monkeypatch.setattr(classifier_benchmark, "time", fake_time)
    result = run_cli_json("bench", "model.onnx", "--data", "data", "--split", "test", *OPTIONS)
    (timing,) = result["classifier_timings"]
    assert (result["split"], timing["top1"], timing["budget"]) == ("test", 100, None)
    assert timing["mean_ms"] == pytest.approx(np.mean(10**case.exits))
    assert timing["exit_shares"] == [np.mean(case.exits == index) for index in range(3)]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_weights_with_early_exits_form_a_curve_over_budgets(monkeypatch, precision):
    figures = []
    monkeypatch.setattr(classifier_benchmark, "BUDGET_COUNT", 3)
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, path, **_: (figures.append(figure), path.touch())
    )
    options = f"--{precision}", "--data", "data", "-o", "a.json", "--plot", "a.svg", *OPTIONS
    assert "budget 1.00" in run_cli("bench", "weights.safetensors", *options).stdout
    timings = json.loads(Path("a.json").read_text())["classifier_timings"]
    first, middle, last = timings
    assert {timing["precision"] for timing in timings} == {precision}
    assert 0 < first["budget"] < middle["budget"] < last["budget"] == 1
    assert first["exit_shares"] == last["exit_shares"] == [1] and len(middle["exit_shares"]) > 1
    assert first["top1"] < last["top1"] == 100
    (curve,) = figures[0].axes[0].lines
    assert curve.get_xydata().tolist() == sorted([x["mean_ms"], x["top1"]] for x in timings)


def test_without_data_only_the_latency_is_measured():
    generate_random_classifier(0)[0].save(Path("other/weights.safetensors"))
    names = ["weights.safetensors", "other/weights.safetensors"]
    timings = run_cli_json("bench", *names, *OPTIONS)["classifier_timings"]
    assert [(x["model"], x["top1"]) for x in timings] == [(name, None) for name in names]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("model.onnx", "its latency depends on the images"),
        ("weights.safetensors --int8", "--int8 needs --data"),
        ("weights.safetensors --split test", "--split cannot be used without --data"),
        ("weights.safetensors --max-drop 1", "--max-drop cannot be used with a classifier"),
        ("weights.safetensors --backend cpu", "none of the backends cpu"),
        ("weights.safetensors fcdn-lite", "fcdn-lite is a segmentation model"),
        ("fcdn-lite --split test", "--split cannot be used with a segmentation model"),
    ],
)
def test_invalid_combinations_are_refused(arguments, message):
    assert message in get_cli_error("bench", *arguments.split())
