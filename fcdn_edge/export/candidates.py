"""Build candidate segmentation models, score them, and select the one to export."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import cast

from fcdn_edge import defaults
from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.backends.pool import BackendPool
from fcdn_edge.calib.accuracy_gate import (
    AccuracyGate,
    AccuracyResult,
    get_recorded_accuracy,
    get_validation_readers,
)
from fcdn_edge.calib.calibration import (
    Calibration,
    check_fp16_ranges,
    read_calibration,
    widen_ranges,
)
from fcdn_edge.calib.calibration_data import (
    CalibrationFrames,
    create_sample_readers,
    render_synthetic_frames,
    sample_training_frames,
)
from fcdn_edge.calib.mixed_precision import measure_sensitivity, recover_accuracy
from fcdn_edge.calib.observers import PlanObserver
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.calib.ranges import DEFAULT_RANGE_METHOD, RANGE_METHODS, RangeMethod
from fcdn_edge.data.dataset import Dataset
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.data.scoring import MaskScorer, prepare_scoring
from fcdn_edge.errors import InputError
from fcdn_edge.export.exporter import (
    SYNTHETIC_DATA_NAME,
    Exporter,
    ExportOptions,
    Selection,
    reject_validation_images,
)
from fcdn_edge.export.messages import (
    format_accuracy_error,
    format_statement,
    list_unchecked_classes,
)
from fcdn_edge.export.result import ExportResult
from fcdn_edge.ir.lowering import REMAINDER_SUFFIX, STEP_NAME_SEPARATOR
from fcdn_edge.ir.plan import Plan
from fcdn_edge.model.weights import Weights
from fcdn_edge.onnx_model.serialization import Model, create_model
from fcdn_edge.utils.files import write_bytes_atomically

STORED_RANGES = "stored"  # the range method that stands for the calibration in the weights file
SYNTHETIC_CALIBRATION_FRAMES = 8
# The gate scores as many synthetic frames as have this total area, within the frame limit.
SYNTHETIC_GATE_PIXELS = 2 * 480 * 360
MAX_SYNTHETIC_GATE_FRAMES = 4


class SegmentationExporter(Exporter):
    """Exports a segmentation model, after a search for a candidate within the bounds.

    A candidate is identified by a range method and the names of its extra floating-point steps.

    Attributes:
        size: The exact input size, or else the base size.
        gate: The accuracy gate, if `select_quantization` has measured a candidate.

    Raises:
        InputError: The data is not usable, a pattern in `keep_float` matches no layer, or `calib`
            contains a validation image.
    """

    unsupported_options = ("classes", "budget")

    def __init__(self, weights: Weights, options: ExportOptions) -> None:
        super().__init__(weights, options)
        self._check_options()
        self._precision = options.precision
        self._max_frame_count = options.calib_frames or defaults.CALIBRATION_FRAMES
        self._threads = options.threads

        exact_size = options.size or (weights.metadata.size if self._target.is_external else None)
        self._reference = create_model(weights, self.plan, "fp32", exact_size)
        self.size = self._reference.metadata.size
        self.metadata = replace(
            self._reference.metadata,
            precision=options.precision,
            logits=options.logits,
            dla_core=options.dla,
        )
        self._requested_float_steps = _match_step_names(self.plan, options.keep_float)

        self.gate: AccuracyGate | None = None
        self._calibrations: dict[str, Calibration] = {}  # by range method
        self._sensitivities: dict[str, dict[str, float]] = {}  # by range method
        self._changed_pixel_fractions: dict[tuple[str, ...], list[float]] = {}  # by candidate
        self._selected_candidate: tuple[str, ...] = ()
        if stored_calibration := read_calibration(self.weights, self.plan):
            self._calibrations[STORED_RANGES] = stored_calibration

        self._dataset: Dataset | None = None
        self._scorer: MaskScorer | None = None
        if options.data is not None:
            dataset = open_dataset(options.data, options.class_map)
            self._dataset, self._scorer = prepare_scoring(dataset, self.metadata.classes)
        self._calibration_frames: CalibrationFrames | None = None
        if options.calib:
            self._calibration_frames = CalibrationFrames(
                options.calib,
                self._reference.metadata,
                self._max_frame_count,
                hold_out=self._dataset is None,
            )
            self.input_files += self._calibration_frames.source.files
        if self._dataset:
            validation_files = (sample.image for sample in self._dataset.get_split("val"))
            reject_validation_images(self.input_files, validation_files)
            self.input_files += self._dataset.files
        if options.class_map is not None:
            self.input_files.append(Path(options.class_map))

    def select_model(self) -> Selection:
        options = self._options
        range_method, float_step_names, accuracy = self.select_quantization(
            options.ranges, options.recover_seconds
        )
        self._selected_candidate = (range_method, *float_step_names)
        model = self.build_candidate(range_method, float_step_names)
        is_int8 = self._precision == "int8"
        is_measured = self.gate is not None
        is_applicable = accuracy and (is_measured or accuracy.describes_model(model.metadata))
        verdict = accuracy if is_applicable else None
        # Ranges that passed for another model prove nothing, but failed ranges are not exported.
        passed = None if accuracy is None or (accuracy.passed and not verdict) else accuracy.passed
        needs_sensitivity = is_measured and is_int8 and (options.report or not passed)
        selection = Selection(
            model,
            self.plan,
            format_statement(verdict, model.metadata, is_measured),
            list_unchecked_classes(verdict, model.metadata),
            passed=passed,
            measured=is_measured,
            verdict=verdict,
            ranges=range_method if is_int8 else None,
            sensitivity=self.get_sensitivity(range_method) if needs_sensitivity else {},
        )
        if accuracy and not accuracy.passed:
            return replace(selection, error_message=format_accuracy_error(accuracy, selection))
        return selection

    def write_report(self, result: ExportResult, backends: BackendPool) -> None:
        if self._options.report and self.gate:
            from fcdn_edge.export.report import render_report  # only a report needs jinja2

            fractions = self._changed_pixel_fractions[self._selected_candidate]
            html = render_report(result, self.gate, fractions, backends, self._options.weights)
            write_bytes_atomically(self._options.report, html.encode())

    def select_quantization(
        self, range_method: str | None, timeout_seconds: float
    ) -> tuple[str, list[str], AccuracyResult | None]:
        """Return `(range_method, float_step_names, accuracy)` for the candidate to export.

        The first candidate uses `range_method`, or a default if that is None. If it is INT8 and
        exceeds the bounds, `recover_accuracy` searches for up to `timeout_seconds`. Without `data`
        and `calib`, FP16 is scored on synthetic frames, and `accuracy` is None for FP32. For INT8
        it is then the result that is recorded in the weights, which may be for another size. For an
        external target, every precision is scored on synthetic frames, without a search.

        Raises:
            InputError: The precision is INT8, and there are neither frames nor stored ranges. Or
                it is FP16, and an activation overflows.
        """
        is_int8 = self._precision == "int8"
        has_frames = self._options.has_frames
        if not has_frames and self._precision != "fp16":
            recorded_accuracy = self._get_recorded_accuracy() if is_int8 else None
            if not self._target.is_external or (recorded_accuracy and not recorded_accuracy.passed):
                return STORED_RANGES, [], recorded_accuracy
            range_method = STORED_RANGES
        range_method = range_method or self._get_default_range_method()
        if is_int8 and self._calibration_frames:
            # Calibrate first: creating the gate consumes any calibration frames that remain.
            self._get_calibration(range_method)
        self.gate = self._create_gate()
        accuracy = self._evaluate_candidate(range_method, ())
        if self._precision == "fp16" and accuracy.backend == OnnxRuntimeBackend.name:
            # A CPU may compute FP16 layers in FP32, which hides an overflow from the gate.
            check_fp16_ranges(self._baseline_calibration)
        if accuracy.passed or not is_int8 or not has_frames:
            return range_method, [], accuracy
        return recover_accuracy(
            self._evaluate_candidate,
            {range_method: accuracy},
            RANGE_METHODS,
            self.get_sensitivity,
            timeout_seconds,
        )

    def build_candidate(self, range_method: str, float_step_names: Collection[str]) -> Model:
        """Return a candidate, after `finalize_model`.

        For INT8, `float_step_names` and the steps that match `keep_float` are not quantized.
        """
        plan = self.plan
        if self._precision == "int8":
            all_float_steps = self._requested_float_steps.union(float_step_names)
            plan = quantize_plan(plan, self._get_calibration(range_method), all_float_steps)
        float_steps = create_model(self.weights, plan, self._precision).metadata.float_steps
        return self.finalize_model(Model(replace(self.metadata, float_steps=float_steps), plan))

    def get_sensitivity(self, range_method: str) -> dict[str, float]:
        """Return the cached result of `measure_sensitivity` for `range_method`. It needs `gate`."""
        assert self.gate
        if range_method not in self._sensitivities:
            calibration = self._get_calibration(range_method)
            sensitivity = measure_sensitivity(self.gate, calibration, self._threads)
            self._sensitivities[range_method] = sensitivity
        return self._sensitivities[range_method]

    def _check_options(self) -> None:
        options = self._options
        is_scored = options.has_frames or options.precision == "fp16" or self._target.is_external
        if options.report and not is_scored:
            raise InputError("reports (--report) need frames", remedy="give --data or --calib")
        if options.class_map is not None and options.data is None:
            raise InputError(
                "--class-map applies to the classes of a dataset", remedy="give --data"
            )
        if options.logits and not self._target.supports_logits:
            raise InputError(
                f"--target {options.target} cannot have a second output", remedy="omit --logits"
            )

    def _get_recorded_accuracy(self) -> AccuracyResult:
        if STORED_RANGES not in self._calibrations:
            raise InputError(
                f"{self._options.weights} has no INT8 ranges that were measured on these weights",
                remedy="give --data with labelled frames, or --calib with your own footage",
            )
        return replace(get_recorded_accuracy(self.weights), bounds=self._options.bounds)

    def _get_default_range_method(self) -> str:
        # Quantization-aware training fitted the weights to the ranges that are stored with them.
        is_fitted = STORED_RANGES in self._calibrations and self.weights.metadata.notes.get("qat")
        return STORED_RANGES if is_fitted and not self._calibration_frames else DEFAULT_RANGE_METHOD

    def _get_calibration(self, range_method: str) -> Calibration:
        if range_method not in self._calibrations:
            calibration = self._observer.compute_calibration(cast(RangeMethod, range_method))
            if self._may_lack_classes():
                calibration = widen_ranges(calibration, self._baseline_calibration)
            self._calibrations[range_method] = calibration
        return self._calibrations[range_method]

    def _may_lack_classes(self) -> bool:
        """Return whether the measured ranges could clip a class that the frames do not contain."""
        if self._calibration_frames:
            return True
        assert self.gate
        return None in self.gate.reference_scores.iou.values()

    @cached_property
    def _baseline_calibration(self) -> Calibration:
        """The stored calibration, or for weights that have none, that of synthetic frames."""
        if STORED_RANGES in self._calibrations:
            return self._calibrations[STORED_RANGES]
        frames = render_synthetic_frames(self.size, SYNTHETIC_CALIBRATION_FRAMES)
        observer = PlanObserver(self.plan, frames, SYNTHETIC_CALIBRATION_FRAMES, self._threads)
        return observer.compute_calibration("minmax")

    @cached_property
    def _observer(self) -> PlanObserver:
        if calibration_frames := self._calibration_frames:
            frame_count = calibration_frames.frame_count
            return PlanObserver(self.plan, calibration_frames, frame_count, self._threads)
        assert self._dataset
        frames, frame_count = sample_training_frames(
            self._dataset, self._reference.metadata, self._max_frame_count
        )
        return PlanObserver(self.plan, frames, frame_count, self._threads)

    def _create_gate(self) -> AccuracyGate:
        if self._dataset:
            sample_readers = get_validation_readers(self._dataset, self._reference.metadata)
            data_name = f"{self._dataset.name} val"
        elif self._calibration_frames:
            sample_readers = self._calibration_frames.get_sample_readers()
            data_name = self._calibration_frames.name
        else:
            frame_count = math.ceil(SYNTHETIC_GATE_PIXELS / math.prod(self.size))
            frame_count = min(frame_count, MAX_SYNTHETIC_GATE_FRAMES)
            sample_readers = create_sample_readers(render_synthetic_frames(self.size, frame_count))
            data_name = SYNTHETIC_DATA_NAME
        return AccuracyGate(self._reference, sample_readers, data_name, self._threads, self._scorer)

    def _evaluate_candidate(
        self, range_method: str, float_step_names: Collection[str]
    ) -> AccuracyResult:
        assert self.gate
        model = self.build_candidate(range_method, float_step_names)
        if float_step_names and self._backend_name in ("cpu", "cuda"):
            self._backend_name = "onnxruntime"  # the fused backends run no floating-point steps
        with closing(self.open_backends(model)) as backends:
            accuracy = self.gate.evaluate_backend(backends, self._options.bounds)
        candidate_key = (range_method, *float_step_names)
        self._changed_pixel_fractions[candidate_key] = self.gate.changed_pixel_fractions
        return accuracy


def _match_step_names(plan: Plan, patterns: Sequence[str]) -> set[str]:
    """Return the names of the steps whose name, or one of whose layers, matches a glob pattern."""
    step_names: set[str] = set()
    for pattern in patterns:
        matches = set()
        for step in plan:
            layer_names = step.name.removesuffix(REMAINDER_SUFFIX).split(STEP_NAME_SEPARATOR)
            if any(fnmatchcase(name, pattern) for name in (step.name, *layer_names)):
                matches.add(step.name)
        if not matches:
            raise InputError(
                f"no layer matches --keep-float {pattern!r}",
                remedy="use layer names such as encoder0_1, down2, up3 and head",
            )
        step_names |= matches
    return step_names
