"""Plot a benchmark's accuracy against its latency."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fcdn_edge.diagnostics.benchmark_results import BenchmarkResult, ClassifierTiming, Timing
from fcdn_edge.utils.files import write_atomically

# Matplotlib writes the description, uncompressed, near the start of a PNG or SVG file.
_DESCRIPTION = "Accuracy against latency, plotted by fcdn-bench"
_HEADER_BYTES = 2048


class _Point(NamedTuple):
    """One case. A `series` has one color, and its points of one `curve` are joined by a line.

    The last point of a curve that has a given `name` shows it.
    """

    milliseconds: float
    accuracy: float
    name: str
    series: str
    curve: Hashable


def is_benchmark_plot(path: Path) -> bool:
    """Return whether this module wrote the file at `path`."""
    with path.open("rb") as file:
        return _DESCRIPTION.encode() in file.read(_HEADER_BYTES)


def plot_accuracy_latency(result: BenchmarkResult, path: Path) -> None:
    """Write a plot of mIoU against median latency to `path`, a .png or .svg file."""
    points = [
        _Point(timing.median_ms, timing.miou or 0, timing.model, _format_series(timing), index)
        for index, timing in enumerate(result.timings)
    ]
    _plot_points(points, result, path, "Median ms per frame", "Validation mIoU")


def plot_top1_latency(result: BenchmarkResult, path: Path) -> None:
    """Write a plot of top-1 against mean latency, with one curve per classifier's weights."""
    points = [
        _Point(x.mean_ms, x.top1 or 0, x.model, _format_series(x), x.weights_sha256)
        for x in result.classifier_timings
    ]
    _plot_points(points, result, path, "Mean ms per image", f"Top-1 (%), {result.split} split")


def _format_series(timing: Timing | ClassifierTiming) -> str:
    return f"{timing.precision.upper()} at {timing.size}, {timing.backend} backend"


def _plot_points(
    points: list[_Point], result: BenchmarkResult, path: Path, x_label: str, y_label: str
) -> None:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    series: dict[str, dict[Hashable, list[_Point]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        series[point.series][point.curve].append(point)
    for series_index, (label, curves) in enumerate(series.items()):
        for curve_index, curve in enumerate(curves.values()):
            coordinates = sorted(point[:2] for point in curve)
            axes.plot(
                *zip(*coordinates, strict=True),
                "o-" if len(curve) > 1 else "o",
                color=f"C{series_index}",
                label=None if curve_index else label,
            )
            for name, position in {point.name: point[:2] for point in curve}.items():
                axes.annotate(
                    name,
                    position,
                    (0, 6),
                    textcoords="offset points",
                    ha="center",
                    parse_math=False,
                )
    axes.set(xscale="log", xlabel=x_label, ylabel=y_label)
    axes.set_title(f"{result.machine}, {result.threads} threads")
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom - 1.5, top + 1)
    axes.margins(x=0.1)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120, metadata={"Description": _DESCRIPTION})


PLOT_FUNCTIONS = {"segment": plot_accuracy_latency, "classify": plot_top1_latency}
