"""The fcdn-bench command, which times models and compares the results with a baseline."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fcdn_edge import defaults
from fcdn_edge.backends import BACKEND_NAMES
from fcdn_edge.cli.common import (
    PATH_TYPE,
    add_precision_options,
    class_map_option,
    data_option,
    define_command,
    format_table,
    overwrite_option,
    pop_precisions,
    print_result,
    refuse_options,
    size_option,
    threads_option,
)
from fcdn_edge.errors import AccuracyError, FcdnError, InputError, require_module

if TYPE_CHECKING:
    from fcdn_edge.diagnostics.benchmark_results import BenchmarkResult

_Rows = list[tuple[object, ...]]

_SEGMENTATION_OPTION_NAMES = ("class_map", "baseline", "max_slowdown", "max_drop", "max_class_drop")


@define_command("fcdn-bench")
@click.argument("models", nargs=-1)
@add_precision_options
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BACKEND_NAMES),
    multiple=True,
    help="Repeatable.  [default: all that can run]",
)
@data_option
@class_map_option
@click.option(
    "--split",
    type=click.Choice(["val", "test", "train"]),
    default="val",
    help="For classifiers, the images to time and score.",
)
@size_option
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=defaults.BENCH_SECONDS,
    metavar="N",
    help="Time spent on each case.",
)
@click.option("-o", "--output", type=PATH_TYPE, metavar="FILE", help="Write the results as JSON.")
@click.option(
    "--plot",
    "plot_path",
    type=PATH_TYPE,
    metavar="FILE",
    help="Plot accuracy against latency (.png or .svg).",
)
@click.option(
    "--baseline", type=PATH_TYPE, metavar="FILE", help="Fail if worse than these results."
)
@click.option(
    "--max-slowdown",
    type=click.FloatRange(0),
    default=defaults.BENCH_MAX_SLOWDOWN,
    metavar="PERCENT",
    help="Maximum increase in latency.",
)
@click.option(
    "--max-drop",
    type=click.FloatRange(0),
    default=defaults.BENCH_MAX_DROP,
    metavar="X",
    help="Maximum drop in mIoU, in points.",
)
@click.option(
    "--max-class-drop",
    type=click.FloatRange(0),
    default=defaults.MAX_CLASS_DROP,
    metavar="X",
    help="Maximum drop in one class's IoU, in points.",
)
@threads_option
@overwrite_option
def main(
    output: Path | None,
    plot_path: Path | None,
    baseline: Path | None,
    max_slowdown: float,
    max_drop: float,
    max_class_drop: float,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Time MODELS (by default the bundled ones) on this machine, and score them given --data.

    \b
    Examples:
      fcdn-bench
      fcdn-bench model.onnx --data camvid -o before.json --plot tradeoff.png
      fcdn-bench model.onnx --data camvid --baseline before.json
      fcdn-bench msdnet/ densenet/ --int8 --data cifar/ --split test --plot tradeoff.png
    """
    from fcdn_edge.diagnostics.benchmark_results import (
        FORMAT_VERSION,
        is_benchmark_file,
        read_benchmark,
    )
    from fcdn_edge.diagnostics.regressions import compare_results
    from fcdn_edge.runtime.loading import read_task
    from fcdn_edge.utils.files import check_outputs, check_replaceable

    check_outputs([output, plot_path], [baseline, options["class_map"], *options["models"]])
    if output and not overwrite:
        check_replaceable(output, is_benchmark_file, "a results file written by fcdn-bench")
    if plot_path:
        require_module("matplotlib", "--plot", "plot")
        from fcdn_edge.diagnostics.plot import PLOT_FUNCTIONS, is_benchmark_plot

        if options["data"] is None:
            raise InputError("--plot needs --data, to measure the accuracy")
        if plot_path.suffix.lower() not in (".png", ".svg"):
            raise InputError(f"--plot must end in .png or .svg, got {plot_path}")
        if not overwrite:
            check_replaceable(plot_path, is_benchmark_plot, "a plot written by fcdn-bench")
    task = read_task(options["models"][0]) if options["models"] else "segment"
    baseline_result = read_benchmark(baseline) if baseline else None
    options["precisions"] = pop_precisions(options)
    is_comparable = bool(output or baseline or as_json)  # Printed JSON can be a baseline too.
    result, rows = _TASK_HANDLERS[task](options, is_comparable)
    if output:
        result.save(output)
    if plot_path:
        PLOT_FUNCTIONS[task](result, plot_path)
    print_result(result, as_json, format_table(rows), format=FORMAT_VERSION)
    if baseline_result:
        comparison = compare_results(
            result, baseline_result, max_slowdown / 100, max_drop, max_class_drop
        )
        for message in comparison.passed_checks:
            click.echo(f"Passed: {message}", err=True)
        regressions = [*comparison.accuracy_regressions, *comparison.latency_regressions]
        if regressions:
            error_type = AccuracyError if comparison.accuracy_regressions else FcdnError
            raise error_type("\n".join(regressions))
        click.echo(f"No regression from {baseline}", err=True)


def _measure_segmenters(
    options: dict[str, Any], is_comparable: bool
) -> tuple[BenchmarkResult, _Rows]:
    from fcdn_edge.diagnostics.benchmark import run_benchmark

    refuse_options(["split"], "used with a segmentation model")
    del options["split"]
    result = run_benchmark(measure_ratio=is_comparable, **options)
    header = (f"{result.threads} threads", "Median ms", "p99 ms", "Frames/s", "MB", "mIoU")
    rows = (
        (x.label, x.median_ms, x.p99_ms, x.fps, round(x.memory_mb), x.miou) for x in result.timings
    )
    return result, [header, *rows]


def _measure_classifiers(options: dict[str, Any], _: bool) -> tuple[BenchmarkResult, _Rows]:
    from fcdn_edge.diagnostics.classifier_benchmark import run_classifier_benchmark

    refuse_options(_SEGMENTATION_OPTION_NAMES, "used with a classifier")
    if options["data"] is None:
        refuse_options(["split"], "used without --data")
    del options["class_map"]
    result = run_classifier_benchmark(**options)
    header = (f"{result.threads} threads", "Mean ms", "Median ms", "p99 ms", "Top-1")
    rows = ((x.label, x.mean_ms, x.median_ms, x.p99_ms, x.top1) for x in result.classifier_timings)
    return result, [header, *rows]


_TASK_HANDLERS = {"segment": _measure_segmenters, "classify": _measure_classifiers}
