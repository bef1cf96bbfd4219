"""The outputs of one source: their paths and options, and the object that writes them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fcdn_edge import defaults
from fcdn_edge.errors import InputError
from fcdn_edge.imaging import is_image
from fcdn_edge.postprocessing.geometry import check_min_area
from fcdn_edge.postprocessing.region import Region
from fcdn_edge.runtime.codecs import CodecMode, check_codec_mode, select_encoder
from fcdn_edge.types import Classes
from fcdn_edge.utils.cache import get_cache_path
from fcdn_edge.utils.concurrency import Worker
from fcdn_edge.utils.files import STDOUT_PATH, PathLike, check_outputs, check_replaceable
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video.encoders import SelectEncoder, select_cpu_encoder
from fcdn_edge.video.encoding import VideoSink
from fcdn_edge.video.frames import AudioChunk, Source
from fcdn_edge.video.hls import HlsSink, is_playlist_path
from fcdn_edge.video.overlay import OverlayRenderer, find_class_indices
from fcdn_edge.video.postprocessor import Postprocessor
from fcdn_edge.video.provenance import is_geometry_file, is_overlay, is_stats_file
from fcdn_edge.video.results import Result
from fcdn_edge.video.rotation import RotatingSink, Rotation
from fcdn_edge.video.sinks import IMAGE_FORMATS, ImageSink, MaskSink, Sink
from fcdn_edge.video.streaming import StreamSink, is_stream_url
from fcdn_edge.video.text_sinks import GeometrySink, StatsSink

if TYPE_CHECKING:
    from typing_extensions import Self

# The unfinished writes per sink above which `SourceOutputs.write` blocks. Each holds a frame.
_BACKLOG = 1


class OutputPaths(NamedTuple):
    """The destination of each output, or None to omit it. `segment_video` describes them."""

    overlay: Path | str | None = None  # A string is the URL of a stream.
    masks: Path | None = None
    stats: Path | None = None
    geometry: Path | None = None

    def list_local_paths(self) -> list[Path]:
        """Return the destinations other than a stream's URL."""
        return [path for path in self if isinstance(path, Path)]


def create_output_paths(
    output: PathLike | None = None,
    masks: PathLike | None = None,
    stats: PathLike | None = None,
    geometry: PathLike | None = None,
) -> OutputPaths:
    """Return the destinations for these arguments of `segment_video`."""
    paths = OutputPaths(
        *(None if path is None else Path(path) for path in (output, masks, stats, geometry))
    )
    return paths._replace(overlay=str(output)) if is_stream_url(output) else paths


@dataclass(frozen=True)
class OutputOptions:
    """The options that determine the outputs' content. `segment_video` describes them.

    Attributes:
        wall_time: Whether the statistics have columns for each frame's arrival time and camera.
    """

    classes: Sequence[str] | None = None
    legend: bool = False
    overwrite: bool = False
    encoder: CodecMode = "auto"
    confidence: bool = False
    smooth: bool = False
    min_area: float = defaults.MIN_AREA
    drivable: Sequence[str] | None = None
    ignore_mask: PathLike | None = None
    crop: Sequence[int] | None = None
    wall_time: bool = False
    segment_seconds: float | None = None

    @property
    def needs_confidence(self) -> bool:
        """Whether the results must have a confidence."""
        return self.confidence or self.smooth

    @cached_property
    def region(self) -> Region | None:
        """The region of interest, if any. The first access reads the ignore mask."""
        if self.ignore_mask is None and self.crop is None:
            return None
        return Region(self.ignore_mask, self.crop)

    def validate(self, classes: Classes) -> None:
        """Raise InputError unless the options are valid for a model with `classes`."""
        check_codec_mode("encoder", self.encoder)
        check_min_area(self.min_area)
        find_class_indices(classes, [*(self.classes or ()), *(self.drivable or ())])
        _ = self.region

    def find_drivable_indices(self, classes: Classes) -> list[int]:
        """Return the indices of the `drivable` classes, by default that of "Road" if it exists."""
        names = self.drivable or [name for name in classes.names if name.casefold() == "road"]
        return find_class_indices(classes, names) if names else []


