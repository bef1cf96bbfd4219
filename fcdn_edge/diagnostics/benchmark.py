"""Time models, precisions and backends on this machine."""

from __future__ import annotations

import multiprocessing
import platform
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fcdn_edge import defaults
from fcdn_edge.backends.cpu.isa import list_supported_isas
from fcdn_edge.backends.selection import list_available_backends
from fcdn_edge.data.formats import open_dataset
from fcdn_edge.diagnostics.benchmark_results import BenchmarkResult, Timing
from fcdn_edge.diagnostics.reference_workloads import HashWorkload, measure_convolution_ratio
from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.ir.plan import Precision
from fcdn_edge.model.resolver import BUNDLED_MODELS, resolve_model
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.runtime.evaluation import evaluate
from fcdn_edge.runtime.loading import load, load_model
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.utils.concurrency import count_usable_cores
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.timing import time_interleaved

_MIN_ROUND_COUNT = 10
_CPU_BACKENDS = ("cpu", "onnxruntime")


def run_benchmark(
    models: Sequence[PathLike] = (),
    precisions: Sequence[Precision] = (),
    backends: Sequence[str] = (),
    *,
    size: tuple[int, int] | None = None,
    data: PathLike | None = None,
    class_map: PathLike | None = None,
    seconds: float = defaults.BENCH_SECONDS,
    threads: int | None = None,
    measure_ratio: bool = True,
) -> BenchmarkResult:
    """Time every combination of model, precision and backend that can run, each in a new process.

    Args:
        models: Paths or bundled names, by default all bundled models.
        precisions: By default each model's own precision, and also FP32 for weights.
        backends: Backend names, by default all that are available.
        size: The input (width, height), by default each model's base size.
        data: A dataset on whose validation split each case is scored.
        class_map: A file that maps the classes of `data` to the models', or "cityscapes".
        seconds: The minimum time for which each case is measured.
        threads: The number of CPU threads, limited to the usable cores, which are the default.
        measure_ratio: Whether to measure `Timing.convolution_ratio`, which only comparisons need.

    Raises:
        InputError: An argument is invalid, or no combination can run on this machine.
        FcdnError: The process of a case was terminated.
    """
    if class_map is not None and data is None:
        raise InputError(
            "--class-map needs --data", remedy="give the dataset whose classes it maps"
        )
    cases = [
        case
        for source in models or list(BUNDLED_MODELS)
        for case in _list_cases(source, precisions, backends, size)
    ]
    check_cases(cases, backends)
    data_sha256 = None if data is None else open_dataset(data, class_map).compute_sha256("val")
    threads = limit_threads(threads)
    time_case = partial(
        _time_case,
        size=size,
        data=data,
        seconds=seconds,
        threads=threads,
        class_map=class_map,
        measure_ratio=measure_ratio,
    )
    timings = []
    for case in create_progress_bar("Timing", cases, unit=" cases"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            try:
                timings.append(executor.submit(time_case, *case).result())
            except BrokenProcessPool as error:
                raise FcdnError(
                    f"the process that timed {' '.join(map(str, case))} was terminated",
                    remedy="if memory ran out, use a smaller model or --size",
                ) from error
    return create_result(threads, data, timings, data_sha256=data_sha256)


def limit_threads(threads: int | None) -> int:
    """Return `threads`, limited to the number of usable cores, which is also the default."""
    core_count = count_usable_cores()
    return min(threads or core_count, core_count)


def select_backends(model: Model, backends: Sequence[str]) -> list[str]:
    """Return those of `backends`, by default of all, that can run `model` on this machine."""
    available_backends = list_available_backends(model)
    return [
        name for name in backends or available_backends if name in (*available_backends, "auto")
    ]


def check_cases(cases: Sequence[object], backends: Sequence[str]) -> None:
    """Raise InputError if `cases`, which were selected for `backends`, is empty."""
    if not cases:
        raise InputError(
            f"none of the backends {', '.join(backends)} can run these models on this machine",
            remedy="run fcdn-doctor",
        )


def create_result(
    threads: int, data: PathLike | None, timings: list[Timing], **fields: Any
) -> BenchmarkResult:
    """Return the result of a run on this machine. `fields` are others of BenchmarkResult."""
    dataset_name = None if data is None else Path(data).resolve().name
    instruction_set = next((isa.name for isa in list_supported_isas()), None)
    return BenchmarkResult(
        _describe_machine(),
        threads,
        dataset_name,
        timings,
        instruction_set=instruction_set,
        **fields,
    )


def _list_cases(
    source: PathLike,
    precisions: Sequence[Precision | None],
    backends: Sequence[str],
    size: tuple[int, int] | None,
) -> list[tuple[PathLike, Precision, str]]:
    """Return `(source, precision, backend)` for each requested case that can run."""
    _, kind = resolve_model(source)
    if not precisions:
        precisions = [None] if kind == "onnx" else [None, "fp32"]  # None is the model's default
    models = (load_model(source, precision, size) for precision in precisions)
    models_by_precision = {model.metadata.precision: model for model in models}
    return [
        (source, precision, backend)
        for precision, model in models_by_precision.items()
        for backend in select_backends(model, backends)
    ]


def _describe_machine() -> str:
    from llvmlite import binding

    return f"{platform.system()} {platform.machine()} {binding.get_host_cpu_name()}"


def _time_case(
    source: PathLike,
    precision: Precision,
    backend: str,
    size: tuple[int, int] | None,
    data: PathLike | None,
    seconds: float,
    threads: int,
    class_map: PathLike | None = None,
    measure_ratio: bool = False,
) -> Timing:
    """Measure one case in the current process."""
    with load(source, backend, precision=precision, size=size, threads=threads) as segmenter:
        frame, _ = StreetScene(0).render(0, segmenter.size)
        segment_frame = partial(segmenter, frame)
        initial_durations = time_interleaved({"model": segment_frame}, 2)["model"]
        memory_mb = psutil.Process().memory_info().rss / 1e6
        workload = HashWorkload(threads, min(initial_durations))
        durations = time_interleaved(
            {"model": segment_frame, "reference": workload}, _MIN_ROUND_COUNT, seconds
        )
        scores = None if data is None else evaluate(segmenter, data, class_map=class_map)
    convolution_ratio = None
    if measure_ratio and segmenter.backend in _CPU_BACKENDS:
        with load(
            source, segmenter.backend, precision=precision, size=size, threads=1
        ) as serial_segmenter:
            convolution_ratio = measure_convolution_ratio(
                partial(serial_segmenter, frame), precision, seconds / 2
            )
    frame_seconds = np.array(durations["model"])
    block_seconds = np.array(durations["reference"]) / workload.blocks_per_thread
    return Timing(
        model=Path(source).name,
        precision=precision,
        backend=segmenter.backend,
        size=segmenter.size,
        median_ms=1e3 * float(np.median(frame_seconds)),
        p99_ms=1e3 * float(np.percentile(frame_seconds, 99)),
        fps=1 / float(frame_seconds.mean()),
        relative=float(np.percentile(frame_seconds, 10) / np.percentile(block_seconds, 10)),
        memory_mb=memory_mb,
        miou=scores.miou if scores else None,
        iou=scores.iou if scores else None,
        convolution_ratio=convolution_ratio,
    )
