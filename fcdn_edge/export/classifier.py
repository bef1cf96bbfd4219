"""Calibrate a classifier, select its exits, and score it against FP32."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcdn_edge import defaults
from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.backends.pool import BackendPool, open_backend_pool
from fcdn_edge.calib.calibration import check_fp16_ranges
from fcdn_edge.calib.calibration_data import render_synthetic_frames
from fcdn_edge.calib.classifier_calibration import (
    CALIBRATION_FRAMES,
    calibrate_classifier,
    quantize_classifier,
)
from fcdn_edge.calib.classifier_data import (
    MAX_VALIDATION_IMAGES,
    ImageSet,
    limit_image_count,
    read_source_images,
    read_split_images,
)
from fcdn_edge.calib.classifier_gate import (
    MIN_GATE_IMAGES,
    EarlyExitReport,
    compare_logits,
)
from fcdn_edge.calib.early_exit import (
    ExitPolicy,
    check_budget,
    compute_exit_costs,
    select_exit_policy,
)
from fcdn_edge.calib.ranges import DEFAULT_RANGE_METHOD
from fcdn_edge.data.classification import ClassificationDataset, open_classification_dataset
from fcdn_edge.errors import InputError
from fcdn_edge.export.classifier_messages import (
    UNCHECKED_STATEMENT,
    format_accuracy_error,
    format_statement,
)
from fcdn_edge.export.exporter import (
    SYNTHETIC_DATA_NAME,
    Exporter,
    ExportOptions,
    Selection,
    reject_validation_images,
)
from fcdn_edge.export.targets import EXPORT_TARGETS
from fcdn_edge.ir.exits import find_exits, select_exits
from fcdn_edge.ir.plan import Plan
from fcdn_edge.model.weights import Weights
from fcdn_edge.onnx_model.serialization import Model, create_model
from fcdn_edge.types import Classes
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import sample_evenly
from fcdn_edge.video.file_source import FileSource

FP16_RANGE_FRAMES = 8


class _Predictions(NamedTuple):
    """A model's `logits` [n, classes], the position [n] of each image's exit, and the backend."""

    logits: np.ndarray
    exits: np.ndarray
    backend: str


class ClassifierExporter(Exporter):
    """Exports a classifier, with its last exit or with those that meet a budget."""

    unsupported_options = ("class_map", "keep_float", "recover_seconds", "logits", "report", "dla")

    def __init__(self, weights: Weights, options: ExportOptions) -> None:
        super().__init__(weights, options)
        if options.classes is not None:
            classes = _read_classes(Path(options.classes), len(weights.metadata.classes))
            self.weights = replace(weights, metadata=replace(weights.metadata, classes=classes))
            self.input_files.append(Path(options.classes))
        self.metadata = create_model(self.weights, self.plan, "fp32", options.size).metadata
        self._check_options()
        self._source: FileSource | None = None
        self._dataset: ClassificationDataset | None = None
        if options.calib:
            self._source = FileSource([Path(path) for path in options.calib])
            if self._source.problems:
                raise InputError(self._source.problems[0])
            self.input_files += self._source.files
        if options.data is not None:
            dataset = open_classification_dataset(options.data)
            self._dataset = dataset.align_classes(self.metadata.classes)
            validation_images = dataset.get_split("val").images
            reject_validation_images(
                self.input_files, (path for path in validation_images if isinstance(path, Path))
            )
            self.input_files += dataset.files

    def select_model(self) -> Selection:
        options = self._options
        size = self.metadata.size
        class_names = self.metadata.classes.names
        if options.precision == "fp32" and not (options.has_frames or self._target.is_external):
            float_plan = select_exits(self.plan, {})
            model = self._build_model(float_plan)
            return Selection(model, float_plan, UNCHECKED_STATEMENT, list(class_names))

        calibration_images, gate_set = self._read_images()
        plan = self.plan
        range_method = None
        if options.precision == "int8":
            range_method = options.ranges or DEFAULT_RANGE_METHOD
            plan = quantize_classifier(plan, calibration_images, range_method, options.threads)
        exit_count = len(find_exits(plan))
        policy = ExitPolicy({}, exit_count - 1)
        if options.budget is not None:
            exit_models = (self._build_model(select_exits(plan, {}, i)) for i in range(exit_count))
            exit_logits = np.stack([self._infer(model, gate_set).logits for model in exit_models])
            policy = select_exit_policy(plan, size, exit_logits, options.budget)

        model = self._build_model(select_exits(plan, policy.thresholds, policy.last_exit))
        predictions = self._infer(model, gate_set)
        if options.precision == "fp16" and predictions.backend == OnnxRuntimeBackend.name:
            # A CPU may compute FP16 layers in FP32, which hides an overflow from the gate.
            images = sample_evenly(gate_set.images, FP16_RANGE_FRAMES)
            check_fp16_ranges(calibrate_classifier(self.plan, images, "minmax", options.threads))
        float_plan = select_exits(self.plan, policy.thresholds, policy.last_exit)
        reference_logits = self._infer_reference(float_plan, gate_set)
        accuracy = compare_logits(
            predictions.logits,
            reference_logits,
            gate_set.labels,
            class_names,
            options.bounds,
            gate_set.name,
            predictions.backend,
        )
        if options.budget is not None:
            report = self._report_exits(
                options.budget, policy, predictions, exit_logits[-1].argmax(1), gate_set.labels
            )
            accuracy = replace(accuracy, early_exit=report)
        unchecked_classes = [name for name in class_names if name not in accuracy.recall]
        return Selection(
            model,
            float_plan,
            format_statement(accuracy, model.metadata, unchecked_classes),
            unchecked_classes,
            passed=accuracy.passed,
            measured=True,
            verdict=accuracy,
            ranges=range_method,
            error_message=format_accuracy_error(accuracy, options.precision),
        )

    def _check_options(self) -> None:
        options = self._options
        if "classify" not in self._target.tasks:
            names = [name for name, target in EXPORT_TARGETS.items() if "classify" in target.tasks]
            raise InputError(
                f"--target {options.target} does not support classifiers",
                remedy=f"use --target {' or '.join(names)}",
            )
        is_int8 = options.precision == "int8"
        if not options.has_frames and (is_int8 or options.budget is not None):
            raise InputError(
                f"{'--int8' if is_int8 else '--budget'} needs images for a classifier",
                remedy="give --data with a labeled dataset, or --calib with images or video",
            )
        if not is_int8 and (options.calib_frames or (options.calib and options.data is not None)):
            raise InputError(
                f"--{options.precision} is not calibrated",
                remedy="omit --calib-frames, and give only one of --data and --calib",
            )
        if options.data is None and options.bounds.worst != defaults.MAX_CLASS_DROP:
            raise InputError("--max-class-drop needs a classifier's labels", remedy="give --data")
        if options.budget is not None:
            if len(find_exits(self.plan)) == 1:
                raise InputError(
                    f"--budget needs a Multi-Scale DenseNet, and {options.weights} has one exit",
                    remedy="omit --budget",
                )
            check_budget(self.plan, self.metadata.size, options.budget)

    def _read_images(self) -> tuple[list[np.ndarray], ImageSet]:
        """Return the images to calibrate on, which only INT8 has, and those to score."""
        options = self._options
        metadata = self.metadata
        count = (options.calib_frames or CALIBRATION_FRAMES) if options.precision == "int8" else 0
        if self._source:
            name = ", ".join(Path(path).resolve().name for path in options.calib)
            calibration_set, gate_set = read_source_images(
                self._source, name, metadata, count, hold_out=not self._dataset
            )
            images = calibration_set.images
        elif self._dataset and count:
            images = read_split_images(self._dataset, "train", metadata, count).images
        else:
            images = []
        if self._dataset:
            max_count = limit_image_count(MAX_VALIDATION_IMAGES, metadata)
            gate_set = read_split_images(self._dataset, "val", metadata, max_count)
        elif not self._source:
            frames = render_synthetic_frames(metadata.size, MIN_GATE_IMAGES)
            gate_set = ImageSet(SYNTHETIC_DATA_NAME, list(frames))
        return images, gate_set

    def _build_model(self, plan: Plan) -> Model:
        options = self._options
        model = create_model(self.weights, plan, options.precision, options.size)
        return self.finalize_model(model)

    def _infer(self, model: Model, image_set: ImageSet) -> _Predictions:
        return _infer_images(self.open_backends(model), image_set, "Scoring the export")

    def _infer_reference(self, plan: Plan, image_set: ImageSet) -> np.ndarray:
        model = create_model(self.weights, plan, "fp32", self._options.size)
        backends = open_backend_pool(model, OnnxRuntimeBackend.name, self._options.threads)
        return _infer_images(backends, image_set, "Scoring FP32").logits

    def _report_exits(
        self,
        budget: float,
        policy: ExitPolicy,
        predictions: _Predictions,
        last_classes: np.ndarray,
        labels: np.ndarray | None,
    ) -> EarlyExitReport:
        costs = compute_exit_costs(self.plan, self.metadata.size, policy.exits)
        shares = np.bincount(predictions.exits, minlength=len(costs)) / len(last_classes)
        return EarlyExitReport(
            budget=budget,
            mean_cost=float(shares @ costs),
            last_exit_top1=None if labels is None else 100 * float(np.mean(last_classes == labels)),
            same_as_last_exit=100 * float(np.mean(last_classes == predictions.logits.argmax(1))),
            exits=list(policy.exits),
            thresholds=list(policy.thresholds.values()),
            costs=costs.tolist(),
            shares=shares.tolist(),
        )


def _infer_images(backends: BackendPool, image_set: ImageSet, title: str) -> _Predictions:
    """Run every image of `image_set`, and close `backends`."""
    with closing(backends), backends.acquire_backend(backends.model.metadata.size) as backend:
        results = [backend.infer(image) for image in create_progress_bar(title, image_set.images)]
    logits = np.stack([outputs["logits"] for outputs in results])
    exits = np.array([outputs.get("exit", 0) for outputs in results])
    return _Predictions(logits, exits, backend.name)


def _read_classes(path: Path, class_count: int) -> Classes:
    """Return the classes that the text file `path` names, one per line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read --classes {path} as UTF-8 text: {error}") from error
    names = tuple(filter(None, map(str.strip, lines)))
    if len(names) != class_count:
        raise InputError(
            f"--classes {path} must have one line per class ({class_count}), got {len(names)}"
        )
    return Classes.from_names(names)
