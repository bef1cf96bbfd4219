"""Adapt an exported graph to TensorRT, before an engine is built from it."""

from __future__ import annotations

import logging
from dataclasses import replace

import onnx

from fcdn_edge.backends.onnx_runtime import OnnxRuntimeBackend
from fcdn_edge.backends.outputs import TASKS, measure_agreement
from fcdn_edge.errors import InputError
from fcdn_edge.onnx_model.integer_builder import is_integer_graph
from fcdn_edge.onnx_model.rewrites import (
    add_extra_output,
    convert_to_fp16,
    has_probability_interface,
)
from fcdn_edge.onnx_model.serialization import Model
from fcdn_edge.onnx_model.upsampling import convert_upsampling
from fcdn_edge.synthetic.scene import StreetScene
from fcdn_edge.types import Size

log = logging.getLogger(__name__)

# The minimum result of `measure_agreement`. Rounding alone changes up to about 1% of a mask.
MIN_FP16_AGREEMENT = 0.98
FP16_CHECK_SIZE = Size(128, 96)


def list_engine_graphs(model: Model) -> list[bytes]:
    """Return serialized ONNX graphs that compute `model`, in order of preference for a build.

    For an INT8 model, upsampling is rewritten to run in INT8. The first graph has its other layers
    in FP16, if that keeps the output of a test frame. The last one has them in FP32.

    Raises:
        InputError: `model` has an integer graph, and no plan to build a Q/DQ graph from.
    """
    if model.stored_proto is not None and is_integer_graph(model.stored_proto):
        if not model.plan:
            raise InputError(
                "TensorRT cannot run an export for --target onnxruntime that has floating-point "
                "steps",
                remedy="use --backend onnxruntime, or export without --target",
            )
        model = replace(model, stored_proto=None)
    # The consumer of a graph that outputs probabilities builds it as it is.
    is_final = model.stored_proto is not None and has_probability_interface(model.stored_proto)
    if model.metadata.precision != "int8" or is_final:
        return [model.graph]
    base_model = model.with_extra_output(None)
    proto = convert_upsampling(onnx.load_model_from_string(base_model.graph))
    fp16_proto = convert_to_fp16(proto)
    if fp16_proto is None or not _is_accurate_in_fp16(base_model):
        log.info("The layers outside INT8 stay in FP32, because FP16 changes this model's output")
        protos = [proto]
    else:
        protos = [fp16_proto, proto]
    if name := model.extra_output:  # added last, so that its nodes stay in FP32
        protos = [add_extra_output(item, name, len(model.metadata.classes)) for item in protos]
    return [item.SerializeToString() for item in protos]


def _is_accurate_in_fp16(model: Model) -> bool:
    """Compare both types on the CPU, because the export's gate may not have run on TensorRT."""
    task = model.metadata.task
    size = FP16_CHECK_SIZE if TASKS[task].has_spatial_outputs else model.metadata.size
    graph = model.with_size(size).graph
    fp16_proto = convert_to_fp16(convert_upsampling(onnx.load_model_from_string(graph)))
    assert fp16_proto
    frame, _ = StreetScene(0).render(0, size)
    expected = OnnxRuntimeBackend(graph).infer(frame)
    fp16_outputs = OnnxRuntimeBackend(fp16_proto.SerializeToString()).infer(frame)
    return measure_agreement(task, fp16_outputs, expected) >= MIN_FP16_AGREEMENT
