"""Reads CIFAR-10, CIFAR-100 and SVHN from their published files, which hold arrays of pixels."""

from __future__ import annotations

import io
import pickle
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from fcdn_edge.errors import FcdnError, InputError, require_module

IMAGE_SIDE = 32
IMAGE_BYTES = 3 * IMAGE_SIDE * IMAGE_SIDE
MAX_MEMBER_BYTES = 1 << 28  # The largest published member, CIFAR-100's "train", has 155 MB.
SVHN_FILENAMES = {"train_32x32.mat": "train", "test_32x32.mat": "test"}

# The int64 labels [n] and the uint8 RGB images [n, 32, 32, 3].
ArraySplit = tuple[np.ndarray, np.ndarray]


class ArrayDataset(NamedTuple):
    """A dataset whose pixels are in memory."""

    name: str
    class_names: tuple[str, ...]
    splits: dict[str, ArraySplit]


class _CifarVersion(NamedTuple):
    """The file layout of one CIFAR download.

    Attributes:
        label_byte_count: The label bytes before each image, of which the last is the class, or 0
            if the files are pickles.
        key_prefix: Precedes the keys "labels" and "label_names" in the pickles.
    """

    name: str
    names_filename: str
    train_filenames: tuple[str, ...]
    test_filename: str
    label_byte_count: int = 0
    key_prefix: bytes = b""

    @property
    def filenames(self) -> tuple[str, ...]:
        return (self.names_filename, *self.train_filenames, self.test_filename)


_BATCH_NAMES = tuple(f"data_batch_{number}" for number in range(1, 6))
_BINARY_BATCH_NAMES = tuple(f"{name}.bin" for name in _BATCH_NAMES)
_CIFAR_VERSIONS = {
    version.names_filename: version
    for version in (
        _CifarVersion("CIFAR-10", "batches.meta", _BATCH_NAMES, "test_batch"),
        _CifarVersion("CIFAR-10", "batches.meta.txt", _BINARY_BATCH_NAMES, "test_batch.bin", 1),
        _CifarVersion("CIFAR-100", "meta", ("train",), "test", key_prefix=b"fine_"),
        _CifarVersion("CIFAR-100", "fine_label_names.txt", ("train.bin",), "test.bin", 2),
    )
}


def read_array_dataset(files: list[Path]) -> ArrayDataset | None:
    """Return the published dataset among `files`, or None. An extracted copy precedes an archive.

    Raises:
        InputError: A file is missing or damaged, or `files` include several datasets.
    """
    candidates = [path for path in files if path.name in _CIFAR_VERSIONS]
    candidates += [path for path in files if SVHN_FILENAMES.get(path.name) == "train"]
    candidates = candidates or [
        path for path in files if path.name in SVHN_FILENAMES or path.name.endswith(".tar.gz")
    ]
    if not candidates:
        return None
    path, *other_paths = candidates
    if other_paths:
        raise InputError(
            f"{path} and {other_paths[0]} are different datasets",
            remedy="pass the directory or the archive of one of them",
        )
    if path.name in SVHN_FILENAMES:
        return _read_svhn(path.parent)
    if path.name in _CIFAR_VERSIONS:
        paths = map(path.with_name, _CIFAR_VERSIONS[path.name].filenames)
        contents = {path.name: path.read_bytes() for path in paths if path.is_file()}
        return _parse_cifar(path.parent, contents)
    return _parse_cifar(path, _read_cifar_archive(path))


@contextmanager
def _convert_errors(origin: Path) -> Iterator[None]:
    try:
        yield
    except (FcdnError, MemoryError):
        raise
    except Exception as error:  # tarfile, pickle and SciPy raise many types on damaged files
        raise InputError(
            f"{origin} is damaged, or is not in the published format: {error}",
            remedy="download it again",
        ) from error


def _read_cifar_archive(path: Path) -> dict[str, bytes]:
    """Return the content of each CIFAR file in the archive, by name. Nothing is extracted."""
    filenames = {name for version in _CIFAR_VERSIONS.values() for name in version.filenames}
    contents = {}
    with _convert_errors(path), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in filenames and member.isfile() and (file := archive.extractfile(member)):
                if member.size > MAX_MEMBER_BYTES:
                    raise ValueError(f"{name} has {member.size} bytes")
                contents[name] = file.read()
    return contents


