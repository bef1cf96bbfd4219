"""The options and the handler of `fcdn-run --output-dir`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from fcdn_edge.cli.common import PATH_TYPE, pop_precision, print_result, refuse_options
from fcdn_edge.errors import FcdnError, InputError

if TYPE_CHECKING:
    from fcdn_edge.archive.pipeline import ArchiveSummary

# The parameters of fcdn-run that `segment_archive` takes under the same name.
_FORWARDED_NAMES = (
    *("output_directory", "ray_address", "model", "backend", "size", "threads", "batch"),
    *("stride", "video_stream", "decoder", "encoder", "legend", "confidence", "smooth"),
    *("classes", "min_area", "drivable", "ignore_mask", "crop"),
)
_SAVE_REMEDIES = {
    "output": "pass --save overlay",
    "masks": "pass --save masks",
    "geometry": "pass --save geometry",
    "stats": "omit it, since each recording gets a CSV file",
}
_MAX_PRINTED_PROBLEMS = 20


def add_archive_options(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate fcdn-run with `--output-dir`, `--save` and `--ray`."""
    options = [
        click.option(
            "--output-dir",
            "output_directory",
            type=PATH_TYPE,
            metavar="DIR",
            help="Segment each recording separately into DIR, skipping those that are finished.",
        ),
        click.option(
            "--save",
            multiple=True,
            metavar="A,B",
            help="With --output-dir, also write these: overlay, masks, geometry.",
        ),
        click.option(
            "--ray",
            "ray_address",
            metavar="ADDRESS",
            help="With --output-dir, run on the Ray cluster at HOST:PORT, or auto.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def run_archive(context: click.Context) -> None:
    """Run `segment_archive` with the parameters of fcdn-run's `context`, and print its summary.

    Raises:
        InputError: An option does not apply to an archive.
        FcdnError: A recording is damaged or failed, or the run was interrupted.
    """
    parameters = dict(context.params)
    if parameters["output_directory"] is None:
        raise InputError("--save and --ray need --output-dir")
    as_json = parameters.pop("as_json")
    sources = [*parameters.pop("video"), *parameters.pop("extra_sources")]
    arguments: dict[str, Any] = {
        "precision": pop_precision(parameters),
        "save": [name.strip() for text in parameters.pop("save") for name in text.split(",")],
        **{name: parameters.pop(name) for name in _FORWARDED_NAMES},
    }
    refuse_options(parameters, "used with --output-dir", _SAVE_REMEDIES)
    if not sources:
        raise InputError("--output-dir needs --video SOURCE")
    from fcdn_edge.archive.pipeline import segment_archive

    with redirect_stdout(sys.stderr):  # Ray prints the cluster's events.
        summary = segment_archive(sources, **arguments)
    print_result(summary, as_json, _format_summary(summary))
    if summary.problems:
        lines = summary.problems[-_MAX_PRINTED_PROBLEMS:]
        if omitted_count := len(summary.problems) - len(lines):
            lines.append(f"{summary.summary} lists {omitted_count} more problems")
        raise FcdnError("\n".join(lines))


def _format_summary(summary: ArchiveSummary) -> str:
    return (
        f"Recordings: {summary.finished} finished, {summary.skipped} skipped as already finished, "
        f"{summary.failed} damaged or failed, {summary.pending} pending\n"
        f"{summary.frames} frames at {summary.fps:.1f} frames/s end to end\n"
        f"Wrote {summary.summary}"
    )
