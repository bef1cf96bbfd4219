"""Describe what a classifier's export checked, and why it exceeds the accuracy bounds."""

from __future__ import annotations

from fcdn_edge.calib.classifier_gate import SIGNIFICANCE_LEVEL, ClassifierAccuracy
from fcdn_edge.ir.plan import Precision
from fcdn_edge.onnx_model.serialization import ModelMetadata

MAX_LISTED_CLASSES = 10
UNCHECKED_STATEMENT = (
    "No class was checked. FP32 holds the weights unchanged. Give --data or --calib to check."
)


def format_statement(
    accuracy: ClassifierAccuracy, metadata: ModelMetadata, unchecked_classes: list[str]
) -> str:
    """Return the text of `ExportResult.statement`, which is also stored in the ONNX file."""
    top1 = accuracy.top1
    images = (
        f"{top1.images} images from {accuracy.data} at {metadata.size}, on the "
        f"{accuracy.backend} backend"
    )
    if accuracy.against == "labels":
        sentences = [f"Measured against the labels of {images}."]
    else:
        sentences = [
            f"There are no labels, so this compares with the FP32 model's classes on {images}.",
            f"The top class is the same for {accuracy.same_top1:.1f}%. Another class also agrees "
            "if FP32 finds it at least a third as probable.",
        ]
    if metadata.exit_thresholds:
        sentences.append("FP32 ran with the same thresholds, which were selected on these images.")
    sentences.append(
        f"The bounds apply to the drop that is certain with {1 - SIGNIFICANCE_LEVEL:.0%} "
        f"confidence, which for top-1 is {top1.drop - top1.min_drop:.1f} points less than measured."
    )
    if accuracy.backend == "onnxruntime" and metadata.precision == "fp16":
        sentences.append("A CPU may compute FP16 layers in FP32.")
    if accuracy.against != "labels":
        sentences.append("No class's recall was checked.")
    elif unchecked_classes:
        sentences.append(
            "Recall was not checked, because they have too few correctly classified images, for: "
            f"{_join_names(unchecked_classes)}."
        )
    return " ".join(sentences)


def format_accuracy_error(accuracy: ClassifierAccuracy, precision: Precision) -> str:
    """Return the message for an export in `precision` whose `accuracy` exceeds the bounds."""
    has_labels = accuracy.against == "labels"
    lines = [
        f"{precision} loses {accuracy.top1.drop:.2f} points of top-1 "
        f"{'accuracy' if has_labels else 'agreement'}, where the bound is "
        f"{accuracy.bounds.mean:g} (--max-drop). Nothing was exported."
    ]
    if failing_classes := accuracy.failing_classes:
        drops = [f"{name} loses {score.drop:.1f}" for name, score in failing_classes.items()]
        lines.append(
            f"Classes whose recall drops by more than {accuracy.bounds.worst:g} "
            f"(--max-class-drop): {_join_names(drops)}"
        )
    if precision == "int8":
        lines.append("Try more varied calibration images, another --ranges, or --fp16.")
    return "\n".join(lines)


def _join_names(names: list[str]) -> str:
    remaining_count = len(names) - MAX_LISTED_CLASSES
    suffix = f" and {remaining_count} more (--json names them)" if remaining_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_CLASSES]) + suffix
