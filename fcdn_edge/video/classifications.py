"""A classifier's result for an image or a frame, and the CSV file of each frame's top classes."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcdn_edge import defaults
from fcdn_edge.errors import InputError
from fcdn_edge.metrics import rank_classes
from fcdn_edge.types import Size
from fcdn_edge.video.frames import Frame
from fcdn_edge.video.results import FrameResult
from fcdn_edge.video.text_sinks import (
    LineWriter,
    escape_formula,
    format_path_cell,
    format_row,
    format_wall_time,
)


class ClassProbability(NamedTuple):
    """A class, and its softmax probability."""

    name: str
    probability: float
    class_index: int


class Classification:
    """A classifier's result for one image.

    Attributes:
        logits: The logit of each class, as float32 [classes].
        exit_index: The index of the exit that computed `logits`. It is 0 if the model has only one.
        class_names: The name of each class.
    """

    def __init__(self, outputs: dict[str, np.ndarray], class_names: tuple[str, ...]) -> None:
        self.logits = outputs["logits"]
        self.exit_index = int(outputs.get("exit", 0))
        self.class_names = class_names

    def __repr__(self) -> str:
        name, probability, _ = self.top_class
        return f"Classification({name!r}, {probability=:.3f}, exit_index={self.exit_index})"

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The softmax probability of each class, as float32 [classes]."""
        exponentials = np.exp(self.logits - self.logits.max())
        return exponentials / exponentials.sum()

    @property
    def top_class(self) -> ClassProbability:
        """The most probable class."""
        return self.get_top_classes(1)[0]

    def get_top_classes(self, count: int = defaults.TOP_CLASS_COUNT) -> list[ClassProbability]:
        """Return at most `count` classes, by descending probability.

        Raises:
            InputError: `count` is not a positive integer.
        """
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"count must be an integer of at least 1, got {count!r}")
        return [
            ClassProbability(self.class_names[index], float(self.probabilities[index]), index)
            for index in rank_classes(self.logits)[:count].tolist()
        ]


class FrameClassification(FrameResult, Classification):
    """One frame of a source, and its classification by a network that ran at `input_size`."""

    def __init__(
        self,
        source_frame: Frame,
        index: int,
        outputs: dict[str, np.ndarray],
        class_names: tuple[str, ...],
        input_size: Size,
    ) -> None:
        FrameResult.__init__(self, source_frame, index)
        Classification.__init__(self, outputs, class_names)
        self.input_size = input_size


class TopClassesWriter(LineWriter):
    """Writes a CSV file at `path`, with a header and one row per frame.

    A row holds the frame's index, its time in seconds, the name and the probability of at most
    `class_count` classes, and `extra_columns`: any of "exit", "wall_time" and "source_file".
    """

    def __init__(self, path: Path, class_count: int, extra_columns: list[str]) -> None:
        super().__init__(path)
        self._class_count = class_count
        self._extra_columns = extra_columns

    def write(self, result: FrameClassification) -> None:
        """Append the row of `result`."""
        cells: dict[str, object] = {"frame": result.index, "time": f"{result.time:.4f}"}
        for rank, top_class in enumerate(result.get_top_classes(self._class_count), 1):
            cells[f"class_{rank}"] = escape_formula(top_class.name)
            cells[f"probability_{rank}"] = f"{top_class.probability:.5f}"
        extra_cells = {
            "exit": result.exit_index,
            "wall_time": format_wall_time(result),
            "source_file": format_path_cell(result.source or ""),
        }
        cells |= {name: extra_cells[name] for name in self._extra_columns}
        row = format_row(cells.values())
        self._append_text(row if self._file else format_row(cells) + row)
