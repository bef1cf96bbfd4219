"""The fcdn-eval command, which scores a model on a labeled dataset."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from fcdn_edge import defaults
from fcdn_edge.cli.common import (
    add_precision_options,
    backend_option,
    class_map_option,
    data_option,
    define_command,
    format_table,
    pop_precision,
    print_result,
    size_option,
    threads_option,
)
from fcdn_edge.errors import InputError, require_module

if TYPE_CHECKING:
    from fcdn_edge.metrics import Scores
    from fcdn_edge.runtime.classifier_evaluation import ClassifierEvaluation

_MAX_MATRIX_CLASSES = 12  # With more, only the worst classes and confusions are printed.
_WORST_ROW_COUNT = 10


@define_command("fcdn-eval")
@click.argument("model", default=defaults.MODEL_NAME)
@data_option
@class_map_option
@click.option("--split", type=click.Choice(["val", "test", "train"]), default="val")
@add_precision_options
@size_option
@click.option(
    "--batch-stats",
    is_flag=True,
    help="Use the paper's protocol: PyTorch, with per-batch normalization statistics.",
)
@backend_option
@threads_option
def main(
    model: str,
    data: str | None,
    class_map: str | None,
    split: str,
    batch_stats: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Score MODEL (an exported file, weights or a bundled name) as fcdn-run would run it.

    \b
    Examples:
      fcdn-eval model.onnx --data camvid
      fcdn-eval fcdn56 --fp32 --data camvid --split test
      fcdn-eval --data cityscapes/ --class-map cityscapes
      fcdn-eval classifier.onnx --data weather/ --split test
    """
    precision = pop_precision(options)
    if data is None:
        raise InputError("--data is required", remedy="give a labeled dataset directory, or camvid")
    if batch_stats:
        if precision not in (None, "fp32") or options["size"] or options["backend"] != "auto":
            raise InputError("--batch-stats runs FP32 in PyTorch, and takes no --size or --backend")
        require_module("torch", "--batch-stats")
        from fcdn_edge.train.batch_statistics import evaluate_with_batch_statistics

        scores = evaluate_with_batch_statistics(model, data, split, class_map)
        task = "segment"
        backend = "pytorch"
        precision = "fp32"
    else:
        from fcdn_edge.runtime.evaluation import evaluate
        from fcdn_edge.runtime.loading import load

        with load(model, precision=precision, **options) as runner:
            scores = evaluate(runner, data, split, class_map)
        task = runner.task
        backend = runner.backend
        precision = runner.precision
    text = f"{_FORMATTERS[task](scores, split)}, {precision} on the {backend} backend"
    print_result(scores, as_json, text, backend=backend, precision=precision, split=split)


def _format_mask_scores(scores: Scores, split: str) -> str:
    rows = [(name, "absent" if iou is None else iou) for name, iou in scores.iou.items()]
    table = format_table(
        [("Class", "IoU"), *rows, ("Mean", scores.miou), ("Pixel accuracy", scores.pixel_accuracy)]
    )
    return f"{table}\n\n{scores.frames} {split} frames"


def _format_classifier_scores(scores: ClassifierEvaluation, split: str) -> str:
    has_few_classes = len(scores.confusion) <= _MAX_MATRIX_CLASSES
    format_classes = _format_confusion_matrix if has_few_classes else _format_worst_classes
    rows = [("Top-1", scores.top1), ("Top-5", scores.top5)]
    if len(scores.exit_shares) > 1:
        rows += [(f"% at exit {i}", 100 * share) for i, share in enumerate(scores.exit_shares)]
    return "\n\n".join(
        [format_classes(scores), format_table(rows), f"{scores.images} {split} images"]
    )


def _format_confusion_matrix(scores: ClassifierEvaluation) -> str:
    rows = [
        (name, *counts, "absent" if recall is None else recall)
        for (name, recall), counts in zip(scores.recall.items(), scores.confusion, strict=True)
    ]
    return format_table([("Label \\ Predicted", *scores.recall, "Recall"), *rows])


def _format_worst_classes(scores: ClassifierEvaluation) -> str:
    """Return the tables of the lowest recalls and of the most frequent confusions."""
    names = list(scores.recall)
    recalls = [row for row in scores.recall.items() if row[1] is not None]
    confusions = (
        (f"{names[label]} as {names[prediction]}", count)
        for label, counts in enumerate(scores.confusion)
        for prediction, count in enumerate(counts)
        if count and prediction != label
    )
    lowest_recalls = heapq.nsmallest(_WORST_ROW_COUNT, recalls, itemgetter(1))
    top_confusions = heapq.nlargest(_WORST_ROW_COUNT, confusions, itemgetter(1))
    recall_table = format_table([("Lowest recalls", "Recall"), *lowest_recalls])
    confusion_table = format_table([("Most frequent confusions", "Images"), *top_confusions])
    return f"{recall_table}\n\n{confusion_table}"


_FORMATTERS: dict[str, Callable[[Any, str], str]] = {
    "segment": _format_mask_scores,
    "classify": _format_classifier_scores,
}
