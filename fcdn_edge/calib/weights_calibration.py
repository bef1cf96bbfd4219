"""Calibrate trained weights and record their INT8 accuracy, so that they export without data."""

from __future__ import annotations

from contextlib import closing
from dataclasses import asdict, replace

from fcdn_edge import defaults
from fcdn_edge.backends.pool import open_backend_pool
from fcdn_edge.backends.selection import select_cpu_backend
from fcdn_edge.calib.accuracy_gate import AccuracyBounds, AccuracyGate, get_validation_readers
from fcdn_edge.calib.calibration import Calibration, attach_calibration
from fcdn_edge.calib.calibration_data import sample_training_frames
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.calib.ranges import DEFAULT_RANGE_METHOD
from fcdn_edge.data.dataset import Dataset
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.model.weights import Weights
from fcdn_edge.onnx_model.serialization import create_model


def calibrate_weights(weights: Weights, dataset: Dataset) -> Calibration:
    """Return the calibration of `weights` on the train split of `dataset`, with default settings.

    Raises:
        InputError: At least half of the frames are blank, or an activation overflows.
    """
    model = create_model(weights, lower_weights(weights), "fp32")
    frames, frame_count = sample_training_frames(
        dataset, model.metadata, defaults.CALIBRATION_FRAMES
    )
    return PlanObserver(model.plan, frames, frame_count).compute_calibration(DEFAULT_RANGE_METHOD)


def record_accuracy(weights: Weights, dataset: Dataset, calibration: Calibration) -> Weights:
    """Return a copy of `weights` that stores `calibration` and the INT8 accuracy that it gives.

    The accuracy is measured on the CPU, on the val split of `dataset`. It is stored even if it
    exceeds the default bounds. `get_recorded_accuracy` reads it.
    """
    plan = lower_weights(weights)
    reference = create_model(weights, plan, "fp32")
    sample_readers = get_validation_readers(dataset, reference.metadata)
    gate = AccuracyGate(reference, sample_readers, f"{dataset.name} val")
    model = create_model(weights, quantize_plan(plan, calibration), "int8")
    with closing(open_backend_pool(model, select_cpu_backend(model))) as backends:
        accuracy = gate.evaluate_backend(backends, AccuracyBounds())
    notes = {**weights.metadata.notes, "int8": asdict(accuracy)}
    metadata = replace(weights.metadata, notes=notes)
    return attach_calibration(replace(weights, metadata=metadata), calibration)
