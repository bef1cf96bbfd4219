"""Runners for the peer runtimes, with telemetry disabled.

A runner is a function from a uint8 RGB frame [H, W, 3] to its class ids [H, W], or to a
classifier's logits.
"""

import logging
import os
import sys
import tempfile
from pathlib import Path

import torch

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend, disable_telemetry
from fcdn_edge.utils.concurrency import count_usable_cores

disable_telemetry()
os.environ["NNCF_CI"] = os.environ["CI"] = "true"
sys.modules["openvino_telemetry"] = None  # both packages then use their own no-op stubs

import nncf  # noqa: E402
import openvino  # noqa: E402
from onnxruntime import quantization  # noqa: E402

nncf.set_log_level(logging.ERROR)


def create_pytorch_runner(network, use_bfloat16):
    """Return a runner for `network` in eager mode, channels-last."""
    network = network.to(memory_format=torch.channels_last)

    def infer_mask(frame):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            return network(torch.tensor(frame[None]))[0].numpy()

    return infer_mask


def create_onnxruntime_runner(graph, output_name="mask"):
    """Return a runner for the serialized ONNX `graph` on our onnxruntime backend."""
    backend = OnnxRuntimeBackend(graph)
    return lambda frame: backend.infer(frame)[output_name]


def quantize_with_onnxruntime(graph, frames):
    """Return `graph` statically quantized on `frames`: QDQ, min-max, weights per channel."""

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"image": frame[None]} for frame in frames])

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "fp32.onnx")
        target = Path(directory, "int8.onnx")
        source.write_bytes(graph)
        logging.disable(logging.WARNING)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        logging.disable(logging.NOTSET)
        return target.read_bytes()


def create_openvino_runner(graph, precision, frames=None, correct_biases=False):
    """Return an OpenVINO runner for `graph`, with `precision` for its floating-point layers.

    If `frames` is given, NNCF first quantizes the graph on them.
    """
    core = openvino.Core()
    model = core.read_model(graph)
    model.reshape([1, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
    if frames is not None:
        options = nncf.AdvancedQuantizationParameters(disable_bias_correction=not correct_biases)
        data = nncf.Dataset([frame[None] for frame in frames])
        model = nncf.quantize(model, data, subset_size=len(frames), advanced_parameters=options)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": count_usable_cores(),
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda frame: request.infer([frame[None].copy()], share_inputs=True)[0][0]
