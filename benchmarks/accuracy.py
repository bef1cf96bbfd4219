"""Measure the IoU that INT8 loses: against other quantizers, or in an ablation of our own."""

import argparse
import json
from contextlib import closing
from functools import partial

import numpy as np

from fcdn_edge import defaults
from fcdn_edge.backends.base import Backend
from fcdn_edge.backends.cpu.backend import CpuBackend
from fcdn_edge.backends.pool import BackendPool
from fcdn_edge.backends.selection import open_backend
from fcdn_edge.calib.accuracy_gate import AccuracyBounds, AccuracyGate, read_resized_sample
from fcdn_edge.calib.calibration_data import sample_training_frames
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.calib.ranges import DEFAULT_RANGE_METHOD, RANGE_METHODS
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.runtime.loading import load_model


class PeerBackend(Backend):
    """Adapts a runner of `benchmarks.peers`, which maps a frame to its mask, to `Backend`."""

    def __init__(self, name, infer_mask):
        self.name = name
        self._infer_mask = infer_mask

    def infer(self, image):
        return {"mask": self._infer_mask(image)}


def iterate_peer_backends(model_name, frames):
    """Yield `(label, backend)` for our backends, then for other quantizers run on `frames`."""
    from benchmarks import peers
    from benchmarks.stock import export_stock_onnx

    for precision, name in (("int8", "cpu"), ("int8", "onnxruntime"), ("fp16", "onnxruntime")):
        backend = open_backend(load_model(model_name, precision), name)
        yield f"fcdn-edge {precision} on {name}", backend

    weights = load_weights(model_name)
    stock_graph = export_stock_onnx(weights, weights.metadata.size)
    label = "NNCF on OpenVINO"
    runner = peers.create_openvino_runner(stock_graph, "f32", frames, correct_biases=True)
    yield label, PeerBackend(label, runner)

    label = "ONNX Runtime's quantizer"
    runner = peers.create_onnxruntime_runner(peers.quantize_with_onnxruntime(stock_graph, frames))
    yield label, PeerBackend(label, runner)


def iterate_ablation_backends(model, frames):
    """Yield `(label, backend)` for each range method, then with each refinement disabled."""
    observer = PlanObserver(model.plan, frames, len(frames))
    unaugmented_observer = PlanObserver(model.plan, frames, len(frames), augment_colors=False)
    calibrations = {method: observer.compute_calibration(method) for method in RANGE_METHODS}
    default_calibration = calibrations[DEFAULT_RANGE_METHOD]
    calibrations |= {
        "no color augmentation": unaugmented_observer.compute_calibration(DEFAULT_RANGE_METHOD),
        "nearest rounding": {
            name: statistics._replace(covariance=np.eye(len(statistics.covariance)))
            for name, statistics in default_calibration.items()
        },
        "no bias correction": {
            name: statistics._replace(mean=0 * statistics.mean)
            for name, statistics in default_calibration.items()
        },
    }
    for label, calibration in calibrations.items():
        yield label, CpuBackend(quantize_plan(model.plan, calibration), model.metadata.size)


def score_backend(gate, backend, label):
    """Return the scores of `backend` and its drops from the reference of `gate`, and close it."""
    with closing(BackendPool(gate.reference, lambda *_: backend, label)) as backends:
        accuracy = gate.evaluate_backend(backends, AccuracyBounds())
    return {
        "drop": accuracy.drop,
        "worst": accuracy.worst_class,
        "same_pixels": accuracy.same_pixels,
        **vars(accuracy.exported),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=defaults.MODEL_NAME)
    parser.add_argument(
        "--choices",
        action="store_true",
        help="run the ablation on the val split, instead of the other quantizers on the test split",
    )
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.data)
    base_size = load_weights(arguments.model).metadata.size
    reference = load_model(arguments.model, "fp32", base_size)  # the peers' graphs have one size
    metadata = reference.metadata
    frames = list(sample_training_frames(dataset, metadata, defaults.CALIBRATION_FRAMES)[0])
    samples = dataset.get_split("val" if arguments.choices else "test")
    sample_readers = [partial(read_resized_sample, dataset, sample, metadata) for sample in samples]
    gate = AccuracyGate(reference, sample_readers, dataset.name)
    print(json.dumps({"fp32": vars(gate.reference_scores)}), flush=True)
    if arguments.choices:
        backends = iterate_ablation_backends(reference, frames)
    else:
        backends = iterate_peer_backends(arguments.model, frames)
    for label, backend in backends:
        print(json.dumps({label: score_backend(gate, backend, label)}), flush=True)


if __name__ == "__main__":
    main()