def needs_full_frames(paths: OutputPaths, options: OutputOptions) -> bool:
    """Return whether an output or an option refers to the pixels of the unscaled frames."""
    return bool(paths.overlay or paths.masks or paths.geometry or options.crop is not None)


class SourceOutputs:
    """Postprocesses the results of one source, and writes each output on its own thread.

    The constructor modifies no file. Call `write` from one thread, inside a `with` block, whose
    end finalizes the outputs.

    Args:
        classes: The model's classes.
        source: The open source.
        paths: The outputs to write.
        options: Their options.
        timer: Receives the time of each stage.
        extra_sinks: Further consumers of the results, which are closed with the outputs.
        lock: Whether to exclude other runs from `paths`. Private paths need no lock.

    Attributes:
        renderer: Draws the overlay.
        sinks: All consumers. More can be appended before the `with` block.

    Raises:
        InputError: A path or an option is invalid, or an output would replace another file. The
            `with` statement raises it if another run is writing an output.
    """

    def __init__(
        self,
        classes: Classes,
        source: Source,
        paths: OutputPaths,
        options: OutputOptions,
        timer: StageTimer | None = None,
        extra_sinks: Sequence[Sink] = (),
        lock: bool = True,
    ) -> None:
        options.validate(classes)
        self.renderer = OverlayRenderer(classes, options.classes, options.legend)
        self.sinks = [*_create_sinks(self.renderer, source, paths, options), *extra_sinks]
        self._postprocessor = Postprocessor(options.smooth, options.confidence, options.region)
        self._has_postprocessing = options.smooth or options.region is not None
        self._timer = timer or StageTimer()
        # Masks of stills are named after their files, so several runs can share their directory.
        has_only_stills = bool(source.files) and all(map(is_image, source.files))
        exclusive_paths = paths._replace(masks=None) if has_only_stills else paths
        self._locked_paths = exclusive_paths.list_local_paths() if lock else []
        self._workers: list[Worker] = []

    @property
    def accepts_audio(self) -> bool:
        """Whether an output stores audio."""
        return any(sink.accepts_audio for sink in self.sinks)

    @property
    def encoder_name(self) -> str | None:
        """The encoder of the overlay video, or None if there is none yet."""
        return next(
            filter(None, (getattr(sink, "encoder_name", None) for sink in self.sinks)), None
        )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # The locks outlive the sinks, which are closed even if a lock is unavailable.
            locks = stack.enter_context(ExitStack())
            for sink in self.sinks:
                stack.callback(sink.close)
                self._workers.append(stack.enter_context(closing(Worker(_BACKLOG))))
            locks.enter_context(lock_outputs(self._locked_paths))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._resources.__exit__(*exception_info)

    def write(self, item: Result | AudioChunk) -> None:
        """Queue `item` for each sink. This blocks on a slow sink, and raises a sink's error."""
        if isinstance(item, Result) and self._has_postprocessing:
            with self._timer.measure_stage("postprocess"):
                item = self._postprocessor.process_result(item)
        for sink, worker in zip(self.sinks, self._workers, strict=True):
            if isinstance(item, Result):
                worker.submit(self._measure_write, sink.stage, sink.write, item)
            elif sink.accepts_audio:
                worker.submit(self._measure_write, sink.stage, sink.write_audio, item)

    def _measure_write(self, stage: str, write: Callable[[Any], None], item: Any) -> None:
        with self._timer.measure_stage(stage):
            write(item)


