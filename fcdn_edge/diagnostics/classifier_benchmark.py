"""Time and score classifiers, those with early exits at several budgets.

An early exit's latency depends on the image, so the mean is taken over a dataset's images.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcdn_edge import defaults
from fcdn_edge.calib.classifier_calibration import CALIBRATION_FRAMES, quantize_classifier
from fcdn_edge.calib.classifier_data import (
    MAX_VALIDATION_IMAGES,
    limit_image_count,
    read_split_images,
)
from fcdn_edge.calib.early_exit import ExitPolicy, compute_exit_costs, select_exit_policy
from fcdn_edge.data.classification import (
    ClassificationDataset,
    LabeledImages,
    open_classification_dataset,
)
from fcdn_edge.diagnostics.benchmark import (
    check_cases,
    create_result,
    limit_threads,
    select_backends,
)
from fcdn_edge.diagnostics.benchmark_results import BenchmarkResult, ClassifierTiming
from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import find_exits, select_exits
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import Precision
from fcdn_edge.model.resolver import load_weights, resolve_model
from fcdn_edge.onnx_model.serialization import Model, create_model
from fcdn_edge.runtime.classifier import Classifier
from fcdn_edge.runtime.classifier_evaluation import score_images
from fcdn_edge.runtime.loading import load_model, open_runner
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import Size
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.sequences import iterate_batches, sample_evenly

BUDGET_COUNT = 6
MAX_TIMED_IMAGES = 2000
_IMAGES_PER_TURN = 25  # Alternating after each image would evict every model from the CPU's cache.
_PAUSE_SECONDS = 0.02  # lets the previous backend's threads stop spin-waiting


class _Case(NamedTuple):
    """One model to time, and the budget that its exits were selected for, if any."""

    name: str
    model: Model
    budget: float | None
    backend: str


def run_classifier_benchmark(
    models: Sequence[PathLike],
    precisions: Sequence[Precision] = (),
    backends: Sequence[str] = (),
    *,
    size: tuple[int, int] | None = None,
    data: PathLike | None = None,
    split: str = "val",
    seconds: float = defaults.BENCH_SECONDS,
    threads: int | None = None,
) -> BenchmarkResult:
    """Time every combination of model, precision, budget and backend, in turns in this process.

    Args:
        models: Exported files, which run with their own exits, or weights.
        precisions: By default an exported file's own precision, and FP32 for weights.
        data: A labeled dataset. Weights are calibrated on its train split, and their exits are
            selected on its val split. Without it, weights run with only their last exit.
        split: The split of `data` that is scored, and of which up to MAX_TIMED_IMAGES are timed.
        backends, size, seconds, threads: See `run_benchmark`.

    Raises:
        InputError: An argument is invalid, or no combination can run on this machine.
    """
    threads = limit_threads(threads)
    dataset = None if data is None else open_classification_dataset(data)
    images = dataset.get_split(split) if dataset else None
    names = [Path(source).name for source in models]
    if len(set(names)) < len(names):  # as for the weights.safetensors of several runs
        names = list(map(str, models))
    requested_precisions: Sequence[Precision | None] = precisions or [None]
    cases = [
        _Case(name, model, budget, backend)
        for name, source in zip(names, models, strict=True)
        for precision in requested_precisions
        for budget, model in _create_models(source, precision, size, dataset, threads).items()
        for backend in select_backends(model, backends)
    ]
    check_cases(cases, backends)
    with ExitStack() as stack:
        classifiers = [
            stack.enter_context(open_runner(case.model, case.backend, threads))
            for case in create_progress_bar("Loading", cases, unit=" cases")
        ]
        durations = _time_in_turns(classifiers, images, seconds)
        timings = [
            _create_timing(case, classifier, 1e3 * np.array(case_seconds), dataset, split)
            for case, classifier, case_seconds in zip(cases, classifiers, durations, strict=True)
        ]
    return create_result(
        threads, data, [], classifier_timings=timings, split=split if dataset else None
    )


def _create_models(
    source: PathLike,
    precision: Precision | None,
    size: tuple[int, int] | None,
    dataset: ClassificationDataset | None,
    threads: int,
) -> dict[float | None, Model]:
    """Return the models of `source` by budget. Only weights with early exits have budgets."""
    is_exported = resolve_model(source)[1] == "onnx"
    if dataset is None and precision == "int8" and not is_exported:
        raise InputError(f"--int8 needs --data, to calibrate the weights {source}")
    if dataset is None or is_exported:
        model = load_model(source, precision, size, "classify")
        if dataset:
            dataset.align_classes(model.metadata.classes)  # to fail before the timing
        elif model.metadata.exit_thresholds:
            raise InputError(
                f"{source} has early exits, so its latency depends on the images",
                remedy="give --data",
            )
        return {None: model}

    weights = load_weights(source, "classify")
    dataset = dataset.align_classes(weights.metadata.classes)
    plan = lower_weights(weights)
    input_size = Size(*size) if size else weights.metadata.size
    metadata = create_model(weights, plan, "fp32", input_size).metadata
    if precision == "int8":
        images = read_split_images(dataset, "train", metadata, CALIBRATION_FRAMES).images
        plan = quantize_classifier(plan, images, threads=threads)

    def create_exit_model(policy: ExitPolicy) -> Model:
        exit_plan = select_exits(plan, policy.thresholds, policy.last_exit)
        return create_model(weights, exit_plan, precision or "fp32", input_size)

    exit_models = [create_exit_model(ExitPolicy({}, i)) for i in range(len(find_exits(plan)))]
    if len(exit_models) == 1:
        return {None: exit_models[0]}
    max_count = limit_image_count(MAX_VALIDATION_IMAGES, metadata)
    inputs = read_split_images(dataset, "val", metadata, max_count).images
    exit_logits = np.stack([_compute_logits(model, inputs, threads) for model in exit_models])
    (min_cost,) = compute_exit_costs(plan, input_size, [0])
    return {
        budget: create_exit_model(select_exit_policy(plan, input_size, exit_logits, budget))
        for budget in np.linspace(min_cost, 1, BUDGET_COUNT).tolist()
    }


def _compute_logits(model: Model, inputs: list[np.ndarray], threads: int) -> np.ndarray:
    with open_runner(model, "auto", threads) as classifier:
        backend = classifier.base_backend
        progress_bar = create_progress_bar("Selecting exits", inputs, unit=" images")
        return np.stack([backend.infer(image)["logits"] for image in progress_bar])


def _time_in_turns(
    classifiers: list[Classifier], images: LabeledImages | None, seconds: float
) -> list[list[float]]:
    """Return the seconds of each `Backend.infer` call of each classifier, on the same images.

    Whole passes over the images are repeated until `seconds` per classifier have elapsed.
    """
    durations: list[list[float]] = [[] for _ in classifiers]
    deadline = time.perf_counter() + seconds * len(classifiers)
    with create_progress_bar("Timing", unit=" images") as progress_bar:
        while not durations[0] or time.perf_counter() < deadline:
            for turn_images in _iterate_turns(images, classifiers[0].size):
                for classifier, case_durations in zip(classifiers, durations, strict=True):
                    case_durations.extend(_time_turn(classifier, turn_images))
                progress_bar.update(len(turn_images))
    return durations


def _iterate_turns(images: LabeledImages | None, size: Size) -> Iterator[list[np.ndarray]]:
    """Yield one pass over evenly spaced `images`, or over copies of a synthetic frame of `size`."""
    if images is None:
        yield [StreetScene(0).render(0, size)[0]] * _IMAGES_PER_TURN
    else:
        indices = sample_evenly(np.argsort(images.labels, kind="stable").tolist(), MAX_TIMED_IMAGES)
        yield from iterate_batches(map(images.read_image, indices), _IMAGES_PER_TURN)


def _time_turn(classifier: Classifier, images: list[np.ndarray]) -> Iterator[float]:
    inputs = list(map(classifier.prepare_input, images))
    backend = classifier.base_backend
    time.sleep(_PAUSE_SECONDS)
    backend.infer(inputs[0])  # an untimed warm-up
    for image in inputs:
        start_time = time.perf_counter()
        backend.infer(image)
        yield time.perf_counter() - start_time


def _create_timing(
    case: _Case,
    classifier: Classifier,
    milliseconds: np.ndarray,
    dataset: ClassificationDataset | None,
    split: str,
) -> ClassifierTiming:
    scores = None
    if dataset:
        images = dataset.align_classes(classifier.classes).get_split(split)
        scores = score_images(classifier, images)
    return ClassifierTiming(
        model=case.name,
        weights_sha256=case.model.metadata.weights_sha256,
        precision=classifier.precision,
        backend=classifier.backend,
        size=classifier.size,
        budget=case.budget,
        mean_ms=float(milliseconds.mean()),
        median_ms=float(np.median(milliseconds)),
        p99_ms=float(np.percentile(milliseconds, 99)),
        top1=scores.top1 if scores else None,
        exit_shares=scores.exit_shares if scores else None,
    )
