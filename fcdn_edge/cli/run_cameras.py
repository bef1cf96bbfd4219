"""The options and the handler of `fcdn-run --camera`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from fcdn_edge.cli.common import format_table, pop_precision, print_result, refuse_options
from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.utils.files import check_outputs

if TYPE_CHECKING:
    from fcdn_edge.runtime.cameras import CamerasSummary

_OUTPUT_NAMES = ("output", "masks", "stats", "geometry")
_RUN_OPTION_NAMES = ("stride", "frames", "retry_seconds", "decoder")
_CONFLICTING_NAMES = ("video", "video_stream", "demo", "top")
# The "=" in a URL's query or in a GStreamer pipeline follows a colon.
_NAMED_CAMERA_PATTERN = re.compile(r"(?P<name>[^:=]*)=(?P<address>.*)", re.DOTALL)


def add_camera_options(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command with `--camera` and `--segment-seconds`."""
    function = click.option(
        "--segment-seconds",
        type=click.FloatRange(0, min_open=True),
        metavar="N",
        help="Start new, numbered output files every N seconds.",
    )(function)
    return click.option(
        "--camera",
        "cameras",
        multiple=True,
        metavar="[NAME=]SOURCE",
        help="One of several live sources. In an output, {camera} stands for its name.",
    )(function)


def run_cameras(context: click.Context, viewer_address: str | None) -> None:
    """Run the cameras in the parameters of `context`, and print the summary.

    Raises:
        InputError: An option is invalid or does not apply to cameras.
        FcdnError: A camera failed. The summary is printed first.
    """
    from fcdn_edge.backends.registry import BACKENDS
    from fcdn_edge.runtime.cameras import segment_cameras
    from fcdn_edge.runtime.loading import load
    from fcdn_edge.runtime.outputs import OutputOptions, create_output_paths

    params = dict(context.params)
    _check_options(context, viewer_address)
    cameras = _parse_cameras(params["cameras"])
    paths = create_output_paths(*(params[name] for name in _OUTPUT_NAMES))
    model_path = params["model"]
    check_outputs(paths._replace(masks=None).list_local_paths(), [model_path], allow_stdout=True)
    batch = params["batch"]
    backend = BACKENDS.get(params["backend"])  # None for "auto"
    is_default_batch = context.get_parameter_source("batch") is ParameterSource.DEFAULT
    if is_default_batch and backend and backend.supports_batch:
        batch = len(cameras)
    option_names = [field.name for field in dataclasses.fields(OutputOptions)]
    keywords = [*_OUTPUT_NAMES, *_RUN_OPTION_NAMES, *option_names]
    with load(
        model_path,
        params["backend"],
        precision=pop_precision(params),
        size=params["size"],
        threads=params["threads"],
        batch=batch,
        task="segment",
    ) as segmenter:
        options = {name: params[name] for name in keywords if name in params}
        summary = segment_cameras(segmenter, cameras, show=viewer_address, **options)
    print_result(summary, params["as_json"], _format_summary(summary))
    if summary.problems:
        raise FcdnError("\n".join(summary.problems))


def _check_options(context: click.Context, viewer_address: str | None) -> None:
    params = context.params
    if params["extra_sources"]:
        raise InputError("give --camera once before each source")
    refuse_options(_CONFLICTING_NAMES, "combined with --camera")
    if not (viewer_address or any(params[name] for name in _OUTPUT_NAMES)):
        raise InputError(
            "--camera needs an output", remedy="add --show, or for example -o '{camera}.mp4'"
        )


def _parse_cameras(arguments: Sequence[str]) -> dict[str, str]:
    """Return the source of each "[NAME=]SOURCE" in `arguments`, by name."""
    from fcdn_edge.video.camera import check_camera_names, get_default_name

    pairs = []
    for index, argument in enumerate(arguments):
        match = _NAMED_CAMERA_PATTERN.fullmatch(argument)
        pairs.append(
            (match["name"], match["address"]) if match else (get_default_name(index), argument)
        )
    check_camera_names([name for name, _ in pairs])
    return dict(pairs)


def _format_summary(summary: CamerasSummary) -> str:
    runs = summary.cameras
    rows: list[Sequence[object]] = [("Camera", "Frames", "Frames/s", "Dropped", "Delay, ms")]
    rows += [
        (name, run.frames, run.fps, run.dropped, round(run.delay_ms or 0) if run.frames else None)
        for name, run in runs.items()
    ]
    lines = [f"Backend: {next(iter(runs.values())).backend}", format_table(rows)]
    lines += [f"Wrote {path}" for run in runs.values() for path in run.outputs]
    return "\n".join(lines)
