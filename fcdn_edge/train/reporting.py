"""Report a run: its result, its log, its learning curves and its sample predictions."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fcdn_edge.metrics import ClassificationScores, Scores
from fcdn_edge.types import Classes
from fcdn_edge.utils.files import write_atomically, write_bytes_atomically

SCORE_NAMES = {"val_miou": "mIoU", "val_top1": "top-1"}  # by their column in log.csv


@dataclass(frozen=True)
class TrainingResult:
    """The result of a run. Under `torchrun`, the scores are None except on the main process.

    Attributes:
        weights: The path of the weights file, or of the teacher file.
        validation: The FP32 scores on the validation split.
        validation_int8: The INT8 scores on the validation split, or None for a teacher or a
            classifier.
        crops: The number of crops that all processes together trained on.
        seconds: The wall-clock training time, without the final calibration.
    """

    weights: Path
    validation: Scores | ClassificationScores | None
    validation_int8: Scores | None
    crops: int
    seconds: float

    def format_scores(self) -> str:
        """Return the main validation scores as text. They must not be None."""
        assert isinstance(self.validation, Scores)
        text = f"mIoU {self.validation.miou:.1f}"
        if self.validation_int8:
            text += f", and {self.validation_int8.miou:.1f} in INT8"
        return text


def write_log(run_directory: Path, rows: list[dict[str, float]]) -> None:
    """Write `rows` to log.csv in `run_directory`. The keys of the first row are the header."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows([f"{value:.7g}" for value in row.values()] for row in rows)
    write_bytes_atomically(run_directory / "log.csv", text.getvalue().encode())


def write_curves(run_directory: Path, rows: list[dict[str, float]], score_column: str) -> None:
    """Plot the loss and `score_column` of the log's `rows` to curves.png in `run_directory`."""
    titles = {"loss": "Training loss", score_column: f"Validation {SCORE_NAMES[score_column]}"}
    figure = Figure((9, 3.5), layout="constrained")
    minutes = [row["minutes"] for row in rows]
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot(minutes, [row[column] for row in rows], ".-")
        axes.set(title=title, xlabel="Minutes")
        axes.grid(alpha=0.3)
    with write_atomically(run_directory / "curves.png") as destination:
        figure.savefig(destination, format="png")


def write_samples(
    run_directory: Path, samples: list[tuple[np.ndarray, np.ndarray, np.ndarray]], classes: Classes
) -> None:
    """Write samples.jpg in `run_directory`, with one row for each element of `samples`.

    Each element is a uint8 RGB image [H, W, 3], its labels [H, W] and the predicted mask [H, W].
    Labels and masks are drawn in the colors of `classes`, and narrower rows are padded with black.
    """
    palette = classes.palette
    rows = [np.hstack([image, palette[labels], palette[mask]]) for image, labels, mask in samples]
    max_width = max(row.shape[1] for row in rows)
    padded_rows = [np.pad(row, [(0, 0), (0, max_width - row.shape[1]), (0, 0)]) for row in rows]
    with write_atomically(run_directory / "samples.jpg") as destination:
        Image.fromarray(np.vstack(padded_rows)).save(destination, format="JPEG", quality=90)
