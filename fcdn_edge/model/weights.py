"""The weights file: safetensors, with the metadata that is needed to use the tensors."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fcdn_edge.errors import InputError
from fcdn_edge.model.architecture import Architecture
from fcdn_edge.model.classifiers import DenseNet, MultiScaleDenseNet
from fcdn_edge.model.layers import Layer
from fcdn_edge.model.metadata import CHECKSUM_KEY, METADATA_KEY, parse_metadata, serialize_metadata
from fcdn_edge.types import Classes, Size
from fcdn_edge.utils.files import write_bytes_atomically

FORMAT_VERSION = 3
CALIBRATION_PREFIX = "calibration."  # distinguishes calibration tensors from network tensors
MIN_CROP_FRACTION = 0.5
NORM_FIELDS = ("weight", "bias", "running_mean", "running_var")

Tensors = dict[str, np.ndarray]
AnyArchitecture = Architecture | DenseNet | MultiScaleDenseNet


@dataclass(frozen=True)
class WeightsMetadata:
    """Everything except the tensors that defines a model. The field names are stored keys.

    Attributes:
        architecture: The network's hyperparameters.
        classes: The classes of the output channels.
        size: The default input size.
        mean: The network's input is `(pixel - mean) / std`, for RGB pixels from 0 to 255.
        std: See `mean`.
        epsilon: The epsilon of every batch normalization.
        notes: JSON values that describe the training run and the measured INT8 accuracy.
        crop_fraction: For a classifier that takes a central crop, the crop's share of the image's
            limiting side. With None, the whole image is resized.

    Raises:
        InputError: A field is out of range.
    """

    architecture: AnyArchitecture
    classes: Classes
    size: Size
    mean: tuple[float, float, float] = (128.0, 128.0, 128.0)
    std: tuple[float, float, float] = (64.0, 64.0, 64.0)
    epsilon: float = 1e-5
    notes: dict[str, Any] = field(default_factory=dict)
    crop_fraction: float | None = None

    def __post_init__(self) -> None:
        self.size.validate()
        self.classes.validate(self.architecture.task)
        check_crop_fraction(self.crop_fraction)
        if not all(0 <= value <= 255 for value in self.mean):
            raise InputError(f"mean must be from 0 to 255, got {self.mean}")
        if not all(0 < value < np.inf for value in self.std):
            raise InputError(f"std must be positive and finite, got {self.std}")
        if not 0 < self.epsilon < np.inf:
            raise InputError(f"epsilon must be positive and finite, got {self.epsilon}")

    @property
    def layers(self) -> list[Layer]:
        """The network's layers, in execution order."""
        return self.architecture.build_layers(len(self.classes))


def check_crop_fraction(crop_fraction: float | None) -> None:
    """Raise InputError if `crop_fraction` is out of range."""
    if crop_fraction is not None and not MIN_CROP_FRACTION <= crop_fraction <= 1:
        raise InputError(
            f"crop_fraction must be from {MIN_CROP_FRACTION} to 1, got {crop_fraction}"
        )


@dataclass(frozen=True)
class Weights:
    """The content of a weights file.

    Attributes:
        metadata: The architecture, classes and input normalization.
        tensors: The network's float32 tensors, with the shapes that `get_tensor_shapes` returns.
        calibration: The tensors that `calib.calibration.attach_calibration` stores, if any.

    Raises:
        InputError: `tensors` does not match the architecture, or contains an invalid value.
    """

    metadata: WeightsMetadata
    tensors: Tensors
    calibration: Tensors = field(default_factory=dict)

    def __post_init__(self) -> None:
        shapes = get_tensor_shapes(self.metadata.layers)
        if mismatched_names := shapes.keys() ^ self.tensors.keys():
            name = min(mismatched_names)
            problem = "missing" if name in shapes else "not part of the architecture"
            raise InputError(f"tensor {name} is {problem}")
        for name, tensor in self.tensors.items():
            if tensor.shape != shapes[name] or tensor.dtype != np.float32:
                raise InputError(
                    f"tensor {name} must be float32 {shapes[name]}, "
                    f"got {tensor.dtype} {tensor.shape}"
                )
            if not np.isfinite(tensor).all():
                raise InputError(f"tensor {name} contains NaN or infinity")
            if name.endswith("_var") and tensor.min() < 0:
                raise InputError(f"tensor {name} contains a negative variance, {tensor.min()}")

    @property
    def digest(self) -> str:
        """The hexadecimal SHA-256 of every value that determines the network's output."""
        metadata = self.metadata
        constants = np.array([*metadata.mean, *metadata.std, metadata.epsilon], "<f8")
        return _compute_sha256(constants.tobytes(), self.tensors)

    def save(self, path: Path) -> None:
        """Write the weights, metadata, calibration and a checksum to `path`, atomically."""
        calibration = {CALIBRATION_PREFIX + name: array for name, array in self.calibration.items()}
        tensors = {
            name: np.ascontiguousarray(array)
            for name, array in (self.tensors | calibration).items()
        }
        metadata_json = serialize_metadata(self.metadata, FORMAT_VERSION)
        checksum = _compute_sha256(metadata_json.encode(), tensors)
        header = {METADATA_KEY: metadata_json, CHECKSUM_KEY: checksum}
        write_bytes_atomically(path, safetensors.numpy.save(tensors, header))


def _compute_sha256(prefix: bytes, tensors: Tensors) -> str:
    digest = hashlib.sha256(prefix)
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()


def get_tensor_shapes(layers: list[Layer]) -> dict[str, tuple[int, ...]]:
    """Return the shape of every tensor of `layers` by name, in PyTorch's layouts."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in layers:
        channel_axes = (layer.target.channels, layer.source.channels)
        if layer.kind == "up":
            channel_axes = channel_axes[::-1]
        if layer.has_weight:
            shapes[f"{layer.name}.conv.weight"] = (*channel_axes, *[layer.kernel_size] * 2)
        if layer.has_bias:
            shapes[f"{layer.name}.conv.bias"] = (layer.target.channels,)
        if layer.norm:
            for norm_field in NORM_FIELDS:
                shapes[f"{layer.name}.norm.{norm_field}"] = (layer.normalized_span.channels,)
    return shapes


def read_weights(path: Path) -> Weights:
    """Return the weights that `Weights.save` wrote to `path`.

    Raises:
        InputError: The file is damaged, has no fcdn-edge metadata, or has a newer format version.
    """
    try:
        with safetensors.safe_open(path, "np") as file:
            header = file.metadata() or {}
            metadata_json = header.get(METADATA_KEY)
            if metadata_json is None:
                raise InputError(f"{path} is a safetensors file that fcdn-train did not write")
            metadata = parse_metadata(metadata_json, WeightsMetadata, FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged or truncated: {error}") from error
    if header.get(CHECKSUM_KEY) != _compute_sha256(metadata_json.encode(), tensors):
        raise InputError(f"{path} is damaged: its content does not match its checksum")
    calibration_names = [name for name in tensors if name.startswith(CALIBRATION_PREFIX)]
    calibration = {
        name.removeprefix(CALIBRATION_PREFIX): tensors.pop(name) for name in calibration_names
    }
    try:
        return Weights(metadata, tensors, calibration)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from error
