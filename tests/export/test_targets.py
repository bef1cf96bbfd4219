"""Tests of the exports for DeepStream and Triton Inference Server."""

import configparser
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format

import fcdn_edge
from fcdn_edge.backends.onnx_runtime import open_session
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.export import candidates, deepstream, pipeline, targets, triton_server
from fcdn_edge.metrics import score_masks
from fcdn_edge.resizing import resize_frame
from fcdn_edge.runtime.loading import load_model
from fcdn_edge.types import Classes, Size
from tests.helpers import ROOT, get_cli_error, run_cli, run_cli_json

WEIGHTS = ROOT / "tests/stored/2/weights.safetensors"
SIZE = Size(64, 48)
LOOSE_BOUNDS = ("--max-drop", 100, "--max-class-drop", 100)
UNUSUAL_NAMES = ("a;b", 'x"}\nname: "y', "back\\slash", "道路", "", "[property]\r")


@pytest.fixture(autouse=True)
def shorten_exports(monkeypatch):
    monkeypatch.setattr(pipeline, "measure_latency", lambda backend, size: 0.001)
    monkeypatch.setattr(candidates, "MAX_SYNTHETIC_GATE_FRAMES", 1)


def read_nvinfer_properties(path):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(path)
    return parser["property"]


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def create_unusual_metadata():
    classes = Classes(UNUSUAL_NAMES, ((0, 0, 0),) * len(UNUSUAL_NAMES))
    return replace(load_model(WEIGHTS, "fp32").metadata, classes=classes)


@pytest.mark.parametrize("precision", ["int8", "fp16", "fp32"])
def test_deepstream_gate_scores_equal_those_of_the_written_graph(synthetic_dataset, precision):
    options = ("--target", "deepstream", "--data", synthetic_dataset, *LOOSE_BOUNDS)
    result = run_cli_json("export", WEIGHTS, f"--{precision}", *options)
    properties = read_nvinfer_properties(result["files"][0])
    model_path = Path("deepstream", properties["onnx-file"])
    graph = onnx.load(model_path).graph
    interface = [onnx.helper.printable_value_info(item) for item in (*graph.input, *graph.output)]
    assert interface == ["%image[FLOAT, Nx3x48x64]", "%probabilities[FLOAT, Nx11x48x64]"]
    assert (properties["infer-dims"], properties["num-detected-classes"]) == ("3;48;64", "11")
    assert ("strongly-typed" in properties) == (precision == "int8")

    session = open_session(model_path.read_bytes(), 1)
    dataset = open_dataset(synthetic_dataset)
    pairs = []
    for frame, labels in map(dataset.read_pair, dataset.get_split("val")):
        image = resize_frame(frame, SIZE).transpose(2, 0, 1)[None].astype(np.float32)
        probabilities = session.run(None, {"image": image})[0][0]
        np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
        pairs.append((labels, probabilities.argmax(0).astype(np.uint8)))
    names = Path("deepstream", properties["labelfile-path"]).read_text().splitlines()
    assert score_masks(pairs, tuple(names)).iou == result["verdict"]["exported"]["iou"]
    assert abs(result["verdict"]["drop"]) < 1


def test_the_gate_refuses_a_graph_that_its_target_damages(monkeypatch):
    def convert_with_wrong_softmax_axis(model):
        converted = deepstream.convert_model(model)
        converted.stored_proto.graph.node[-1].attribute[0].i = 2
        return converted

    target = replace(
        targets.EXPORT_TARGETS["deepstream"], convert_model=convert_with_wrong_softmax_axis
    )
    monkeypatch.setitem(targets.EXPORT_TARGETS, "deepstream", target)
    for precision in ("--fp32", "--int8"):
        run_cli("export", WEIGHTS, precision, "--target", "deepstream", expected_status=3)
    assert not read_files()


def test_a_stored_deepstream_export_gives_its_stored_mask():
    expected = np.load(ROOT / "tests/stored/2/expected.npz")
    segmenter = fcdn_edge.load(ROOT / "tests/stored/4/model.onnx")
    assert (segmenter(expected["frame"]) == expected["mask"]).mean() > 0.98


