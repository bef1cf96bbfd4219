"""Write and read the exported model: an ONNX graph, with all the metadata that backends need."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np
import safetensors.numpy

from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import list_exit_thresholds
from fcdn_edge.ir.plan import ExtraOutput, Plan, Precision, Step, get_plan_task
from fcdn_edge.ir.validation import check_integer_plan
from fcdn_edge.model.input_size import select_input_size
from fcdn_edge.model.layers import Operator, Resample, Span
from fcdn_edge.model.metadata import CHECKSUM_KEY, METADATA_KEY, parse_metadata, serialize_metadata
from fcdn_edge.model.weights import Weights, check_crop_fraction
from fcdn_edge.types import Classes, Size, Task

# Functions import onnx when they are called: it is slow to import, and the fused backends run
# weights without it.
if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 6
PLAN_KEY = "fcdn_edge.plan"
_STEP_ARRAY_NAMES = ("weight", "bias", "scale", "shift", "weight_scale")


@dataclass(frozen=True)
class StepTopology:
    """The fields of a `Step` that are not arrays. The field names are stored keys."""

    name: str
    source: Span
    target: Span
    resample: Resample
    accumulate: bool
    operator: Operator = "convolution"
    exit_threshold: float | None = None


@dataclass(frozen=True)
class ModelMetadata:
    """The JSON metadata of an exported model. The field names are stored keys.

    Attributes:
        classes: The name and color of each class.
        size: The input size of the graph.
        precision: The precision that the model was exported in.
        weights_sha256: The digest of the weights that the model was exported from.
        logits: Whether the graph has the output `logits`.
        float_steps: The names of the steps that an INT8 model computes in floating point.
        gate: The result of the accuracy gate.
        steps: The topology of the stored plan. It is empty unless every step is quantized.
        keep_aspect_ratio: If true, `size` is the base size, and each frame runs at its own aspect
            ratio. If false, as in formats 1 and 2, every frame is resized to exactly `size`.
        engine_sha256: The digest of the TensorRT engine that was written with the model, or "" if
            none was. It is None in formats 1 and 2, which do not record it.
        file_sha256: The digest of each configuration or labels file that was written with the
            model, by file name.
        dla_core: The DLA core that the tensorrt backend builds for, or None for the GPU.
        task: Whether the graph outputs a mask or a classifier's logits.
        crop_fraction: `WeightsMetadata.crop_fraction`.
        exit_thresholds: The threshold of each early exit.

    Raises:
        InputError: A field is out of range.
    """

    classes: Classes
    size: Size
    precision: Precision
    weights_sha256: str
    logits: bool = False
    float_steps: tuple[str, ...] = ()
    gate: dict[str, Any] = field(default_factory=dict)
    steps: tuple[StepTopology, ...] = ()
    keep_aspect_ratio: bool = False
    engine_sha256: str | None = None
    file_sha256: dict[str, str] = field(default_factory=dict)
    dla_core: int | None = None
    task: Task = "segment"
    crop_fraction: float | None = None
    exit_thresholds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self.size.validate()
        self.classes.validate(self.task)
        check_crop_fraction(self.crop_fraction)

    def select_input_size(self, frame_size: Size, pixel_aspect_ratio: SupportsFloat = 1.0) -> Size:
        """Return the size at which this model runs a frame of `frame_size`.

        `pixel_aspect_ratio` is the width of one of the frame's pixels divided by its height.
        """
        if not self.keep_aspect_ratio:
            return self.size
        return select_input_size(self.size, frame_size, pixel_aspect_ratio)


@dataclass(frozen=True)
class Model:
    """A network at one input size and precision.

    Attributes:
        metadata: The classes, the size, the precision and the other stored properties.
        plan: The steps of the network. It is empty for a file that is not fully quantized, or
            whose graph outputs probabilities.
        stored_proto: The graph of the model's file, without metadata, or None to build it from
            `plan`.
        extra_output: The output that backends compute in addition to the mask. It is not stored.
    """

    metadata: ModelMetadata
    plan: Plan
    stored_proto: onnx.ModelProto | None = None
    extra_output: ExtraOutput | None = None

    @property
    def is_fully_quantized(self) -> bool:
        """Whether the model has a plan in which every step is quantized."""
        return bool(self.plan) and all(step.is_quantized for step in self.plan)

    @cached_property
    def graph(self) -> bytes:
        """The serialized ONNX model without metadata. Backends load it, and caches key on it."""
        from fcdn_edge.onnx_model.rewrites import (
            add_extra_output,
            has_probability_interface,
            wrap_probability_graph,
        )

        proto = self._get_proto()
        if has_probability_interface(proto):
            proto = wrap_probability_graph(proto)
        if self.extra_output:
            proto = add_extra_output(proto, self.extra_output, len(self.metadata.classes))
        return bytes(proto.SerializeToString())

    def _get_proto(self) -> onnx.ModelProto:
        from fcdn_edge.onnx_model.builder import build_onnx_graph

        metadata = self.metadata
        return self.stored_proto or build_onnx_graph(
            self.plan, metadata.size, use_fp16=metadata.precision == "fp16", logits=metadata.logits
        )

    def with_size(self, size: Size) -> Model:
        """Return the same network at exactly `size`."""
        metadata = replace(self.metadata, size=size, keep_aspect_ratio=False)
        if self.stored_proto is None or size == self.metadata.size:
            return replace(self, metadata=metadata)
        from fcdn_edge.onnx_model.builder import resize_graph

        return replace(self, metadata=metadata, stored_proto=resize_graph(self.stored_proto, size))

    def with_integer_graph(self) -> Model:
        """Return the same network with the graph of `build_integer_graph`, at one exact size.

        A model is returned unchanged if its plan is empty or has no quantized step.
        """
        if not any(step.is_quantized for step in self.plan):
            return self
        from fcdn_edge.onnx_model.integer_builder import build_integer_graph

        metadata = replace(self.metadata, keep_aspect_ratio=False)
        proto = build_integer_graph(self.plan, metadata.size, metadata.logits)
        return replace(self, metadata=metadata, stored_proto=proto)

    def with_extra_output(self, name: ExtraOutput | None) -> Model:
        """Return the same network, with the output `name` in addition to the mask."""
        return self if name == self.extra_output else replace(self, extra_output=name)

    def serialize(
        self,
        gate: dict[str, Any],
        engine_sha256: str = "",
        file_sha256: dict[str, str] | None = None,
    ) -> bytes:
        """Return the content of the model's file. The arguments are fields of its metadata."""
        import onnx

        proto = onnx.ModelProto()
        proto.CopyFrom(self._get_proto())
        plan = self.plan if self.is_fully_quantized else ()
        steps = tuple(
            StepTopology(*(getattr(step, key.name) for key in fields(StepTopology)))
            for step in plan
        )
        metadata = replace(
            self.metadata,
            gate=gate,
            steps=steps,
            engine_sha256=engine_sha256,
            file_sha256=file_sha256 or {},
        )
        properties = {
            METADATA_KEY: serialize_metadata(metadata, FORMAT_VERSION),
            PLAN_KEY: _encode_plan_arrays(plan),
        }
        properties[CHECKSUM_KEY] = _compute_checksum(proto, properties)
        onnx.helper.set_model_props(proto, properties)
        return bytes(proto.SerializeToString())


