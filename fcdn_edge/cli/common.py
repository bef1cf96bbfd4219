"""The options, logging, exit statuses and output formats that all commands share."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fcdn_edge.backends import BACKEND_NAMES
from fcdn_edge.errors import FcdnError, InputError, is_out_of_memory, redact_urls

PATH_TYPE = click.Path(path_type=Path, readable=False)
_PRECISIONS = ("fp32", "fp16", "int8")
_MEMORY_OPTION_NAMES = ("size", "batch_size", "threads")
# By default, the idle threads of these libraries spin on the cores that the network needs. Each
# library reads its variables when it is loaded.
_THREAD_POOL_VARIABLES = {
    "OPENBLAS_THREAD_TIMEOUT": "4",  # the minimum, as log2 of a cycle count
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_MAIN": "0",
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER": "0",
}


class _StderrHandler(logging.Handler):
    """Writes log messages to standard error without corrupting a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + redact_urls(record.getMessage()), sys.stderr)


class Command(click.Command):
    """A command that reports FcdnError, OSError and failed allocations as one message and a status.

    While it runs, the package's log messages go to standard error, and SIGTERM acts like Ctrl-C.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:  # Its message repeats the rejected argument.
            raise click.UsageError(redact_urls(error.format_message()), ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        for name, value in _THREAD_POOL_VARIABLES.items():
            os.environ.setdefault(name, value)
        logger = logging.getLogger("fcdn_edge")
        handler = _StderrHandler()
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        previous_signal_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except Exception as error:
            if is_out_of_memory(error):
                error = self._create_memory_error()
            if not isinstance(error, FcdnError | OSError):
                raise
            click.echo(f"Error: {redact_urls(str(error))}", err=True)
            ctx.exit(_get_exit_status(error))
        finally:
            signal.signal(signal.SIGTERM, previous_signal_handler)
            logger.removeHandler(handler)

    def _create_memory_error(self) -> FcdnError:
        """Return the error for a failed allocation, naming the options that reduce memory use."""
        flags = [option.opts[0] for option in self.params if option.name in _MEMORY_OPTION_NAMES]
        remedy = "close other programs"
        if flags:
            remedy += f", or use a smaller model or a smaller {' or '.join(flags)}"
        return FcdnError("out of memory", remedy=remedy)


def _get_exit_status(error: FcdnError | OSError) -> int:
    if isinstance(error, FcdnError):
        return error.exit_status
    is_path_error = isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError)
    return InputError.exit_status if is_path_error else FcdnError.exit_status


def define_command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that makes a function the Command `name`.

    It adds `--help`, `--version` and `--json`. The function receives the last as `as_json`.
    """
    settings = {
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    }

    json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

    def create_command(function: Callable[..., None]) -> click.Command:
        function = json_option(function)
        function = click.version_option(package_name="fcdn-edge")(function)
        return click.command(name, cls=Command, context_settings=settings)(function)

    return create_command


def _parse_size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"\s*(\d+)\s*[xX\u00d7]\s*(\d+)\s*", text):
        return int(match[1]), int(match[2])
    raise click.BadParameter(f"expected a width and height such as 640x360, got {text!r}")


size_option = click.option(
    "--size",
    metavar="WxH",
    callback=_parse_size,
    help="Resize every frame to this size.  [default: keep each frame's aspect ratio]",
)
data_option = click.option(
    "--data",
    metavar="DIR|camvid",
    help="A labeled dataset directory, or camvid to download CamVid once.",
)
class_map_option = click.option(
    "--class-map",
    metavar="FILE|cityscapes",
    help="Merge, rename or ignore the dataset's classes with this file, or with the built-in map.",
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace existing files that are not earlier outputs."
)
backend_option = click.option(
    "--backend", type=click.Choice(BACKEND_NAMES), default="auto", help="The inference backend."
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="CPU threads.  [default: all usable cores]",
)


def add_precision_options(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command with the flags `--fp32`, `--fp16` and `--int8`."""
    for name in reversed(_PRECISIONS):
        function = click.option(f"--{name}", is_flag=True, help=f"Use {name.upper()}.")(function)
    return function


def pop_precisions(options: dict[str, Any]) -> list[Any]:
    """Remove the precision flags from `options`, and return the names of those that were given."""
    return [name for name in _PRECISIONS if options.pop(name)]


def pop_precision(options: dict[str, Any]) -> Any:
    """Remove the precision flags from `options`, and return the one that was given, or None.

    Raises:
        InputError: More than one flag was given.
    """
    precisions = pop_precisions(options)
    if len(precisions) > 1:
        flags = " ".join(f"--{name}" for name in precisions)
        raise InputError(f"give only one of --fp32, --fp16 and --int8, got {flags}")
    return precisions[0] if precisions else None


def refuse_options(
    names: Container[str], condition: str, remedies: Mapping[str, str] | None = None
) -> None:
    """Raise InputError if the current command was given one of the parameters `names`.

    Args:
        names: The parameters' names, as in `click.Context.params`.
        condition: Ends the message "--OPTION cannot be ...", as in "used with --output-dir".
        remedies: The error's remedy for some of the parameters, by name.
    """
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise InputError(
                f"{option.opts[-1]} cannot be {condition}", remedy=(remedies or {}).get(name)
            )


def print_result(result: Any, as_json: bool, text: str, **extra_fields: Any) -> None:
    """Print `text`, or if `as_json`, the dataclass `result` and `extra_fields` as a JSON object."""
    if as_json:
        text = json.dumps({**extra_fields, **dataclasses.asdict(result)}, default=str)
    click.echo(text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as text, with the first column left-aligned and the others right-aligned.

    Floats have two decimals, and None is shown as "-".
    """
    from tabulate import tabulate  # imported here to keep --help fast

    cells = [[_format_cell(value) for value in row] for row in rows]
    return tabulate(
        cells, tablefmt="plain", stralign="right", colalign=["left"], disable_numparse=True
    )


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{round(value, 2) + 0:.2f}"  # adding 0 turns -0.0 into 0.0
    return "-" if value is None else str(value)
