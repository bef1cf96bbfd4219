"""Validates output paths and writes files atomically."""

from __future__ import annotations

import itertools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fcdn_edge.errors import InputError

PathLike = str | os.PathLike[str]

STDOUT_PATH = Path("-")
# Path collapses the "//" of a URL to "/". A single letter before the colon is a Windows drive.
_URL_PATTERN = re.compile(r"([A-Za-z][\w+.-]+):(/|$)")


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block succeeds.

    If the block raises, the temporary file is deleted and `path` is unchanged. The temporary name
    is random, so concurrent writers do not collide. It has the suffix of `path`, from which image
    writers infer the format.

    Args:
        path: The destination. Symbolic links are followed, and missing parents are created.
        durable: Whether to call fsync before the rename, so that a power failure leaves either
            the old or the new content.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` with the guarantees of `write_atomically`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def reserve_unused_path(path: Path) -> Iterator[Path]:
    """Yield a new, empty file: `path`, or the first unused one with "-2", "-3"... after its stem.

    The creation is atomic, so concurrent processes get different paths. The file is deleted if it
    is still empty when the `with` block ends.
    """
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    for reserved_path in itertools.chain([path], numbered_paths):
        with suppress(FileExistsError):
            reserved_path.touch(exist_ok=False)
            break
    try:
        yield reserved_path
    finally:
        with suppress(FileNotFoundError):
            if not reserved_path.stat().st_size:
                reserved_path.unlink()


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[PathLike | None], allow_stdout: bool = False
) -> None:
    """Validate the paths of output files, so that a command can fail before it does any work.

    Args:
        outputs: The files to be written. None is skipped.
        inputs: The paths to be read. None and anything but an existing file are skipped.
        allow_stdout: Whether one output may be `STDOUT_PATH`, for standard output.

    Raises:
        InputError: An output is a URL or a directory, is the same file as an input or another
            output, or is in a directory that is not writable.
    """
    input_files = [Path(path) for path in inputs if path is not None and os.path.isfile(path)]
    resolved_outputs: set[Path] = set()
    for output in filter(None, outputs):
        if not (allow_stdout and output == STDOUT_PATH):
            _check_output_file(output, input_files)
        resolved_output = output.resolve()
        if resolved_output in resolved_outputs:
            raise InputError(
                f"{output} is the path of two outputs", remedy="give each output its own path"
            )
        resolved_outputs.add(resolved_output)


def _check_output_file(output: Path, input_files: list[Path]) -> None:
    if url_match := _URL_PATTERN.match(output.as_posix()):
        # The rest of the URL can contain credentials.
        raise InputError(
            f"output {url_match[1]}://... is a URL", remedy="pass the path of a local file"
        )
    if output.parts[:1] == STDOUT_PATH.parts:
        raise InputError(
            "this output cannot be written to standard output (-)", remedy="pass a path"
        )
    if output.is_dir():
        raise InputError(
            f"output {output} is a directory", remedy="pass the path of the file to write"
        )
    if output.exists() and any(output.samefile(path) for path in input_files):
        raise InputError(
            f"output {output} is also an input", remedy="choose another path for the output"
        )
    ancestor = next(parent for parent in output.resolve().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(
            f"cannot write {output}: {ancestor} is not a writable directory",
            remedy="choose another path for the output",
        )


def check_replaceable(
    path: Path, is_earlier_output: Callable[[Path], bool], description: str
) -> None:
    """Refuse to replace an existing file that is not an earlier output of the same kind.

    Args:
        path: The file to be written. A missing or empty file, or a device or pipe, is accepted.
        is_earlier_output: Returns whether the file at `path` is one that may be replaced.
        description: Names such a file in the error, as in "an overlay written by fcdn-run".

    Raises:
        InputError: Writing to `path` would destroy other data.
    """
    if path.is_file() and path.stat().st_size and not is_earlier_output(path):
        raise InputError(
            f"{path} exists and is not {description}",
            remedy="choose another path, or pass --overwrite to replace it",
        )
