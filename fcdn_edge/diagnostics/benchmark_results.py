"""The measurements of fcdn-bench, and the JSON file that stores them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import PositiveFloat

from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import Precision
from fcdn_edge.model.metadata import parse_metadata, serialize_metadata
from fcdn_edge.types import Size
from fcdn_edge.utils.files import write_bytes_atomically

FORMAT_VERSION = 4
_MAX_RESULT_BYTES = 1 << 24


@dataclass(frozen=True)
class Timing:
    """The measurements of one case. The field names are the keys of the results file.

    Attributes:
        model: The model's file name or bundled name.
        precision: The precision that it ran at.
        backend: The backend's name.
        size: The input size.
        median_ms: The median latency.
        p99_ms: The 99th percentile of the latency.
        fps: The reciprocal of the mean latency.
        relative: The latency divided by that of `HashWorkload`. Background load slows both, so
            this is compared with a baseline from the same machine and thread count.
        memory_mb: The resident memory of a process with the model loaded and warmed up.
        miou: The validation mIoU, or None if no dataset was given.
        iou: Each class's validation IoU, as in `Scores`. It is None if no dataset was given, and
            before format 3.
        convolution_ratio: The result of `measure_convolution_ratio`, which is compared with a
            baseline from another machine or thread count. It is None for a GPU backend, and before
            format 3.
    """

    model: str
    precision: Precision
    backend: str
    size: Size
    median_ms: float
    p99_ms: float
    fps: float
    relative: PositiveFloat
    memory_mb: float
    miou: float | None
    iou: dict[str, float | None] | None = None
    convolution_ratio: PositiveFloat | None = None

    @property
    def label(self) -> str:
        """The text that identifies the case in tables and messages."""
        return f"{self.model} {self.precision} {self.backend} {self.size}"


@dataclass(frozen=True)
class ClassifierTiming:
    """The measurements of one classifier's case. The field names are the keys of the results file.

    Attributes:
        model, precision, backend, size: See `Timing`.
        weights_sha256: The digest of the weights, which their exports share.
        budget: The mean cost for which the exits were selected, or None if none were selected.
        mean_ms: The mean latency of the network, without resizing.
        median_ms: Its median.
        p99_ms: Its 99th percentile.
        top1: The top-1 accuracy in percent, or None if no dataset was given.
        exit_shares: The fraction of the scored images that stops at each exit, or None.
    """

    model: str
    precision: Precision
    backend: str
    size: Size
    weights_sha256: str
    budget: float | None
    mean_ms: float
    median_ms: float
    p99_ms: float
    top1: float | None
    exit_shares: list[float] | None

    @property
    def label(self) -> str:
        """The text that identifies the case in tables."""
        label = f"{self.model} {self.precision} {self.backend} {self.size}"
        return label if self.budget is None else f"{label} budget {self.budget:.2f}"


@dataclass(frozen=True)
class BenchmarkResult:
    """The timings of one run. The field names are the keys of the results file.

    Attributes:
        machine: The operating system, architecture and CPU model.
        threads: The number of CPU threads.
        data: The dataset's name, or None if nothing was scored.
        timings: One entry per case of a segmentation model.
        data_sha256: The digest of the validation split's content, which identifies the dataset.
            It is None if nothing was scored, for classifiers, and in format 1.
        instruction_set: The CPU's fastest instruction set, as `FCDN_ISA` names it. It is None if
            the cpu backend supports none, and before format 3.
        classifier_timings: One entry per case of a classifier. It is empty before format 4.
        split: The split on which classifiers were timed and scored, or None.
    """

    machine: str
    threads: int
    data: str | None
    timings: list[Timing]
    data_sha256: str | None = None
    instruction_set: str | None = None
    classifier_timings: list[ClassifierTiming] = field(default_factory=list)
    split: str | None = None

    def save(self, path: Path) -> None:
        """Write this result to `path` atomically, as JSON."""
        write_bytes_atomically(path, serialize_metadata(self, FORMAT_VERSION).encode())


def read_benchmark(path: Path) -> BenchmarkResult:
    """Return the result that `BenchmarkResult.save` wrote to `path`.

    Raises:
        InputError: The file is damaged, or has a newer format.
    """
    if path.stat().st_size > _MAX_RESULT_BYTES:
        raise InputError(f"{path} is larger than 16 MiB, the limit for fcdn-bench results")
    text = path.read_text("utf-8-sig", "replace")
    return parse_metadata(text, BenchmarkResult, FORMAT_VERSION, path)


def is_benchmark_file(path: Path) -> bool:
    """Return whether `read_benchmark` accepts the file at `path`."""
    try:
        read_benchmark(path)
    except InputError:
        return False
    return True
