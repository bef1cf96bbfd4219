"""The export of classifiers: a tiny MSDNet whose exits are fitted to three colors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fcdn_edge
from fcdn_edge.calib import classifier_calibration
from fcdn_edge.export import pipeline
from fcdn_edge.model.classifiers import MultiScaleDenseNet
from fcdn_edge.model.network import load_network, normalize_images
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.model.weights import Weights, WeightsMetadata, get_tensor_shapes
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.types import Classes, Size
from tests.helpers import generate_random_classifier, get_cli_error, run_cli, run_cli_json

CLASS_NAMES = ("blue", "green", "red", "rare")
CLASS_SIZES = (20, 20, 20, 1)
LABELS = np.repeat(range(4), CLASS_SIZES)


def generate_images(seed):
    rng = np.random.default_rng(seed)
    colors = 80 + 90 * np.eye(4, 3)[LABELS, None, None, ::-1]
    return (colors + rng.integers(-60, 60, (len(LABELS), 32, 32, 3))).astype(np.uint8)


def compute_exit_logits(weights, images):
    inputs = normalize_images(torch.tensor(images), weights.metadata)
    with torch.no_grad():
        exits = load_network(weights).compute_exits(inputs)
    return np.stack([logits.numpy().reshape(len(images), -1) for logits in exits])


def fit_weights():
    """Return random features, with each exit's linear layer fitted by ridge regression."""
    architecture = MultiScaleDenseNet((8, 8), (1, 2, 3), (8, 8), exit_width=8)
    metadata = WeightsMetadata(architecture, Classes(CLASS_NAMES), Size(32, 32))
    probe_metadata = replace(metadata, classes=Classes(tuple("abcdefgh")))
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in get_tensor_shapes(probe_metadata.layers).items():
        tensors[name] = np.full(shape, name.endswith(("norm.weight", "_var")), "f4")
        if name.endswith("conv.weight"):
            tensors[name] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype("f4")
    for index in range(3):
        tensors[f"exit{index}.conv.weight"] = np.eye(8, dtype="f4")[..., None, None]
    exit_features = compute_exit_logits(Weights(probe_metadata, tensors), generate_images(0))
    for index, features in enumerate(exit_features):
        inputs = np.c_[features, np.ones(len(features))]
        gram = inputs.T @ inputs + 0.01 * np.eye(9)
        solution = np.linalg.solve(gram, inputs.T @ (5 * np.eye(4)[LABELS])).T.astype("f4")
        tensors[f"exit{index}.conv.weight"] = solution[:, :8, None, None]
        tensors[f"exit{index}.conv.bias"] = solution[:, 8]
    return Weights(metadata, tensors)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    fit_weights().save(directory / "weights.safetensors")
    for seed, split in enumerate(("train", "val")):
        for index, (image, label) in enumerate(zip(generate_images(seed), LABELS, strict=True)):
            path = directory / "data" / split / CLASS_NAMES[label] / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return directory


@pytest.fixture(autouse=True)
def shorten_exports(monkeypatch, directory):
    monkeypatch.setattr(pipeline, "measure_latency", lambda backend, size: 0.001)
    monkeypatch.setattr(pipeline, "build_engine", lambda *arguments: None)
    Path("run").symlink_to(directory)
    Path("data").symlink_to(directory / "data")


def run_graph(path, images):
    session = onnxruntime.InferenceSession(path)
    results = [session.run(None, {"image": image[None]}) for image in images]
    return [np.concatenate(tensors) for tensors in zip(*results, strict=True)]


def test_without_a_budget_the_graph_is_the_last_exit():
    Path("names.txt").write_text("\ufeffsea\r\ngrass \nfire\n\nSea\n", encoding="utf-8")
    result = run_cli_json("export", "run", "--fp32", "--classes", "names.txt")
    assert (result["task"], result["passed"]) == ("classify", None)
    images = generate_images(1)[::20]
    (logits,) = run_graph("model.onnx", images)
    expected = compute_exit_logits(load_weights("run", "classify"), images)[-1]
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    names = load_model("model.onnx", task="classify").metadata.classes.names
    assert names == ("sea (0)", "grass", "fire", "Sea (3)")


