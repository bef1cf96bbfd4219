"""The options of an export, and the interface through which each task selects its model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import ClassVar

from fcdn_edge import defaults
from fcdn_edge.backends.base import Backend
from fcdn_edge.backends.pool import BackendPool
from fcdn_edge.backends.selection import open_backend, open_fallback_backend
from fcdn_edge.calib.accuracy_gate import AccuracyBounds, AccuracyResult
from fcdn_edge.calib.classifier_gate import ClassifierAccuracy
from fcdn_edge.calib.ranges import RANGE_METHODS, RangeMethod
from fcdn_edge.errors import InputError
from fcdn_edge.export.result import ExportResult
from fcdn_edge.export.targets import get_export_target
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import Plan, Precision
from fcdn_edge.model.resolver import TASK_NOUNS
from fcdn_edge.model.weights import Weights
from fcdn_edge.onnx_model.serialization import Model, ModelMetadata, deserialize_model
from fcdn_edge.runtime.loading import check_precision
from fcdn_edge.types import Size, Task
from fcdn_edge.utils.files import PathLike

SYNTHETIC_DATA_NAME = "a synthetic street"


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `export_model` for an `Exporter`. Those with defaults apply to one task.

    Raises:
        InputError: A value is out of range, or conflicts with another.
    """

    weights: PathLike
    precision: Precision
    target: str
    data: PathLike | None
    calib: Sequence[PathLike]
    size: Size | None
    bounds: AccuracyBounds
    ranges: RangeMethod | None
    calib_frames: int | None
    backend: str
    threads: int | None
    class_map: PathLike | None = None
    keep_float: tuple[str, ...] = ()
    recover_seconds: float = defaults.RECOVER_SECONDS
    logits: bool = False
    report: Path | None = None
    dla: int | None = None
    classes: PathLike | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if self.ranges not in (None, *RANGE_METHODS):
            raise InputError(
                f"ranges must be one of {', '.join(RANGE_METHODS)}, got {self.ranges!r}"
            )
        if self.calib_frames is not None and self.calib_frames < 1:
            raise InputError(f"calib_frames must be at least 1, got {self.calib_frames}")
        if self.precision != "int8" and (self.ranges or self.keep_float):
            raise InputError(
                f"--ranges and --keep-float apply only to --int8, got --{self.precision}",
                remedy="omit them, or export with --int8",
            )
        if self.ranges and not self.has_frames:
            raise InputError(
                "range methods (--ranges) need frames", remedy="give --data or --calib"
            )

    @property
    def has_frames(self) -> bool:
        """Whether there is a dataset or footage."""
        return self.data is not None or bool(self.calib)

    def reject_options(self, names: Sequence[str], task: Task) -> None:
        """Raise InputError if one of the fields `names`, which `task` lacks, is not its default."""
        for option in fields(self):
            if option.name in names and getattr(self, option.name) != option.default:
                flag = "--" + option.name.replace("_", "-")
                raise InputError(
                    f"{flag} does not apply to {self.weights}, which is {TASK_NOUNS[task]}",
                    remedy=f"omit {flag}",
                )


@dataclass(frozen=True)
class Selection:
    """The model to export, and what its gate found. `ExportResult` describes the other fields.

    Attributes:
        model: The result of `Exporter.finalize_model`.
        float_plan: The same steps in floating point.
        error_message: The reason for which the gate refuses the model, if `passed` is False.
    """

    model: Model
    float_plan: Plan
    statement: str
    unchecked_classes: list[str]
    passed: bool | None = None
    measured: bool = False
    verdict: AccuracyResult | ClassifierAccuracy | None = None
    ranges: str | None = None
    sensitivity: dict[str, float] = field(default_factory=dict)
    error_message: str = ""


class Exporter(ABC):
    """The state of one export. The constructor opens the data, but runs no inference.

    Attributes:
        unsupported_options: The fields of `ExportOptions` that only another task has.
        weights: The loaded weights.
        plan: Their floating-point plan.
        metadata: The metadata of the model, as far as it is known before it is selected.
        input_files: The files that the options name, which no output may overwrite.

    Raises:
        InputError: The data is not usable, or an option does not apply.
    """

    unsupported_options: ClassVar[tuple[str, ...]]
    metadata: ModelMetadata

    def __init__(self, weights: Weights, options: ExportOptions) -> None:
        options.reject_options(self.unsupported_options, weights.metadata.architecture.task)
        self.weights = weights
        self.plan = lower_weights(weights)
        self.input_files: list[Path] = []
        self._options = options
        self._target = get_export_target(options.target)
        self._backend_name = options.backend

    @abstractmethod
    def select_model(self) -> Selection:
        """Calibrate and score as the options require, and return the best model."""

    def write_report(self, result: ExportResult, backends: BackendPool) -> None:  # noqa: B027
        """Write the report that the options request, if any. `backends` runs the model."""

    def finalize_model(self, model: Model) -> Model:
        """Return `model` for the target, serialized and parsed, so that it is what users run."""
        return deserialize_model(self._target.convert_model(model).serialize({}), "the export")

    def open_backends(self, model: Model) -> BackendPool:
        """Return a pool that runs `model` on the export's backend. The caller closes it."""
        if self._target.is_external:
            model = replace(model, plan=())  # so that "auto" selects a backend that runs the graph
        return BackendPool(model, self._open_backend, self._backend_name)

    def _open_backend(self, model: Model, name: str) -> Backend:
        # "auto" excludes the cuda backend: it computes the same result as the cpu backend, and the
        # TensorRT engine is what the export writes.
        if name == "auto":
            return open_fallback_backend(model, self._options.threads)
        return open_backend(model, name, self._options.threads)


def reject_validation_images(
    calibration_files: Iterable[Path], validation_files: Iterable[Path]
) -> None:
    """Raise InputError if a file is among both `calibration_files` and `validation_files`."""
    resolved_files = {path.resolve() for path in validation_files}
    if overlap := resolved_files.intersection(path.resolve() for path in calibration_files):
        raise InputError(
            f"--calib includes the validation image {min(overlap)}, which the gate scores",
            remedy="calibrate on other frames",
        )