def _parse_cifar(origin: Path, contents: dict[str, bytes]) -> ArrayDataset:
    """Return the dataset in `contents`, the files of the directory or archive `origin`."""
    version = next((_CIFAR_VERSIONS[name] for name in contents if name in _CIFAR_VERSIONS), None)
    if version is None:
        raise InputError(
            f"{origin} is not the Python or binary version of CIFAR-10 or CIFAR-100",
            remedy="if it has a directory per class, extract it",
        )
    if missing_names := [name for name in version.filenames if name not in contents]:
        raise InputError(f"{origin} lacks {missing_names[0]}", remedy="download it again")
    with _convert_errors(origin / version.names_filename):
        content = contents[version.names_filename]
        if version.label_byte_count:
            encoded_names = content.split()
        else:
            encoded_names = _load_pickle(content)[version.key_prefix + b"label_names"]
        class_names = tuple(name.decode() for name in encoded_names)

    def parse_batch(filename: str) -> ArraySplit:
        with _convert_errors(origin / filename):
            labels, rows = _parse_cifar_rows(version, contents.pop(filename))
            images = rows.reshape(-1, 3, IMAGE_SIDE, IMAGE_SIDE).transpose(0, 2, 3, 1)
            return _validate_split(labels, images, range(len(class_names)))

    labels, images = zip(*map(parse_batch, version.train_filenames), strict=True)
    splits = {
        "train": (np.concatenate(labels), np.concatenate(images)),
        "test": parse_batch(version.test_filename),
    }
    return ArrayDataset(version.name, class_names, splits)


def _parse_cifar_rows(version: _CifarVersion, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the pixels of a batch file. Each image is three color planes."""
    if offset := version.label_byte_count:
        records = np.frombuffer(content, np.uint8).reshape(-1, offset + IMAGE_BYTES)
        return records[:, offset - 1], records[:, offset:]
    batch = _load_pickle(content)
    return np.array(batch[version.key_prefix + b"labels"]), batch[b"data"].get_pixels()


def _read_svhn(directory: Path) -> ArrayDataset:
    require_module("scipy", "reading SVHN")
    from scipy.io import loadmat

    splits = {}
    for filename, split in SVHN_FILENAMES.items():
        if (path := directory / filename).is_file():
            with _convert_errors(path):
                arrays = loadmat(path, variable_names=("X", "y"))
                images = arrays["X"].transpose(3, 0, 1, 2)
                labels, images = _validate_split(arrays["y"].ravel(), images, range(1, 11))
                splits[split] = (labels % 10, images)  # The digit 0 has the label 10.
    return ArrayDataset("SVHN", tuple("0123456789"), splits)


def _validate_split(labels: np.ndarray, images: np.ndarray, valid_labels: range) -> ArraySplit:
    """Return the int64 `labels` and the `images`. Raise ValueError if they are invalid."""
    shape = (labels.size, IMAGE_SIDE, IMAGE_SIDE, 3)
    if not labels.size or images.shape != shape or images.dtype != np.uint8:
        raise ValueError(f"it has {labels.size} labels and {images.dtype} images {images.shape}")
    if not np.isin(labels, valid_labels).all():
        raise ValueError(f"a label is outside {valid_labels.start} to {valid_labels.stop - 1}")
    return labels.astype(np.int64).ravel(), images


class _PickledArray:
    """Replaces NumPy's array and dtype constructors, so that a pickle calls no NumPy code."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def get_pixels(self) -> np.ndarray:
        """Return the array, or raise ValueError unless it is uint8."""
        _, shape, dtype, is_fortran_order, content = self.state
        if dtype.arguments[0] not in (b"u1", "u1"):
            raise ValueError("its pixels are not uint8")
        pixels = np.frombuffer(content, np.uint8)
        return pixels.reshape(shape, order="F" if is_fortran_order else "C")


class _ArrayUnpickler(pickle.Unpickler):
    """Loads built-in containers and NumPy arrays, and refuses every other class and function."""

    def find_class(self, module: str, name: str) -> type[_PickledArray]:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _PickledArray
        raise pickle.UnpicklingError(f"it contains pickled code, {module}.{name}")


def _load_pickle(content: bytes) -> Any:
    """Return the object that Python 2 pickled as `content`. Its strings become bytes."""
    return _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
