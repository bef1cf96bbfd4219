"""Latency and accuracy of an ImageNet DenseNet on the cpu backend and its peers, interleaved.

IMAGES has one photograph per class, whose sorted file names are in the order of the classes.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import timm

from benchmarks import peers
from benchmarks.stock import NormalizedNetwork, export_onnx
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.calib.classifier_calibration import quantize_classifier
from fcdn_edge.imaging import read_rgb
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.onnx_model.serialization import create_model
from fcdn_edge.resizing import prepare_classifier_input
from fcdn_edge.utils.timing import time_interleaved

OUR_NAME = "fcdn-edge cpu"
FP32_NAME = "ONNX Runtime FP32, timm's graph"
CALIBRATION_COUNT = 128
TUNING_COUNT = 300  # `add_headroom` was tuned on the next images, so they are not scored


def create_runners(model_name, weights, frames):
    """Return `{name: function}`, where each function maps a uint8 RGB frame to its logits."""
    metadata = weights.metadata
    network = timm.create_model(model_name, pretrained=True)
    network = NormalizedNetwork(network, metadata.mean, metadata.std).eval()
    plan = lower_weights(weights)
    int8_plan = quantize_classifier(plan, frames)
    backend = CpuBackend(int8_plan, metadata.size)
    graphs = {
        "timm's": export_onnx(network, metadata.size, "logits"),
        "our": create_model(weights, plan, "fp32").graph,
    }
    create_onnxruntime = partial(peers.create_onnxruntime_runner, output_name="logits")
    create_openvino = partial(peers.create_openvino_runner, precision="f32", frames=frames)
    stock_int8_graph = peers.quantize_with_onnxruntime(graphs["timm's"], frames[:16])
    integer_graph = create_model(weights, int8_plan, "int8").with_integer_graph().graph
    return {
        OUR_NAME: lambda frame: backend.infer(frame)["logits"],
        **{
            f"OpenVINO INT8 (NNCF), {name} graph": create_openvino(graph)
            for name, graph in graphs.items()
        },
        "ONNX Runtime INT8, timm's graph": create_onnxruntime(stock_int8_graph),
        "ONNX Runtime INT8, our INT8 graph": create_onnxruntime(integer_graph),
        FP32_NAME: create_onnxruntime(graphs["timm's"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("--model", default="densenet121.tv_in1k", help="a timm model")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    weights = load_weights(f"hf:timm/{arguments.model}", "classify")
    size, crop_fraction = weights.metadata.size, weights.metadata.crop_fraction
    paths = sorted(arguments.images.glob("*.JPEG"))
    labels = np.random.default_rng(0).permutation(len(paths))
    labels = np.delete(labels, slice(CALIBRATION_COUNT, CALIBRATION_COUNT + TUNING_COUNT))
    frames = [prepare_classifier_input(read_rgb(paths[i]), size, crop_fraction) for i in labels]
    runners = create_runners(arguments.model, weights, frames[:CALIBRATION_COUNT])

    calls = {name: partial(runner, frames[-1]) for name, runner in runners.items()}
    durations = time_interleaved(calls, arguments.rounds)
    median_ms = {name: 1e3 * float(np.median(seconds)) for name, seconds in durations.items()}
    peer_ms = min(value for name, value in median_ms.items() if name != OUR_NAME)
    rounded_ms = {name: round(value, 1) for name, value in median_ms.items()}
    speedup = round(peer_ms / median_ms[OUR_NAME], 2)
    print(json.dumps({"speedup": speedup, "median_ms": rounded_ms}), flush=True)

    predictions = {
        name: np.array([runner(frame).argmax() for frame in frames[CALIBRATION_COUNT:]])
        for name, runner in runners.items()
    }
    for name, classes in predictions.items():
        top1 = round(100 * np.mean(classes == labels[CALIBRATION_COUNT:]), 1)
        agreement = round(100 * np.mean(classes == predictions[FP32_NAME]), 1)
        print(json.dumps({"runtime": name, "top1": top1, "agreement": agreement}))


if __name__ == "__main__":
    main()