def _create_sinks(
    renderer: OverlayRenderer, source: Source, paths: OutputPaths, options: OutputOptions
) -> list[Sink]:
    classes = renderer.classes
    output_files = paths._replace(masks=None).list_local_paths()
    check_outputs(output_files, [*source.files, options.ignore_mask], allow_stdout=True)
    rotated_paths = list_rotated_paths(paths, options)
    rotation = None
    if options.segment_seconds is not None:
        rotation = Rotation(rotated_paths, options.segment_seconds)
    sinks: list[Sink] = []

    def add_sink(path: Path, create_sink: Callable[[Path], Sink]) -> None:
        if rotation and path in rotated_paths:
            sinks.append(RotatingSink(rotation, path, create_sink))
        else:
            sinks.append(create_sink(path))

    selector = select_encoder if options.encoder == "auto" else select_cpu_encoder
    if isinstance(paths.overlay, str):
        sinks.append(StreamSink(paths.overlay, renderer, source.is_live, selector))
    elif paths.overlay:
        add_sink(
            paths.overlay,
            partial(_create_overlay_sink, renderer, source, selector, rotation is not None),
        )
    if paths.masks:
        protected_files = list(output_files)
        if (
            options.ignore_mask
            and Path(options.ignore_mask).parent.resolve() == paths.masks.resolve()
        ):
            protected_files.append(Path(options.ignore_mask))
        add_sink(
            paths.masks,
            lambda path: MaskSink(path, classes, source.files, protected_files, options.overwrite),
        )
    if paths.stats:
        has_wall_time = options.wall_time or (source.is_live and rotation is not None)
        is_enabled_by_column = {
            "mean_confidence": options.confidence,
            "wall_time": has_wall_time,
            "source": has_wall_time,
            "source_file": source.is_joined,
        }
        columns = [name for name, is_enabled in is_enabled_by_column.items() if is_enabled]
        add_sink(paths.stats, lambda path: StatsSink(path, classes, columns))
    if paths.geometry:
        drivable_indices = options.find_drivable_indices(classes)
        add_sink(
            paths.geometry,
            lambda path: GeometrySink(
                path, classes, options.min_area, drivable_indices, source.is_live
            ),
        )
    if not options.overwrite:
        _check_earlier_outputs(paths, rotated_paths)
    return sinks


def list_rotated_paths(paths: OutputPaths, options: OutputOptions) -> list[Path]:
    """Return the paths that are not written themselves, but name a series of segments."""
    if options.segment_seconds is None:
        return []
    local_paths = paths.list_local_paths()
    return [path for path in local_paths if path != STDOUT_PATH and not is_playlist_path(path)]


def _create_overlay_sink(
    renderer: OverlayRenderer, source: Source, selector: SelectEncoder, is_segment: bool, path: Path
) -> Sink:
    if is_playlist_path(path):
        return HlsSink(path, renderer, source.has_audio, source.is_live, selector)
    if path.suffix.lower() not in IMAGE_FORMATS:
        return VideoSink(path, renderer, source.has_audio, selector, is_segment)
    if not source.is_single_image:
        raise InputError(
            f"the output {path} can hold one still image, but the source is not a single image",
            remedy="name a video such as out.mp4",
        )
    return ImageSink(path, renderer)


def _check_earlier_outputs(paths: OutputPaths, rotated_paths: list[Path]) -> None:
    """Raise InputError if a file of `paths` holds anything but an earlier output of its kind."""
    for path, is_earlier_output, description in (
        (paths.overlay, is_overlay, "an overlay"),
        (paths.stats, is_stats_file, "a statistics file"),
        (paths.geometry, is_geometry_file, "a geometry file"),
    ):
        if isinstance(path, Path) and path not in (STDOUT_PATH, *rotated_paths):
            check_replaceable(path, is_earlier_output, f"{description} written by fcdn-run")


@contextmanager
def lock_outputs(paths: list[Path]) -> Iterator[None]:
    """Hold a lock for each of `paths`, since two runs that write one file would corrupt it.

    Raises:
        InputError: Another run holds one of the locks.
    """
    from filelock import FileLock, Timeout  # slow to import, and not needed to segment arrays

    with ExitStack() as stack:
        for path in paths:
            if path == STDOUT_PATH:
                continue
            lock_path = get_cache_path("locks", os.fsencode(path.resolve()), ".lock")
            try:
                stack.enter_context(FileLock(lock_path, timeout=0))
            except Timeout as error:
                raise InputError(
                    f"another run is writing {path}",
                    remedy="wait until it exits, or choose another path",
                ) from error
            except OSError:  # A run does not require a writable cache.
                continue
        yield
