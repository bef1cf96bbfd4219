"""Reading of untrusted files that `torch.save` wrote."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from fcdn_edge.errors import InputError

MAX_COMPRESSION_RATIO = 4
_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_STATE_DICT_REMEDY = "save only the model's state_dict(), with torch.save's default options"


class SkippedObject:
    """Replaces a pickled class or function, and discards its arguments and state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_torch_file(path: Path, skip_objects: bool = False) -> Any:
    """Return the content of `path`, with its tensors on the CPU, without executing pickled code.

    Args:
        path: The file to read.
        skip_objects: Whether to return a `SkippedObject` for each object that PyTorch's
            weights-only loader rejects, such as a NumPy scalar or an `argparse.Namespace`.

    Raises:
        InputError: The file is damaged, contains code, has a format that the weights-only loader
            rejects, or decompresses to more than `MAX_COMPRESSION_RATIO` times its size.
    """
    with path.open("rb") as file:
        is_legacy = file.read(len(_LEGACY_HEADER)) == _LEGACY_HEADER
    try:
        if not is_legacy:
            _verify_archive(path)
        replacements = _get_replacements(path) if skip_objects and not is_legacy else []
        with torch.serialization.safe_globals(replacements):
            return torch.load(path, "cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # zipfile and torch raise many exception types on damaged files
        if not isinstance(error, pickle.UnpicklingError):
            raise InputError(
                f"{path} is damaged, or was not written by torch.save", remedy="copy it again"
            ) from error
        if is_legacy:
            raise InputError(
                f"{path} has the legacy format of PyTorch before 1.6, which PyTorch "
                f"{torch.__version__} cannot read without executing pickled code",
                remedy="if you trust the file, load it yourself in PyTorch 1.6 or later, and "
                + _STATE_DICT_REMEDY,
            ) from error
        raise InputError(
            f"{path} contains pickled code, or uses a pickle protocol other than 2",
            remedy=_STATE_DICT_REMEDY,
        ) from error


def _verify_archive(path: Path) -> None:
    """Raise BadZipFile if the archive at `path` is damaged, or InputError if it is TorchScript."""
    with zipfile.ZipFile(path) as archive:
        uncompressed_size = sum(member.file_size for member in archive.infolist())
        max_size = MAX_COMPRESSION_RATIO * path.stat().st_size
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise InputError(f"{path} is a TorchScript program", remedy=_STATE_DICT_REMEDY)
        if uncompressed_size > max_size or archive.testzip():  # PyTorch never verifies its CRCs
            raise zipfile.BadZipFile


def _get_replacements(path: Path) -> list[Any]:
    """Return `(replacement, name)` for each global in `path` that the loader would reject."""
    return [
        (_create_dict if name == "collections.defaultdict" else SkippedObject, name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    ]


def _create_dict(*arguments: object) -> dict[Any, Any]:
    """Replace `defaultdict`, because the loader sets items only on built-in dictionaries."""
    return {}
