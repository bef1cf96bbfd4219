"""The base class of the pipelines that write one source's results, and the summary of a run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fcdn_edge.backends.pool import OPEN_STAGE
from fcdn_edge.runtime.runner import Runner
from fcdn_edge.types import Size
from fcdn_edge.utils.files import reserve_unused_path
from fcdn_edge.utils.progress import create_progress_bar
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video.classifications import FrameClassification
from fcdn_edge.video.frames import AudioChunk, Source, VideoStreamSelection
from fcdn_edge.video.results import Result

Item = TypeVar("Item", bound=Result | FrameClassification | AudioChunk)

_FPS_WINDOW_SIZE = 30  # the number of timestamps in the viewer's moving average
_MAX_STEM_LENGTH = 50  # the characters of a source's name in the default output name


@dataclass(frozen=True)
class RunSummary:
    """The result of a run. No duration includes the time spent opening backends.

    Attributes:
        backend: The backend's name.
        decoders: The decoders of the frames, in order of first use: "cpu" or a hardware decoder.
        encoder: The encoder of the overlay video, or None if there is none.
        input_sizes: The sizes at which the network ran, in order of first use.
        frames: The number of frames that were processed.
        fps: The end-to-end frame rate.
        seconds: The duration of the run.
        stage_ms: Milliseconds per frame, by stage. Stages overlap, so the sum can exceed the
            end-to-end time.
        dropped: The number of frames that a live source skipped.
        delay_ms: The mean time from a frame's arrival to its result, or None for a recording.
        outputs: The paths that were written. Segments are given as a shell pattern.
        problems: One message for each loss of input, from damage or an interrupt.
        video_streams: The stream that was read from each file that has several video streams.
    """

    backend: str
    decoders: list[str]
    encoder: str | None
    input_sizes: list[Size]
    frames: int
    fps: float
    seconds: float
    stage_ms: dict[str, float]
    dropped: int
    delay_ms: float | None
    outputs: list[Path]
    problems: list[str]
    video_streams: list[VideoStreamSelection]


def reserve_output_name(source: Source, ending: str) -> AbstractContextManager[Path]:
    """Return a context that reserves and yields a path of the name of `source` and `ending`.

    It is an unused name in the working directory; see `reserve_unused_path`.
    """
    return reserve_unused_path(Path(source.name[:_MAX_STEM_LENGTH] + ending))


class Pipeline:
    """Counts and times the results of `runner` for `source`, which go to `output_paths`."""

    def __init__(
        self,
        runner: Runner,
        source: Source,
        output_paths: list[Path],
        timer: StageTimer | None = None,
    ) -> None:
        self.frame_count = 0
        self._runner = runner
        self._source = source
        self._output_paths = output_paths
        self._timer = timer or StageTimer()
        self._decoder_names: list[str] = []
        self._input_sizes: list[Size] = []
        self._total_delay_seconds = 0.0
        self._start_time = time.perf_counter()
        self._recent_timestamps = deque([self._start_time], maxlen=_FPS_WINDOW_SIZE)

    @property
    def encoder_name(self) -> str | None:
        """The encoder of the overlay video, or None if there is none."""
        return None

    @contextmanager
    def stop_on_interrupt(self) -> Iterator[None]:
        """End the `with` block on Ctrl-C, which for a recording is one of its `problems`."""
        try:
            yield
        except KeyboardInterrupt:
            if not self._source.is_live:  # Ctrl-C is the normal way to stop a live source
                self._source.problems.append(f"interrupted after {self.frame_count} frames")

    def _write_items(
        self,
        items: Generator[Item],
        write: Callable[[Item], None],
        max_frames: int | None,
        stride: int,
        progress_label: str | None,
    ) -> None:
        """Call `write` on each of `items` until `max_frames` results are done, and close them."""
        sample_count = len(range(0, self._source.total_frames or 0, stride))
        total_frames = min(filter(None, (sample_count, max_frames)), default=None)
        with ExitStack() as stack:
            progress_bar = None
            if progress_label:
                progress_bar = create_progress_bar(progress_label, total=total_frames)
                stack.enter_context(progress_bar)
            for item in stack.enter_context(closing(items)):
                write(item)
                if isinstance(item, Result | FrameClassification):
                    self._record_result(item)
                    if progress_bar is not None:
                        progress_bar.update()
                    if self.frame_count == max_frames:
                        break

    def _record_result(self, result: Result | FrameClassification) -> None:
        self.frame_count += 1
        if result.input_size not in self._input_sizes:
            self._input_sizes.append(result.input_size)
        decoder_name = self._source.decoder_name or result.source_frame.pixels.decoder_name
        if decoder_name not in self._decoder_names:
            self._decoder_names.append(decoder_name)
        self._total_delay_seconds += time.monotonic() - result.source_frame.arrival_time
        self._recent_timestamps.append(time.perf_counter())

    def _compute_stage_ms(self) -> dict[str, float]:
        stage_seconds = {"decode": self._source.decode_seconds, **self._timer.seconds}
        return {
            stage: 1e3 * seconds / max(self.frame_count, 1)
            for stage, seconds in stage_seconds.items()
            if seconds and stage != OPEN_STAGE
        }

    def get_status(self) -> dict[str, Any]:
        """Return the current statistics, for the viewer."""
        timestamps = self._recent_timestamps
        return {
            "backend": self._runner.backends.name,  # `Runner.backend` could start a build
            "frames": self.frame_count,
            "dropped": self._source.dropped_count,
            "fps": (len(timestamps) - 1) / (time.perf_counter() - timestamps[0]),
            "stage_ms": self._compute_stage_ms(),
        }

    def create_summary(self) -> RunSummary:
        """Return the summary of a run that has just ended."""
        open_seconds = self._timer.seconds.get(OPEN_STAGE, 0.0)
        seconds = time.perf_counter() - self._start_time - open_seconds
        delay_seconds = max(self._total_delay_seconds - open_seconds, 0)
        return RunSummary(
            backend=self._runner.backends.name,
            decoders=self._decoder_names,
            encoder=self.encoder_name,
            input_sizes=self._input_sizes,
            frames=self.frame_count,
            fps=self.frame_count / seconds,
            seconds=seconds,
            stage_ms=self._compute_stage_ms(),
            dropped=self._source.dropped_count,
            delay_ms=1e3 * delay_seconds / max(self.frame_count, 1)
            if self._source.is_live
            else None,
            outputs=self._output_paths if self.frame_count else [],
            problems=self._source.problems,
            video_streams=self._source.video_streams,
        )