@pytest.mark.parametrize("has_float_steps", [False, True])
def test_a_triton_repository_without_tensorrt_describes_its_graph(has_float_steps):
    options = ["--logits", *LOOSE_BOUNDS, *["--keep-float", "head"] * has_float_steps]
    result = run_cli_json("export", WEIGHTS, "--int8", "--target", "triton", "-o", "r", *options)
    assert (result["measured"], result["verdict"]["backend"]) == (True, "onnxruntime")
    assert set(read_files()) == {Path("r/fcdn/config.pbtxt"), Path("r/fcdn/1/model.onnx")}
    config = Path("r/fcdn/config.pbtxt").read_text()
    assert '"onnxruntime_onnx"' in config and ("level: 2" in config) == has_float_steps
    session = onnxruntime.InferenceSession("r/fcdn/1/model.onnx")
    data_types = {"tensor(uint8)": "TYPE_UINT8", "tensor(float)": "TYPE_FP32"}
    for tensor in (*session.get_inputs(), *session.get_outputs()):
        shape = [-1, *tensor.shape[1:]]
        assert f'"{tensor.name}" data_type: {data_types[tensor.type]} dims: {shape}' in config


def test_each_class_name_is_one_deepstream_label():
    files = deepstream.render_files(Path("m.onnx"), create_unusual_metadata(), has_engine=False)
    expected = ["a\\x3bb", 'x"}\\x0aname: "y', "back\\slash", "道路", "4", "[property]\\x0d"]
    assert files[Path("m.labels.txt")].splitlines() == expected


def test_class_names_are_one_string_in_the_triton_configuration():
    files = triton_server.render_files(Path("m/1/m.onnx"), create_unusual_metadata(), False)
    tokenizer = text_format.Tokenizer(files[Path("m/config.pbtxt")].splitlines())
    while not tokenizer.TryConsume("string_value"):
        assert not tokenizer.AtEnd()
        tokenizer.NextToken()
    tokenizer.Consume(":")
    assert tuple(json.loads(tokenizer.ConsumeString())) == UNUSUAL_NAMES
    assert tokenizer.TryConsume("}") and tokenizer.TryConsume("}") and tokenizer.AtEnd()


@pytest.mark.parametrize(
    "target, path",
    [
        ("deepstream", "deepstream/model.nvinfer.txt"),
        ("deepstream", "deepstream/model.labels.txt"),
        ("deepstream", "deepstream/model.onnx_b1_gpu0_fp32.engine"),
        ("triton", "model_repository/fcdn/config.pbtxt"),
    ],
)
def test_edited_files_and_stale_engines_are_replaced_only_with_overwrite(target, path):
    arguments = ("export", WEIGHTS, "--fp32", "--target", target)
    run_cli(*arguments, "--size", "40x32")  # the next export replaces this one
    run_cli(*arguments, "--size", "32x32")
    exported_files = read_files()
    Path(path).write_text("edited")
    edited_files = read_files()
    error = get_cli_error(*arguments, "--size", "32x32")
    assert f"{path} exists" in error and "--overwrite" in error
    assert read_files() == edited_files
    run_cli(*arguments, "--size", "32x32", "--overwrite")
    assert read_files() == exported_files


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--int8", "--target", "deepstream", "--logits"], "omit --logits"),
        (["--int8", "--target", "deepstream", "-o", "a\nb.onnx"], "printable file name"),
        (["--int8", "--target", "deepstream", "-o", "."], "is a directory"),
        (["--int8", "--target", "triton", "--backend", "cpu"], "must run the graph"),
        (["--int8", "--target", "triton", "--gpu-arch", "sm86"], "cannot load"),
        (["--int8", "--target", "triton", "-o", WEIGHTS], "not a writable directory"),
        (["--int8", "--dla", 0], "--dla needs --fp16"),
        (["--fp16", "--dla", 0], "needs JetPack's TensorRT"),
        (["--fp16", "--dla", 0, "--backend", "onnxruntime"], "omit --gpu-arch and --backend"),
        (["--int8", "--class-map", "cityscapes"], "give --data"),
    ],
)
def test_conflicting_options_give_one_error_and_write_nothing(arguments, message):
    assert message in get_cli_error("export", WEIGHTS, *arguments)
    assert not list(Path().iterdir())