def test_the_result_of_a_budget_describes_the_written_graph():
    options = {"data": "data", "budget": 0.7, "target": "onnxruntime", "calib_frames": 30}
    result = fcdn_edge.export_model("run", "int8", "a.onnx", **options)
    logits, exits = run_graph("a.onnx", generate_images(1))
    report = result.verdict.early_exit
    assert result.passed and len(report.exits) == 3
    assert report.shares == pytest.approx(np.bincount(exits) / len(exits))
    assert 0.68 < np.take(report.costs, exits).mean() == pytest.approx(report.mean_cost)
    assert report.mean_cost <= 0.7
    assert result.verdict.top1.exported == pytest.approx(100 * np.mean(logits.argmax(1) == LABELS))
    assert min(result.verdict.top1.exported, report.last_exit_top1) > 90
    assert result.unchecked_classes == ["rare"] and result.statement.endswith("for: rare.")
    assert load_model("a.onnx", task="classify").metadata.gate["statement"] == result.statement


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--int8", "--calib", "data/train", "--backend", "onnxruntime"], "30 images from train"),
        (["--fp16", "--calib", "data/train", "--budget", 0.6], "The mean cost is 0.5"),
        (["--fp16"], "10 images from a synthetic street"),
    ],
)
def test_a_sound_export_passes_without_labels(arguments, expected_text):
    assert expected_text in run_cli("export", "run", *arguments).stdout
    assert Path("model.onnx").exists()


@pytest.mark.parametrize("option", ["--data", "--calib"])
def test_ranges_that_clip_are_refused_with_status_3(monkeypatch, option):
    quantize_plan = classifier_calibration.quantize_plan

    def quantize_with_narrow_ranges(plan, calibration):
        narrow = {name: item._replace(range=item.range / 12) for name, item in calibration.items()}
        return quantize_plan(plan, narrow)

    monkeypatch.setattr(classifier_calibration, "quantize_plan", quantize_with_narrow_ranges)
    arguments = ["--int8", option, "data", "--backend", "onnxruntime", "--calib-frames", 20]
    result = run_cli("export", "run", *arguments, expected_status=3)
    assert "points of top-1" in result.stderr
    assert not Path("model.onnx").exists()


def test_fp16_that_overflows_is_not_exported():
    weights = load_weights("run", "classify")
    scaled = {"stem.norm.weight": 5e4 * weights.tensors["stem.norm.weight"]}
    replace(weights, tensors=weights.tensors | scaled).save(Path("large"))
    assert "the maximum of FP16" in get_cli_error("export", "large", "--fp16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --int8", "--int8 needs images"),
        ("run --fp32 --budget 0.5", "--budget needs images"),
        ("run --fp32 --data data --budget 0.01", "the cost of the first exit"),
        ("plain --fp32 --calib data --budget 0.5", "has one exit"),
        ("run --int8 --calib data/val/rare", "needs at least 20, got 1"),
        ("run --int8 --data data --calib data", "which the gate scores"),
        ("run --int8 --calib data --max-class-drop 5", "needs a classifier's labels"),
        ("run --fp16 --calib data --calib-frames 5", "is not calibrated"),
        ("run --fp32 --target triton", "use --target fcdn or onnxruntime"),
        ("run --fp32 --logits", "--logits does not apply"),
        ("run --int8 --data data --report r.html", "--report does not apply"),
        ("run --int8 --data data --keep-float stem", "--keep-float does not apply"),
        ("plain --fp32 --classes names.txt", "one line per class"),
        ("run --fp32 -o names.txt", "--overwrite"),
        ("--fp32 --budget 0.5", "--budget does not apply to fcdn-lite"),
        ("--fp32 --classes names.txt", "--classes does not apply"),
    ],
)
def test_invalid_input_gives_one_error_and_writes_nothing(arguments, message):
    generate_random_classifier(0)[0].save(Path("plain"))
    Path("names.txt").write_text("a\nb\nc\nA\n")
    paths = set(Path().iterdir())
    assert message in get_cli_error("export", *arguments.split())
    assert set(Path().iterdir()) == paths
