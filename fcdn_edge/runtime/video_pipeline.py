"""Segment a source, and send the results to its outputs and to a viewer."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from fcdn_edge import defaults
from fcdn_edge.runtime.codecs import CodecMode, check_codec_mode
from fcdn_edge.runtime.outputs import (
    OutputOptions,
    OutputPaths,
    SourceOutputs,
    create_output_paths,
    list_rotated_paths,
    needs_full_frames,
)
from fcdn_edge.runtime.pipeline import Pipeline, RunSummary, reserve_output_name
from fcdn_edge.runtime.segmenter import Segmenter
from fcdn_edge.utils.files import PathLike
from fcdn_edge.utils.timing import StageTimer
from fcdn_edge.video.frames import Source, check_stride
from fcdn_edge.video.overlay import OverlayRenderer
from fcdn_edge.video.results import Result
from fcdn_edge.video.rotation import format_segment_pattern
from fcdn_edge.video.sinks import Sink
from fcdn_edge.video.sources import SourceLike, open_source


def segment_video(
    segmenter: Segmenter,
    source: SourceLike,
    *,
    output: PathLike | None = None,
    masks: PathLike | None = None,
    stats: PathLike | None = None,
    geometry: PathLike | None = None,
    show: str | None = None,
    classes: Sequence[str] | None = None,
    legend: bool = False,
    confidence: bool = False,
    smooth: bool = False,
    min_area: float = defaults.MIN_AREA,
    drivable: Sequence[str] | None = None,
    ignore_mask: PathLike | None = None,
    crop: Sequence[int] | None = None,
    stride: int = 1,
    segment_seconds: float | None = None,
    frames: int | None = None,
    video_stream: int | None = None,
    overwrite: bool = False,
    decoder: CodecMode = "auto",
    encoder: CodecMode = "auto",
) -> RunSummary:
    """Segment `source` until it ends, `frames` frames are done, or Ctrl-C is pressed.

    Args:
        segmenter: The model to run.
        source: A file, a directory, a list of those, a camera or a network stream.
        output: The path of the overlay: a video, or an image if `source` is one image. "-"
            writes a transport stream to standard output, and a .m3u8 path writes HLS. A string
            can also be an rtsp://, udp:// or srt:// URL to publish to.
        masks: The directory for one palette PNG of class indices per frame.
        stats: The path of a CSV file with each class's fraction of each frame, or "-" for
            standard output.
        geometry: The path of a JSON Lines file with each frame's polygons and free space, or "-".
        show: The "[host:]port" on which to serve the live viewer.
        classes: The names of the classes to draw, by default all.
        legend: Whether the overlay includes a legend.
        confidence: Whether the statistics include each frame's mean confidence.
        smooth: Whether to smooth the masks over time.
        min_area: The area of the smallest polygon or hole in the geometry, in pixels.
        drivable: The names of the classes that form the free space, by default "Road".
        ignore_mask: The path of an image that marks the pixels to exclude from all outputs.
        crop: The (x, y, width, height) of the rectangle outside which pixels are excluded.
        stride: The interval between the indices of the frames to segment.
        segment_seconds: The interval at which new, numbered output files are started.
        frames: The maximum number of frames to segment.
        video_stream: The index of the stream to read among each file's video streams, by default
            the first.
        overwrite: Whether an output may replace a file that is not an earlier output of the same
            kind. An input is never replaced.
        decoder: "auto" to decode in hardware where that agrees with the CPU, or "cpu".
        encoder: The same choice for the encoder of the overlay video.

    Returns:
        The summary. A damaged or interrupted recording is reported in its `problems`.

    Raises:
        InputError: The source, an output path or an option is invalid, or an output would
            replace another file, or another run is writing it.
        FcdnError: The backend or an output failed.
    """
    segmenter.require_task("segment")
    paths = create_output_paths(output, masks, stats, geometry)
    options = OutputOptions(
        classes=classes,
        legend=legend,
        overwrite=overwrite,
        encoder=encoder,
        confidence=confidence,
        smooth=smooth,
        min_area=min_area,
        drivable=drivable,
        ignore_mask=ignore_mask,
        crop=crop,
        segment_seconds=segment_seconds,
    )
    check_codec_mode("decoder", decoder)
    check_stride(stride)
    options.validate(segmenter.classes)
    select_size = None if show or needs_full_frames(paths, options) else segmenter.select_input_size
    source = open_source(source, None, video_stream, select_size)
    pipeline = VideoPipeline(segmenter, source, paths, options, decoder=decoder, show=show)
    with pipeline.stop_on_interrupt():
        pipeline.run(frames, stride)
    return pipeline.create_summary()


def reserve_default_output(source: Source) -> AbstractContextManager[Path]:
    """Return a context that reserves and yields the default overlay path for `source`."""
    extension = ".png" if source.is_single_image else ".mp4"
    return reserve_output_name(source, f"-segmented{extension}")


class VideoPipeline(Pipeline):
    """Sends one source's results to its outputs, and measures the run.

    `segment_video` describes `decoder` and `show`, and `SourceOutputs` the other arguments.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        source: Source,
        paths: OutputPaths,
        options: OutputOptions,
        *,
        decoder: CodecMode = "auto",
        show: str | None = None,
        extra_sinks: Sequence[Sink] = (),
        lock: bool = True,
        timer: StageTimer | None = None,
    ) -> None:
        timer = timer or StageTimer()
        classes = segmenter.classes
        # First, because it validates the paths.
        self._outputs = SourceOutputs(classes, source, paths, options, timer, extra_sinks, lock)
        rotated_paths = list_rotated_paths(paths, options)
        output_paths = [
            format_segment_pattern(path) if path in rotated_paths else path
            for path in paths.list_local_paths()
        ]
        super().__init__(segmenter, source, output_paths, timer)
        self._decoder_mode = decoder
        self._needs_confidence = options.needs_confidence
        self._needs_full_frames = bool(show) or needs_full_frames(paths, options)
        self._has_overlay = bool(paths.overlay)
        self._segmenter = segmenter
        if show:
            from fcdn_edge.video.viewer import SingleSourceViewer

            renderer = OverlayRenderer(classes, options.classes)
            self.add_sink(SingleSourceViewer(show, renderer, self.get_status))

    @property
    def encoder_name(self) -> str | None:
        return self._outputs.encoder_name

    def add_sink(self, sink: Sink) -> None:
        """Add a consumer of the results, before `run`."""
        self._outputs.sinks.append(sink)

    def run(
        self,
        max_frames: int | None = None,
        stride: int = 1,
        show_progress: bool = True,
        results: Generator[Result] | None = None,
    ) -> None:
        """Write up to `max_frames` results, one per `stride` frames, and close the outputs.

        If `results` is given, it supplies the source's results in place of the segmenter.
        """
        with self._outputs as outputs:
            items = results or self._segmenter.segment_source(
                self._source,
                self._timer,
                outputs.accepts_audio,
                self._decoder_mode,
                self._needs_full_frames,
                confidence=self._needs_confidence,
                stride=stride,
                is_encoding=self._has_overlay and stride == 1,
            )
            progress_label = "Segmenting" if show_progress else None
            self._write_items(items, outputs.write, max_frames, stride, progress_label)
