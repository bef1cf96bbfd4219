"""Latency of the cpu backend and its peers, interleaved: batch 1, uint8 frame in, mask out."""

import argparse
import json
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.stock import build_stock_network, export_stock_onnx
from fcdn_edge import defaults
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import count_multiply_adds
from fcdn_edge.model.architecture import ARCHITECTURES
from fcdn_edge.model.network import Network
from fcdn_edge.model.resolver import BUNDLED_MODELS, load_weights
from fcdn_edge.model.weights import Weights
from fcdn_edge.onnx_model.serialization import create_model
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.train.shared_norm import SharedNormNetwork
from fcdn_edge.types import Size
from fcdn_edge.utils.timing import time_interleaved

STOCK_NNCF_PIXELS = 250_000  # at 1280x720, NNCF needs over 22 GB to calibrate the stock fcdn67


def get_benchmark_weights(name, has_separate_norms):
    """Return the bundled weights `name`, or untrained weights if it is not bundled.

    `has_separate_norms` makes every layer's normalization differ, as in imported checkpoints.
    """
    weights = load_weights(name if name in BUNDLED_MODELS else defaults.MODEL_NAME)
    metadata = weights.metadata
    tensors = dict(weights.tensors)
    if name not in BUNDLED_MODELS:
        metadata = replace(metadata, architecture=ARCHITECTURES[name])
        network_type = SharedNormNetwork if metadata.architecture.supports_shared_norm else Network
        network = network_type(metadata.architecture, len(metadata.classes))
        tensors = {key: value.numpy() for key, value in network.export_state_dict().items()}
    for index, key in enumerate(tensors):
        if has_separate_norms and key.endswith("norm.weight"):
            tensors[key] = tensors[key] * np.float32(1 + 1e-4 * index)
    return Weights(metadata, tensors)


def create_runners(weights, size, include_all_peers, float_precision):
    """Return `{name: function}`, where each function segments the same frame of `size`."""
    frames = [StreetScene(0).render(0, size)[0]]
    plan = lower_weights(weights)
    int8_plan = quantize_plan(plan, PlanObserver(plan, frames, 1).compute_calibration("minmax"))
    int8_model = create_model(weights, int8_plan, "int8", size)
    fp32_graphs = {
        "stock": export_stock_onnx(weights, size),
        "our": create_model(weights, plan, "fp32", size).graph,
    }
    create_openvino = peers.create_openvino_runner
    create_onnxruntime = peers.create_onnxruntime_runner
    runners = {
        "fcdn-edge cpu": CpuBackend(int8_plan, size).infer,
        "OpenVINO INT8, our INT8 graph": create_openvino(int8_model.graph, float_precision),
    }
    for name, graph in fp32_graphs.items():
        if name == "our" or size.width * size.height <= STOCK_NNCF_PIXELS:
            runner = create_openvino(graph, float_precision, frames)
            runners[f"OpenVINO INT8 (NNCF), {name} graph"] = runner
        if include_all_peers or name == "our":
            runner = create_openvino(graph, float_precision)
            runners[f"OpenVINO {float_precision.upper()}, {name} graph"] = runner
        if include_all_peers:
            runners[f"OpenVINO F32, {name} graph"] = create_openvino(graph, "f32")
            runners[f"ONNX Runtime FP32, {name} graph"] = create_onnxruntime(graph)
    if include_all_peers:
        stock_int8_graph = peers.quantize_with_onnxruntime(fp32_graphs["stock"], frames)
        runners |= {
            "ONNX Runtime INT8, stock graph": create_onnxruntime(stock_int8_graph),
            "ONNX Runtime INT8, our INT8 graph": create_onnxruntime(
                int8_model.with_integer_graph().graph
            ),
            "PyTorch BF16": peers.create_pytorch_runner(build_stock_network(weights), True),
            "PyTorch FP32": peers.create_pytorch_runner(build_stock_network(weights), False),
            "fcdn-edge cpu, one thread": CpuBackend(int8_plan, size, threads=1).infer,
        }
    return {name: partial(runner, frames[0]) for name, runner in runners.items()}


def compare_latency(weights_by_model, size, include_all_peers, round_count, float_precision):
    """Yield one result per model. All models are interleaved, so their times are comparable."""
    calls = {
        (model, name): call
        for model, weights in weights_by_model.items()
        for name, call in create_runners(weights, size, include_all_peers, float_precision).items()
    }
    durations = time_interleaved(calls, round_count)
    for model, weights in weights_by_model.items():
        median_ms = {
            name: 1e3 * float(np.median(seconds))
            for (timed_model, name), seconds in durations.items()
            if timed_model == model
        }
        peer_names = [name for name in median_ms if not name.startswith("fcdn")]
        fastest_peer = min(peer_names, key=median_ms.get)
        yield {
            "model": model,
            "size": str(size),
            "gmac": round(count_multiply_adds(lower_weights(weights), size) / 1e9, 1),
            "fastest_peer": fastest_peer,
            "speedup": round(median_ms[fastest_peer] / median_ms["fcdn-edge cpu"], 2),
            "median_ms": {name: round(value, 1) for name, value in median_ms.items()},
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        default=list(BUNDLED_MODELS),
        choices=list(ARCHITECTURES),
    )
    parser.add_argument("--sizes", nargs="+", default=["480x360"])
    parser.add_argument("--own-norms", action="store_true", help="as in imported checkpoints")
    parser.add_argument("--everything", action="store_true", help="the slower peers too")
    parser.add_argument("--rest", default="bf16", choices=["bf16", "f32"], help="OpenVINO's floats")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    weights_by_model = {
        name: get_benchmark_weights(name, arguments.own_norms) for name in arguments.models
    }
    for size_text in arguments.sizes:
        size = Size(*map(int, size_text.split("x")))
        for result in compare_latency(
            weights_by_model, size, arguments.everything, arguments.rounds, arguments.rest
        ):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
