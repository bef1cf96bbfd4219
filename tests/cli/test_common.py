"""Tests the error reporting that all commands share."""

import importlib
import os
import traceback

import click
import cv2
import numpy as np
import onnx.parser
import onnxruntime
import pytest
from click.testing import CliRunner

import fcdn_edge
from fcdn_edge import InputError
from fcdn_edge.cli.common import define_command, size_option
from tests.helpers import get_cli_error

# No option in these tests opens a URL, so no connection is made.
URL = "http://admin:secret@127.0.0.1:1/a.png?token=secret"
IMPOSSIBLE_BYTE_COUNT = 1 << 60  # exceeds every address space


@pytest.mark.parametrize(
    "command",
    [
        "eval URL --data .",
        "eval MODEL --data URL",
        "eval URL --data . --batch-stats",
        "export URL",
        "export --data URL",
        "export --int8 --calib URL",
        "export --fp32 -o URL",
        "run --video CLIP --model URL",
        "run --video CLIP --model MODEL -o URL",
        "run --video CLIP --model MODEL --stats URL",
        "bench URL",
        "bench MODEL --data URL",
        "bench MODEL --baseline URL",
        "bench MODEL -o URL",
        "bench MODEL --data DATA --plot URL",
        "train -o run --data URL",
        "train -o URL --data DATA",
        "train -o URL --resume",
        "train -o run --data DATA --model URL",
        "train -o run --data DATA --init URL",
        "train -o run --data DATA --teacher URL",
        "doctor URL",
        "eval --size URL",
        "eval --threads URL",
        "eval --backend URL",
    ],
)
def test_a_command_does_not_print_a_password(command, small_model, synthetic_dataset, clip_path):
    if command.startswith("train") or "--batch-stats" in command:
        pytest.importorskip("torch")
    values = {"URL": URL, "MODEL": small_model, "DATA": synthetic_dataset, "CLIP": clip_path}
    assert "secret" not in get_cli_error(*(values.get(word, word) for word in command.split()))


@pytest.mark.parametrize(
    "call",
    [
        lambda segmenter: fcdn_edge.load(URL),
        lambda segmenter: fcdn_edge.evaluate(segmenter, URL),
        lambda segmenter: fcdn_edge.export_model(URL),
        lambda segmenter: fcdn_edge.export_model(data=URL),
        lambda segmenter: fcdn_edge.export_model(output=URL),
        lambda segmenter: fcdn_edge.train_model(URL, "run"),
        lambda segmenter: fcdn_edge.resume_training(URL),
    ],
)
def test_a_traceback_does_not_contain_a_password(call, segmenter):
    with pytest.raises(InputError) as raised:
        call(segmenter)
    assert "secret" not in "".join(traceback.format_exception(raised.value))


def allocate_with_onnx_runtime():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        "graph (int64[1] shape) => (float[N] y) { y = ConstantOfShape(shape) }"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    session.run(None, {"shape": np.array([IMPOSSIBLE_BYTE_COUNT // 4])})


def allocate_while_reading():
    try:
        bytes(IMPOSSIBLE_BYTE_COUNT)
    except Exception as error:
        raise InputError("the file is damaged") from error


ALLOCATORS = {
    "NumPy": lambda: np.empty(IMPOSSIBLE_BYTE_COUNT, np.uint8),
    "OpenCV": lambda: cv2.resize(np.zeros((1, 1), np.uint8), (1 << 30, 1 << 30)),
    "ONNX Runtime": allocate_with_onnx_runtime,
    "PyTorch": lambda: importlib.import_module("torch").empty(IMPOSSIBLE_BYTE_COUNT // 4),
    "cause": allocate_while_reading,
}


def invoke_as_command(function):
    command = define_command("test")(size_option(lambda **options: function()))
    return CliRunner().invoke(command, catch_exceptions=False)


@pytest.mark.parametrize("library", ALLOCATORS)
def test_a_failed_allocation_is_one_message(library):
    if library == "PyTorch":
        pytest.importorskip("torch")
    result = invoke_as_command(ALLOCATORS[library])
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: out of memory;")
    assert result.stderr.endswith("smaller --size\n")


def test_other_exceptions_propagate():
    with pytest.raises(ZeroDivisionError):
        invoke_as_command(lambda: 1 / 0)
    assert invoke_as_command(lambda: click.get_current_context().exit(7)).exit_code == 7


def test_commands_disable_spinning_threads_unless_the_user_configured_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OPENBLAS_THREAD_TIMEOUT": "20"})
    assert CliRunner().invoke(define_command("example")(lambda as_json: None)).exit_code == 0
    assert os.environ["OPENBLAS_THREAD_TIMEOUT"] == "20"
    assert os.environ["OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER"] == "0"
