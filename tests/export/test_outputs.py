"""Tests that an export replaces only its own earlier outputs."""

import shutil
from pathlib import Path

import onnx
import pytest

import fcdn_edge
from fcdn_edge.export import pipeline
from fcdn_edge.export.tensorrt_engine import EngineReport
from fcdn_edge.runtime.loading import load_model
from tests.helpers import ROOT, get_cli_error, run_cli

STORED_DIRECTORY = ROOT / "tests/stored"
WEIGHTS = STORED_DIRECTORY / "2/weights.safetensors"
OTHER_WEIGHTS = STORED_DIRECTORY / "1/weights.safetensors"


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def assert_refused(name, *arguments):
    """Assert that exporting `WEIGHTS` refuses to replace the file `name`, and modifies no file."""
    files = read_files()
    error = get_cli_error("export", WEIGHTS, "--fp32", *arguments)
    assert f"{name} exists" in error and "--overwrite" in error
    assert read_files() == files


@pytest.fixture
def fake_engine_builder(monkeypatch):
    """Make each export build an engine that holds TensorRT's magic number and the input size."""

    def build_engine(model, _backend, path, *_):
        return f"ftrt {model.metadata.size}".encode(), EngineReport(path, "fake", "no GPU")

    monkeypatch.setattr(pipeline, "build_engine", build_engine)


@pytest.mark.parametrize("kind", ["weights", "text", "foreign", "edited"])
def test_other_files_are_replaced_only_with_overwrite(kind):
    proto = onnx.load(STORED_DIRECTORY / "3/model.onnx")
    if kind == "foreign":
        del proto.metadata_props[:]
    proto.graph.name = "edited"
    contents = {"weights": OTHER_WEIGHTS.read_bytes(), "text": b"notes"}
    Path("out.onnx").write_bytes(contents.get(kind, proto.SerializeToString()))
    assert_refused("out.onnx", "-o", "out.onnx")
    run_cli("export", WEIGHTS, "--fp32", "-o", "out.onnx", "--overwrite")
    assert load_model("out.onnx").metadata.precision == "fp32"


@pytest.mark.parametrize("version, weights_version", [(1, 1), (2, 2), (3, 2)])
def test_the_default_output_replaces_an_export_of_the_same_weights(version, weights_version):
    shutil.copyfile(STORED_DIRECTORY / f"{version}/model.onnx", "model.onnx")
    weights = STORED_DIRECTORY / f"{weights_version}/weights.safetensors"
    fcdn_edge.export_model(weights, "fp32", size=(40, 32))
    assert load_model("model.onnx").metadata.size == (40, 32)


def test_an_export_of_other_weights_is_replaced_only_if_it_is_named():
    shutil.copyfile(STORED_DIRECTORY / "1/model.onnx", "model.onnx")
    assert_refused("model.onnx")
    run_cli("export", WEIGHTS, "--fp32", "-o", "model.onnx")
    assert load_model("model.onnx").metadata.precision == "fp32"


def test_a_file_that_appears_during_the_export_is_kept(monkeypatch):
    def write_other_model(*_):
        shutil.copyfile(STORED_DIRECTORY / "1/model.onnx", "model.onnx")

    monkeypatch.setattr(pipeline, "build_engine", write_other_model)
    assert "same weights" in get_cli_error("export", WEIGHTS, "--fp32")
    assert read_files() == {"model.onnx": (STORED_DIRECTORY / "1/model.onnx").read_bytes()}


def test_an_engine_replaces_only_the_engine_of_the_earlier_export(fake_engine_builder):
    engine_path = Path("model.engine")
    for size in ("32x32", "40x32"):
        run_cli("export", WEIGHTS, "--fp32", "--size", size)
    assert engine_path.read_text() == "ftrt 40x32"
    engine_path.write_text("ftrt from trtexec")
    assert_refused("model.engine")
    Path("model.onnx").unlink()
    assert_refused("model.engine")
    run_cli("export", WEIGHTS, "--fp32", "--size", "32x32", "--overwrite")
    assert engine_path.read_text() == "ftrt 32x32"
    Path("model.onnx").unlink()
    run_cli("export", WEIGHTS, "--fp32", "--size", "32x32")  # identical content is no loss


def test_an_engine_next_to_a_format_2_export_is_replaced(fake_engine_builder):
    shutil.copyfile(STORED_DIRECTORY / "2/model.onnx", "model.onnx")
    Path("model.engine").write_text("notes")
    assert_refused("model.engine")
    Path("model.engine").write_text("ftrt earlier")
    run_cli("export", WEIGHTS, "--fp32", "--size", "32x32")
    assert Path("model.engine").read_text() == "ftrt 32x32"


def test_a_report_replaces_only_a_report(synthetic_dataset):
    report_path = Path("report.html")
    options = ("--calib", synthetic_dataset / "test/images", "--report", report_path)
    report_path.write_text('<!doctype html>\n<html lang="en">\n<title>Notes</title>')
    assert_refused("report.html", *options)
    run_cli("export", WEIGHTS, "--fp32", *options, "--overwrite")
    run_cli("export", WEIGHTS, "--fp32", *options)
    released_report = report_path.read_text().replace("export: passed", "export: refused")
    report_path.write_text(released_report)
    run_cli("export", WEIGHTS, "--fp32", *options)
    assert "export: passed" in report_path.read_text()
