"""Tests for `export_model` through fcdn-export: its outputs, the gate, and invalid input."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import fcdn_edge
from fcdn_edge.imaging import read_rgb
from fcdn_edge.model.resolver import load_weights
from tests.helpers import SMALL_SIZE, get_cli_error, run_cli, run_cli_json

MAX_CLASS_DROP = 9
LOOSE_OPTIONS = ("--size", SMALL_SIZE, "--max-drop", 2, "--max-class-drop", MAX_CLASS_DROP)


def read_stored_metadata(path):
    return json.loads(onnx.load(path).metadata_props[0].value)


def save_sensitive_weights(path, layer_name):
    """Save weights that are accurate in FP32, but not if `layer_name` is quantized.

    Stem channel 1 becomes a duplicate of channel 0, and no other layer reads it. `layer_name` adds
    a large multiple of their difference, which is zero. Those two large weights set the layer's
    quantization scale, so all its other weights round to zero.
    """
    weights = load_weights("fcdn56")
    tensors = {name: tensor.copy() for name, tensor in weights.tensors.items()}
    tensors["stem.conv.weight"][1] = tensors["stem.conv.weight"][0]
    for layer in weights.metadata.layers:
        if layer.source.level == 0 and layer.source.start == 0:
            kernel = tensors[f"{layer.name}.conv.weight"]
            kernel[:, 1] = 0
            for name in tensors:
                if name.startswith(f"{layer.name}.norm"):
                    tensors[name][1] = tensors[name][0]
            if layer.name == layer_name:
                kernel[:, 0] += 300
                kernel[:, 1] -= 300
    replace(weights, tensors=tensors, calibration={}).save(Path(path))


def test_export_without_data_has_the_documented_interface_and_lists_what_is_unchecked():
    output = run_cli("export", "--int8", "--size", "101x67").stdout
    assert "No class was checked" in output and "the size 101x67" in output and "IoU" not in output
    assert "Copy the ONNX file" in output
    model = onnx.load("model.onnx")
    onnx.checker.check_model(model, full_check=True)
    value_infos = (*model.graph.input, *model.graph.output)
    interface = [onnx.helper.printable_value_info(value_info) for value_info in value_infos]
    assert interface == ["%image[UINT8, Nx67x101x3]", "%mask[UINT8, Nx67x101]"]
    assert read_stored_metadata("model.onnx")["gate"]["measured"] is False


@pytest.mark.parametrize(
    "precision, backend", [("int8", "cpu"), ("fp16", "onnxruntime"), ("fp32", "onnxruntime")]
)
def test_gate_scores_equal_those_of_evaluating_the_exported_file(
    synthetic_dataset, precision, backend
):
    result = run_cli_json("export", f"--{precision}", "--data", synthetic_dataset, *LOOSE_OPTIONS)
    accuracy = result["verdict"]
    assert (result["passed"], accuracy["backend"], accuracy["against"]) == (True, backend, "labels")
    exported_scores = run_cli_json("eval", "model.onnx", "--data", synthetic_dataset)
    assert accuracy["exported"]["miou"] == exported_scores["miou"]
    fp32_scores = run_cli_json("eval", "--fp32", "--size", SMALL_SIZE, "--data", synthetic_dataset)
    assert accuracy["fp32"]["miou"] == fp32_scores["miou"]
    assert accuracy["class_drops"]["Fence"] is None
    assert read_stored_metadata("model.onnx")["gate"]["verdict"] == accuracy


def test_unlabeled_frames_are_scored_against_fp32_masks(synthetic_dataset):
    result = run_cli_json(
        "export", "--int8", "--calib", synthetic_dataset / "train/images", *LOOSE_OPTIONS
    )
    assert result["verdict"]["against"] == "fp32 masks" and "no labels" in result["statement"]


def test_calibrating_on_validation_images_is_rejected(synthetic_dataset):
    error = get_cli_error(
        "export", "--int8", "--calib", synthetic_dataset / "val/images", "--data", synthetic_dataset
    )
    assert "which the gate scores" in error


def test_blank_frames_are_rejected_even_with_a_caption():
    Path("night").mkdir()
    for index in range(6):
        frame = np.random.default_rng(index).integers(14, 18, (120, 160, 3), np.uint8)
        frame[-6:, :60] = 255
        Image.fromarray(frame).save(f"night/{index}.png")
    assert "blank" in get_cli_error("export", "--int8", "--calib", "night", "--size", SMALL_SIZE)


def test_stored_ranges_are_ignored_after_the_weights_change():
    weights = load_weights("fcdn56")
    tensors = weights.tensors | {"head.conv.bias": weights.tensors["head.conv.bias"] + 1}
    replace(weights, tensors=tensors).save(Path("changed"))
    assert "--calib" in get_cli_error("export", "changed", "--int8")
    assert fcdn_edge.load("changed", size=(32, 32)).precision == "fp32"


def test_recovery_keeps_the_fewest_sensitive_layers_in_floating_point(synthetic_dataset):
    save_sensitive_weights("sensitive", "head")
    result = run_cli_json(
        "export", "sensitive", "--int8", "--data", synthetic_dataset, *LOOSE_OPTIONS
    )
    assert result["passed"] and result["float_steps"] == ["head"]
    scores = run_cli_json("eval", "model.onnx", "--data", synthetic_dataset)
    assert scores["miou"] == result["verdict"]["exported"]["miou"]
    error = get_cli_error("run", "--demo", "--model", "model.onnx", "--backend", "cpu")
    assert "floating point" in error


def test_accuracy_error_names_classes_and_layers_and_preserves_the_existing_output(
    synthetic_dataset,
):
    save_sensitive_weights("sensitive", "head")
    Path("model.onnx").write_text("existing")
    options = ("--data", synthetic_dataset, *LOOSE_OPTIONS, "--recover-seconds", 0, "--json")
    output = run_cli("export", "sensitive", "--int8", "--overwrite", *options, expected_status=3)
    result = json.loads(output.stdout)
    class_drops = result["verdict"]["class_drops"]
    reported_classes = {name for name in class_drops if f"{name} loses" in output.stderr}
    expected_classes = {name for name, drop in class_drops.items() if (drop or 0) > MAX_CLASS_DROP}
    assert reported_classes and reported_classes == expected_classes
    assert "layers: head" in output.stderr and result["passed"] is False
    assert Path("model.onnx").read_text() == "existing"
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "sensitive"]


def test_logits_option_adds_an_output_whose_argmax_is_the_mask(synthetic_dataset):
    run_cli("export", "--int8", "--logits", "--size", SMALL_SIZE)
    frame = read_rgb(synthetic_dataset / "val/images/0000.png")
    mask, logits = onnxruntime.InferenceSession("model.onnx").run(None, {"image": frame[None]})
    assert logits.shape == (1, 11, 120, 160) and (logits.argmax(1) == mask).all()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "choose a precision"),
        (["--int8", "--fp16"], "only one"),
        (["--int8", "--size", "31x64"], "at least 32"),
        (["--int8", "--size", "9000x9000"], "at most"),
        (["--int8", "--data", "nowhere"], "not a directory"),
        (["--int8", "--data", "."], "not in a supported dataset format"),
        (["--int8", "--calib", "nowhere.mp4"], "does not exist"),
        (["--int8", "--calib-frames", 0], "calib_frames must be at least 1, got 0"),
        (["--int8", "--max-class-drop", -1], "max_class_drop must be at least 0, got -1"),
        (["--int8"], "model.onnx exists and is not an export of the same weights"),
        (["--int8", "--keep-float", "nothing"], "no layer matches"),
        (["--int8", "--report", "report.html"], "need frames"),
        (["--int8", "-o", "."], "is a directory"),
        (["--int8", "-o", "weights", "weights"], "also an input"),
        (["--int8", "missing"], "fcdn56"),
        (["--int8", "empty"], "is empty"),
        (["--int8", "partial"], "truncated"),
    ],
)
def test_invalid_input_gives_one_error_and_modifies_no_file(arguments, message):
    load_weights("fcdn56").save(Path("weights"))
    weights_content = Path("weights").read_bytes()
    files = {
        "model.onnx": b"existing",
        "empty": b"",
        "partial": weights_content[:99_999],
        "weights": weights_content,
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    assert message in get_cli_error("export", *arguments)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == files
