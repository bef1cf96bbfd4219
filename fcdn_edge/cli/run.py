"""The fcdn-run command, which segments or classifies recordings, images and live sources."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fcdn_edge import defaults
from fcdn_edge.cli.common import (
    PATH_TYPE,
    add_precision_options,
    backend_option,
    define_command,
    overwrite_option,
    pop_precision,
    print_result,
    refuse_options,
    size_option,
    threads_option,
)
from fcdn_edge.cli.run_archive import add_archive_options, run_archive
from fcdn_edge.cli.run_cameras import add_camera_options, run_cameras
from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.utils.files import STDOUT_PATH, check_outputs

if TYPE_CHECKING:
    from fcdn_edge.onnx_model.serialization import Model
    from fcdn_edge.runtime.pipeline import RunSummary
    from fcdn_edge.video.frames import Source
    from fcdn_edge.video.jetson import SizeSelector

log = logging.getLogger(__name__)

_DEFAULT_VIEWER_PORT = "8765"
_CODEC_MODES = ("auto", "cpu")
# The parameters that are passed unchanged to `segment_video`, and are fields of `OutputOptions`.
OUTPUT_OPTION_NAMES = (
    *("classes", "legend", "overwrite", "encoder", "confidence", "smooth"),
    *("min_area", "drivable", "ignore_mask", "crop", "segment_seconds"),
)
_CLASSIFIER_OPTION_NAMES = {
    *("video", "extra_sources", "video_stream", "demo", "retry_seconds", "stride", "frames"),
    *("model", "fp32", "fp16", "int8", "size", "backend", "decoder", "batch", "threads"),
    *("output", "overwrite", "top", "as_json"),
}


def _split_names(_context: click.Context, _option: object, text: str | None) -> list[str] | None:
    return None if text is None else text.split(",")


def _parse_output(_context: click.Context, _option: object, text: str | None) -> Path | str | None:
    return text if text is None or "://" in text else Path(text)  # Path would collapse the "//".


def _parse_crop(_context: click.Context, _option: object, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(value) for value in text.split(",")]
    except ValueError as error:
        raise click.BadParameter(f"expected X,Y,WIDTH,HEIGHT in pixels, got {text!r}") from error


@define_command("fcdn-run")
@click.option(
    "--video",
    multiple=True,
    metavar="SOURCE...",
    help="Files, directories, images, a camera index, a URL, csi://0 or gst:PIPELINE.",
)
@click.argument("extra_sources", nargs=-1, metavar="")
@click.option(
    "--video-stream",
    type=click.IntRange(0),
    metavar="N",
    help="The stream to read from a file with several video streams.  [default: 0]",
)
@add_archive_options
@add_camera_options
@click.option("--demo", is_flag=True, help="Segment a short synthetic drive.")
@click.option(
    "--model",
    default=defaults.MODEL_NAME,
    metavar="MODEL",
    help="An exported file, weights or a bundled name.",
)
@add_precision_options
@size_option
@backend_option
@click.option(
    "--decoder",
    type=click.Choice(_CODEC_MODES),
    default="auto",
    help="auto decodes in hardware where that agrees with the CPU.",
)
@click.option(
    "--encoder",
    type=click.Choice(_CODEC_MODES),
    default="auto",
    help="auto encodes the overlay in hardware where that agrees with the CPU.",
)
@click.option(
    "-o",
    "--output",
    callback=_parse_output,
    metavar="FILE|URL",
    help="The overlay: .mp4, .mov, .mkv, .ts, .m3u8, rtsp://, udp://, srt://, or - for standard "
    "output. For a classifier, a .csv file or -.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    default=defaults.TOP_CLASS_COUNT,
    metavar="K",
    help="For a classifier, the number of classes per frame.",
)
@click.option(
    "--masks",
    type=PATH_TYPE,
    metavar="DIR|FILE.zip",
    help="One palette PNG of class indices per frame, or an archive for CVAT.",
)
@click.option(
    "--stats",
    type=PATH_TYPE,
    metavar="FILE",
    help="CSV of each class's fraction of each frame, or - for standard output.",
)
@click.option(
    "--geometry",
    type=PATH_TYPE,
    metavar="FILE",
    help="JSON Lines of each frame's polygons and free space, or - for standard output.",
)
@overwrite_option
@click.option("--show", is_flag=True, help="Serve a live viewer over HTTP.")
@click.option(
    "--listen",
    metavar="[HOST:]PORT",
    help=f"The viewer's address.  [default: 127.0.0.1:{_DEFAULT_VIEWER_PORT}]",
)
@click.option("--classes", metavar="A,B", callback=_split_names, help="Draw only these classes.")
@click.option("--legend", is_flag=True, help="Draw a legend into the overlay.")
@click.option("--confidence", is_flag=True, help="Add the mean confidence to the statistics.")
@click.option("--smooth", is_flag=True, help="Smooth the masks over time.")
@click.option(
    "--min-area",
    type=click.IntRange(0),
    default=defaults.MIN_AREA,
    metavar="PIXELS",
    help="The smallest polygon or hole in the geometry.",
)
@click.option(
    "--drivable",
    metavar="A,B",
    callback=_split_names,
    help="The classes of the free space in the geometry.  [default: Road]",
)
@click.option(
    "--ignore-mask",
    type=PATH_TYPE,
    metavar="PNG",
    help="Exclude the pixels that are white on black, or painted on a transparent layer.",
)
@click.option(
    "--crop",
    metavar="X,Y,W,H",
    callback=_parse_crop,
    help="Exclude the pixels outside this rectangle.",
)
@click.option(
    "--stride", type=click.IntRange(1), default=1, metavar="N", help="Segment every Nth frame."
)
@click.option("--frames", type=click.IntRange(1), metavar="N", help="Stop after N frames.")
@click.option(
    "--retry-seconds",
    type=click.FloatRange(0),
    metavar="N",
    help="Timeout for reconnecting to a live source.  [default: none]",
)
@click.option("--batch", default=1, metavar="N", help="Frames per launch, on the cuda backend.")
@threads_option
def main(**options: Any) -> None:
    """Segment video. If no output is given, the overlay is written to the working directory.

    If the model is a classifier, each frame's top classes are written as CSV.

    \b
    Examples:
      fcdn-run --video dashcam.mp4
      fcdn-run --video card/ --model model.onnx -o trip.mp4 --masks masks/
      fcdn-run --video archive/ --output-dir results/ --save overlay
      fcdn-run --video csi://0 --show
      fcdn-run --camera front=csi://0 --camera rear=csi://1 -o '{camera}.mp4' --show
      fcdn-run --video photos/ --model classifier.onnx --top 3 -o classes.csv
    """
    if options["output_directory"] or options["save"] or options["ray_address"] is not None:
        return run_archive(click.get_current_context())
    if options["cameras"]:
        _check_confidence_option(options)
        return run_cameras(click.get_current_context(), _get_viewer_address(options))
    _check_source_options(options)
    output, stats, geometry = options["output"], options["stats"], options["geometry"]
    uses_stdout = STDOUT_PATH in (output, stats, geometry)
    if uses_stdout and options["as_json"]:
        raise InputError(
            "--json and the output - both write to standard output",
            remedy="omit --json, or pass the path of a file",
        )
    precision = pop_precision(options)
    from fcdn_edge.runtime.loading import load_model
    from fcdn_edge.runtime.outputs import create_output_paths

    output_files = create_output_paths(output, None, stats, geometry).list_local_paths()
    check_outputs(output_files, [options["model"]], allow_stdout=True)
    if options["demo"]:
        log.info("This drive is synthetic: drawn by a program, not filmed")
    with ExitStack() as stack:
        if uses_stdout and sum(map(bool, (output, options["masks"], stats, geometry))) == 1:
            stack.enter_context(_exit_on_broken_pipe())
        model = load_model(options["model"], precision, options["size"], task=None)
        summary = _TASK_HANDLERS[model.metadata.task](model, options, stack)
    if uses_stdout:
        click.echo(_format_summary(summary), err=True)
    else:
        print_result(summary, options["as_json"], _format_summary(summary))
    if summary.problems:
        raise FcdnError("\n".join(summary.problems))


def _check_source_options(options: dict[str, Any]) -> None:
    if bool(options["video"] or options["extra_sources"]) == options["demo"]:
        raise InputError("give either --video SOURCE or --demo")
    if len(options["video"]) > 1 and options["extra_sources"]:
        raise InputError("give --video once before all the files, or once before each")
    if options["demo"] and options["video_stream"] is not None:
        raise InputError("--video-stream needs --video, not --demo")


def _check_confidence_option(options: dict[str, Any]) -> None:
    if options["confidence"] and not options["stats"]:
        raise InputError("--confidence adds a column to --stats", remedy="add --stats FILE")


def _get_viewer_address(options: dict[str, Any]) -> str | None:
    return options["listen"] or (_DEFAULT_VIEWER_PORT if options["show"] else None)


def _open_runner(model: Model, options: dict[str, Any]) -> Any:
    from fcdn_edge.runtime.loading import open_runner

    return open_runner(model, options["backend"], options["threads"], options["batch"])


def _open_source(options: dict[str, Any], select_size: SizeSelector | None = None) -> Source:
    from fcdn_edge.video.file_source import SyntheticSource
    from fcdn_edge.video.sources import open_source

    if options["demo"]:
        return SyntheticSource()
    names = [*options["video"], *options["extra_sources"]]
    return open_source(names, options["retry_seconds"], options["video_stream"], select_size)


def _segment_source(model: Model, options: dict[str, Any], stack: ExitStack) -> RunSummary:
    from fcdn_edge.runtime.video_pipeline import reserve_default_output, segment_video

    refuse_options(["top"], "used with a segmentation model")
    _check_confidence_option(options)
    names = ("output", "masks", "stats", "geometry", "stride", "frames", "decoder")
    arguments = {name: options[name] for name in (*names, *OUTPUT_OPTION_NAMES)}
    arguments["legend"] |= options["demo"]
    arguments["show"] = _get_viewer_address(options)
    segmenter = stack.enter_context(_open_runner(model, options))
    has_frame_output = any(arguments[name] for name in ("output", "masks", "geometry", "show"))
    is_stats_only = options["stats"] and not (has_frame_output or options["crop"])
    source = _open_source(options, segmenter.select_input_size if is_stats_only else None)
    if not (options["stats"] or has_frame_output):
        arguments["output"] = stack.enter_context(reserve_default_output(source))
    return segment_video(segmenter, source, **arguments)


def _classify_source(model: Model, options: dict[str, Any], stack: ExitStack) -> RunSummary:
    from fcdn_edge.runtime.classification_pipeline import ClassificationPipeline
    from fcdn_edge.runtime.pipeline import reserve_output_name

    remedies = {"stats": "pass -o FILE.csv"}
    refuse_options(options.keys() - _CLASSIFIER_OPTION_NAMES, "used with a classifier", remedies)
    classifier = stack.enter_context(_open_runner(model, options))
    source = _open_source(options)
    output = options["output"] or stack.enter_context(reserve_output_name(source, "-classes.csv"))
    pipeline = ClassificationPipeline(
        classifier, source, Path(output), options["top"], options["overwrite"], options["decoder"]
    )
    return pipeline.run(options["frames"], options["stride"])


_TASK_HANDLERS = {"segment": _segment_source, "classify": _classify_source}


@contextmanager
def _exit_on_broken_pipe() -> Iterator[None]:
    """Exit without a message if the reader of standard output closes it, as `head` does."""
    try:
        yield
    except (BrokenPipeError, FcdnError) as error:
        if not isinstance(error.__cause__ or error, BrokenPipeError):
            raise
        # The interpreter flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)


def _format_summary(summary: RunSummary) -> str:
    stages = ", ".join(f"{stage} {ms:.1f}" for stage, ms in summary.stage_ms.items())
    lines = [
        f"{summary.frames} frames at {summary.fps:.1f} frames/s end to end, on the "
        f"{summary.backend} backend",
        f"Decoder: {', '.join(summary.decoders) or 'none'}; encoder: {summary.encoder or 'none'}",
        f"Network input size: {', '.join(map(str, summary.input_sizes)) or 'none'}",
        f"ms per frame, overlapping: {stages}",
    ]
    if summary.delay_ms is not None:
        lines.append(f"{summary.dropped} frames dropped; mean delay {summary.delay_ms:.0f} ms")
    lines += [
        f"Read video stream {selection.index} of {selection.path}, which has streams 0 to "
        f"{selection.stream_count - 1}; select one with --video-stream"
        for selection in summary.video_streams
    ]
    lines += [f"Wrote {path}" for path in summary.outputs if path != STDOUT_PATH]
    return "\n".join(lines)
