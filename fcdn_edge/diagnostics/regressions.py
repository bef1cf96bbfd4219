"""Compare the results of fcdn-bench with a baseline, which may be from another machine."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from fcdn_edge import defaults
from fcdn_edge.diagnostics.benchmark_results import BenchmarkResult, Timing
from fcdn_edge.errors import InputError

log = logging.getLogger(__name__)

# Multiplies the latency limit if the CPUs have different instruction sets, which change the speed
# of a model and that of the reference by different factors.
INSTRUCTION_SET_FACTOR = 2

# The fields by which cases are matched, from the most specific to the least.
_MATCH_KEYS = (
    attrgetter("precision", "backend", "model", "size"),
    attrgetter("precision", "backend", "model"),
    attrgetter("precision", "backend", "size"),
    attrgetter("precision", "backend"),
)


@dataclass
class Comparison:
    """The result of `compare_results`.

    Attributes:
        latency_regressions: One message per case that exceeds its latency limit.
        accuracy_regressions: One message per mIoU or class IoU that exceeds its limit.
        passed_checks: One message per check that is within its limit.
    """

    latency_regressions: list[str] = field(default_factory=list)
    accuracy_regressions: list[str] = field(default_factory=list)
    passed_checks: list[str] = field(default_factory=list)


def compare_results(
    result: BenchmarkResult,
    baseline: BenchmarkResult,
    max_slowdown: float = defaults.BENCH_MAX_SLOWDOWN / 100,
    max_miou_drop: float = defaults.BENCH_MAX_DROP,
    max_class_drop: float = defaults.MAX_CLASS_DROP,
) -> Comparison:
    """Compare each case of `baseline` with the corresponding case of `result`.

    Args:
        result: The current run.
        baseline: The earlier run.
        max_slowdown: The allowed increase of the latency relative to a reference, as a fraction.
        max_miou_drop: The allowed decrease of the mIoU, in points.
        max_class_drop: The allowed decrease of each class's IoU, in points.

    Raises:
        InputError: The datasets differ, `result` lacks a case, or a case has neither scores nor a
            comparable latency, or `baseline` is for classifiers.
    """
    if baseline.classifier_timings:
        raise InputError("the baseline has the results of classifiers, which cannot be compared")
    _require_same_dataset(result, baseline)
    is_same_setup = (result.machine, result.threads) == (baseline.machine, baseline.threads)
    if result.machine != baseline.machine and result.instruction_set != baseline.instruction_set:
        max_slowdown = INSTRUCTION_SET_FACTOR * (1 + max_slowdown) - 1
    get_latency = attrgetter("relative" if is_same_setup else "convolution_ratio")
    comparison = Comparison()
    for old, new in _match_cases(baseline.timings, result.timings):
        label = new.label if new.label == old.label else f"{new.label} (was {old.label})"
        for message, is_regression in _check_accuracy(old, new, max_miou_drop, max_class_drop):
            messages = (
                comparison.accuracy_regressions if is_regression else comparison.passed_checks
            )
            messages.append(f"{label} {message}")
        if get_latency(old) is None or get_latency(new) is None:
            _report_incomparable_latency(old, baseline)
            continue
        slowdown = get_latency(new) / get_latency(old) - 1
        message = f"{label} is {abs(slowdown):.0%} {'slower' if slowdown > 0 else 'faster'}"
        message += f" (limit {max_slowdown:.0%} slower"
        if result.machine != baseline.machine:
            message += f", {baseline.instruction_set} to {result.instruction_set}"
        is_slower = slowdown > max_slowdown
        messages = comparison.latency_regressions if is_slower else comparison.passed_checks
        messages.append(f"{message})")
    return comparison


def _match_cases(
    old_timings: list[Timing], new_timings: list[Timing]
) -> list[tuple[Timing, Timing]]:
    """Return `(old, new)` for each of `old_timings`. Cases with equal keys are matched in order.

    A case matches one of another name or size only if both runs have equally many candidates.

    Raises:
        InputError: A case of `old_timings` has no unambiguous match.
    """
    unmatched_old = dict(enumerate(old_timings))
    unmatched_new = dict(enumerate(new_timings))
    pairs = {}
    for get_key in _MATCH_KEYS:
        for key in set(map(get_key, unmatched_old.values())):
            old_indices = [index for index, old in unmatched_old.items() if get_key(old) == key]
            new_indices = [index for index, new in unmatched_new.items() if get_key(new) == key]
            if get_key is _MATCH_KEYS[0] or len(old_indices) == len(new_indices):
                for old_index, new_index in zip(old_indices, new_indices, strict=False):
                    pairs[old_index] = unmatched_old.pop(old_index), unmatched_new.pop(new_index)
    for old in unmatched_old.values():
        raise InputError(
            f"the baseline has the case {old.label}, but no single case of this run matches it",
            remedy="give the same number of models, with the same precisions and backends",
        )
    return [pairs[index] for index in sorted(pairs)]


def _check_accuracy(
    old: Timing, new: Timing, max_miou_drop: float, max_class_drop: float
) -> Iterator[tuple[str, bool]]:
    """Yield `(message, is_regression)` for the mIoU, and for each failing or the worst class."""
    if old.miou is None or new.miou is None:
        return
    miou_drop = old.miou - new.miou
    yield f"{_format_drop(miou_drop)} mIoU (limit {max_miou_drop:g})", miou_drop > max_miou_drop
    if old.iou is None or new.iou is None:
        log.warning(
            "the baseline has no class scores for %s. Write a new one with -o to check each class",
            old.label,
        )
        return
    new_ious = {name.casefold(): iou for name, iou in new.iou.items()}
    drops = {
        name: iou - (new_ious.get(name.casefold()) or 0)
        for name, iou in old.iou.items()
        if iou is not None
    }
    for rank, name in enumerate(sorted(drops, key=drops.__getitem__, reverse=True)):
        is_regression = drops[name] > max_class_drop
        if is_regression or rank == 0:
            message = f"{_format_drop(drops[name])} IoU on {name} (limit {max_class_drop:g})"
            yield message, is_regression


def _format_drop(drop: float) -> str:
    return f"{'gained' if drop < 0 else 'lost'} {abs(drop):.2f}"


def _report_incomparable_latency(old: Timing, baseline: BenchmarkResult) -> None:
    """Log a warning, or raise InputError if the case `old` has no scores to check either."""
    message = (
        f"the latency of {old.label} can be compared only on the baseline's machine, "
        f"{baseline.machine} with {baseline.threads} threads"
    )
    remedy = "for a backend on the CPU, write a new baseline with -o"
    if old.miou is None:
        raise InputError(message, remedy=remedy)
    log.warning("%s, so it is not checked; %s", message, remedy)


def _require_same_dataset(result: BenchmarkResult, baseline: BenchmarkResult) -> None:
    """Raise InputError if `baseline` has scores, and `result` has none for the same dataset."""
    if baseline.data is None:
        return
    if baseline.data_sha256 is None and baseline.data == result.data:
        log.warning(
            "the baseline has format 1, which records only its dataset's name, %s. Write a new "
            "baseline with -o to identify the dataset by content",
            baseline.data,
        )
    elif baseline.data_sha256 is None or result.data is None:
        raise InputError(
            f"the baseline was scored on {baseline.data}", remedy="give the same --data"
        )
    elif baseline.data_sha256 != result.data_sha256:
        raise InputError(
            f"the validation frames or labels of {result.data} differ from those that the baseline "
            f"was scored on, in a dataset named {baseline.data}",
            remedy="give the same --data and --class-map, or write a new baseline with -o",
        )