def create_model(
    weights: Weights,
    plan: Plan,
    precision: Precision,
    size: Size | None = None,
    logits: bool = False,
) -> Model:
    """Return the model that computes `plan`, with the classes and the digest of `weights`.

    Args:
        weights: The weights that `plan` was lowered from.
        plan: The steps, already quantized if `precision` is "int8".
        precision: The precision of the model.
        size: The exact input size. With None, it is the size in `weights`, which for segmentation
            is the base size at which frames keep their aspect ratio.
        logits: Add the output `logits` to the graph.

    Raises:
        InputError: `size` is outside the supported range.
    """
    architecture = weights.metadata.architecture
    float_steps = [step.name for step in plan if precision == "int8" and not step.is_quantized]
    metadata = ModelMetadata(
        classes=weights.metadata.classes,
        size=size or weights.metadata.size,
        precision=precision,
        weights_sha256=weights.digest,
        logits=logits,
        float_steps=tuple(float_steps),
        keep_aspect_ratio=size is None and architecture.keeps_aspect_ratio,
        task=architecture.task,
        crop_fraction=weights.metadata.crop_fraction,
        exit_thresholds=list_exit_thresholds(plan),
    )
    return Model(metadata, plan)


def deserialize_model(content: bytes, path: object) -> Model:
    """Parse and validate `content`, the bytes of an exported model. `path` names it in errors.

    Raises:
        InputError: The file is damaged, edited, of a newer format, or not from fcdn-export.
    """
    import onnx
    from google.protobuf.message import DecodeError

    from fcdn_edge.onnx_model.validation import validate_graph, validate_interface

    try:
        proto = onnx.load_model_from_string(content)
        properties = {entry.key: entry.value for entry in proto.metadata_props}
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is damaged or truncated", remedy="copy or export it again"
        ) from error
    if METADATA_KEY not in properties:
        raise InputError(
            f"{path} has no fcdn-edge metadata: it is truncated, or fcdn-export did not write it",
            remedy="export the weights with fcdn-export",
        )
    metadata = parse_metadata(properties[METADATA_KEY], ModelMetadata, FORMAT_VERSION, path)
    try:
        if _compute_checksum(proto, properties) != properties.get(CHECKSUM_KEY):
            raise InputError(
                "its checksum does not match, so it is damaged or was edited after its accuracy "
                "was measured"
            )
        validate_graph(proto)
        validate_interface(proto, metadata)
        plan = _decode_plan(properties.get(PLAN_KEY, ""), metadata) if metadata.steps else ()
    except InputError as error:
        raise InputError(f"cannot use {path}: {error.reason}", remedy="export it again") from error
    del proto.metadata_props[:]
    return Model(metadata, plan, proto)


