"""Latency of the FP32 and INT8 exports in default ONNX Runtime sessions, interleaved.

python -m benchmarks.stock_runtime [--models fcdn-lite ...] [--size 480x360] [--rounds 9]

Prints one JSON object per model. A speedup is the FP32 export's median time divided by the INT8
export's. An agreement is the percentage of pixels whose class the cpu backend also gives for
that export.
"""

import argparse
import json
from dataclasses import replace
from functools import partial

import numpy as np

from fcdn_edge import defaults
from fcdn_edge.backends.onnx_runtime import disable_telemetry
from fcdn_edge.backends.selection import open_backend
from fcdn_edge.calib.calibration import read_calibration
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.export.targets import DEFAULT_TARGET, EXPORT_TARGETS
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.architecture import ARCHITECTURES
from fcdn_edge.model.resolver import BUNDLED_MODELS, load_weights
from fcdn_edge.model.weights import Weights, get_tensor_shapes
from fcdn_edge.onnx_model.serialization import create_model
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import Size
from fcdn_edge.utils.timing import time_interleaved

disable_telemetry()

import onnxruntime  # noqa: E402

INT8_TARGETS = (DEFAULT_TARGET, "onnxruntime")


def create_random_weights(architecture):
    """Return weights of `architecture` with random kernels and identity normalizations."""
    metadata = replace(load_weights(defaults.MODEL_NAME).metadata, architecture=architecture)
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in get_tensor_shapes(metadata.layers).items():
        if len(shape) == 4:
            tensors[name] = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype("f4")
        else:
            tensors[name] = np.full(shape, name.endswith(("weight", "running_var")), "f4")
    return Weights(metadata, tensors)


def compare_exports(name, size, round_count):
    """Return the measurements of the bundled model `name`, or of random weights if none is."""
    is_bundled = name in BUNDLED_MODELS
    weights = load_weights(name) if is_bundled else create_random_weights(ARCHITECTURES[name])
    frame = StreetScene(0).render(0, size)[0]
    plan = lower_weights(weights)
    if is_bundled:
        calibration = read_calibration(weights, plan)
    else:
        calibration = PlanObserver(plan, [frame], 1).compute_calibration("minmax")
    int8_model = create_model(weights, quantize_plan(plan, calibration), "int8", size)
    models = {"fp32": create_model(weights, plan, "fp32", size)}
    models |= {target: EXPORT_TARGETS[target].convert_model(int8_model) for target in INT8_TARGETS}
    calls = {
        key: partial(
            onnxruntime.InferenceSession(model.serialize({})).run, None, {"image": frame[None]}
        )
        for key, model in models.items()
    }
    durations = time_interleaved(calls, round_count)
    median_ms = {key: 1e3 * float(np.median(seconds)) for key, seconds in durations.items()}
    result = {"model": name, "size": str(size), "fp32_ms": round(median_ms["fp32"], 1)}
    for target in INT8_TARGETS:
        (masks,) = calls[target]()
        expected = open_backend(models[target], "cpu").infer(frame)["mask"]
        result[f"int8 --target {target}"] = {
            "ms": round(median_ms[target], 1),
            "speedup": round(median_ms["fp32"] / median_ms[target], 2),
            "agreement": round(100 * float((masks[0] == expected).mean()), 2),
        }
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        default=["fcdn-lite", "fcdn-nano", "fcdn56", "fcdn67"],
        choices=list(ARCHITECTURES),
    )
    parser.add_argument("--size", default="480x360")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    size = Size(*map(int, arguments.size.split("x")))
    for name in arguments.models:
        print(json.dumps(compare_exports(name, size, arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