def _compute_checksum(proto: onnx.ModelProto, properties: dict[str, str]) -> str:
    """Return the SHA-256 of the metadata, the plan and the graph, as their format defines it."""
    digest = hashlib.sha256(f"{properties[METADATA_KEY]}{properties.get(PLAN_KEY)}".encode())
    if json.loads(properties[METADATA_KEY])["format"] >= 3:
        for chunk in _encode_message(proto.graph):
            digest.update(chunk)
        return digest.hexdigest()
    # Formats 1 and 2 omit the names, types and shapes of initializers, inputs and outputs.
    for node in proto.graph.node:
        attributes = [
            [attribute.name, attribute.i, *attribute.ints] for attribute in node.attribute
        ]
        digest.update(ascii([node.op_type, *node.input, *node.output]).encode())
        digest.update(ascii(attributes).encode())
    for tensor in proto.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()


def _encode_message(message: Any) -> Iterator[bytes]:
    """Yield an unambiguous encoding of every field that is set in a protobuf `message`.

    `SerializeToString` does not guarantee the same bytes in every protobuf version.
    """
    scalar_types = (bytes, str, int, float)
    for descriptor, value in message.ListFields():
        is_single = isinstance(value, scalar_types) or hasattr(value, "ListFields")
        for element in [value] if is_single else value:
            if isinstance(element, scalar_types):
                content = element if isinstance(element, bytes) else str(element).encode()
                yield b"%d:%d:%b" % (descriptor.number, len(content), content)
            else:
                yield b"%d{" % descriptor.number
                yield from _encode_message(element)
                yield b"}"


def _encode_plan_arrays(plan: Plan) -> str:
    """Return the arrays of `plan` as base64 safetensors, with keys such as "3.weight"."""
    arrays = {
        f"{index}.{name}": np.ascontiguousarray(array)
        for index, step in enumerate(plan)
        for name in _STEP_ARRAY_NAMES
        if (array := getattr(step, name)) is not None
    }
    return base64.b64encode(safetensors.numpy.save(arrays)).decode()


def _decode_plan(encoded_arrays: str, metadata: ModelMetadata) -> Plan:
    """Return the validated plan that `metadata.steps` and `encoded_arrays` describe."""
    try:
        arrays: dict[str, Any] = safetensors.numpy.load(base64.b64decode(encoded_arrays))
        steps = []
        for index, topology in enumerate(metadata.steps):
            keys = {name: f"{index}.{name}" for name in _STEP_ARRAY_NAMES}
            step_arrays = {name: arrays[key] for name, key in keys.items() if key in arrays}
            steps.append(Step(**vars(topology), **step_arrays))
        plan = tuple(steps)
        check_integer_plan(plan, len(metadata.classes))
        if get_plan_task(plan) != metadata.task:
            raise InputError(f"its plan is not one for the task {metadata.task!r}")
    except (safetensors.SafetensorError, ValueError, TypeError, IndexError, KeyError) as error:
        raise InputError("its plan is malformed") from error
    return plan
