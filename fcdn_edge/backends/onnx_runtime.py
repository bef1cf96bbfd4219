"""The ONNX Runtime backend, which runs any exported model on any CPU.

An integer graph runs unchanged. A Q/DQ graph, which is all that a file without a plan has, follows
TensorRT's quantization rules, so rewrites that preserve its values adapt it to ONNX Runtime.
"""

from __future__ import annotations

import os
import platform
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from fcdn_edge.backends.base import Backend, Outputs
from fcdn_edge.backends.cpu.isa import list_supported_isas
from fcdn_edge.utils.concurrency import count_usable_cores

if TYPE_CHECKING:
    import onnx

_LOG_SEVERITY_ERROR = 3


def disable_telemetry() -> None:
    """Disable ONNX Runtime's telemetry. Call this before the import, which contacts Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def open_session(serialized_graph: bytes, threads: int | None) -> Any:
    """Return an `onnxruntime.InferenceSession` on the CPU.

    Args:
        serialized_graph: A serialized `onnx.ModelProto`.
        threads: The number of intra-op threads, or None for one per usable core.
    """
    disable_telemetry()
    import onnx  # both imports are slow, and the cpu backend starts without them
    import onnxruntime

    from fcdn_edge.onnx_model.integer_builder import is_integer_graph

    proto = onnx.load_model_from_string(serialized_graph)
    onnxruntime.disable_telemetry_events()  # in case the caller imported onnxruntime first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or count_usable_cores()
    options.log_severity_level = _LOG_SEVERITY_ERROR
    # Buffer planning doubles a DenseNet's memory use, and does not reduce its latency.
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False
    # Idle workers would otherwise spin on the cores that decoding and encoding need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not is_integer_graph(proto):
        _adapt_qdq_graph(proto.graph, options)
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _adapt_qdq_graph(graph: onnx.GraphProto, options: Any) -> None:
    """Modify `graph` and the session's `options`, so that quantized steps are fast and exact."""
    import onnx

    _move_relu_after_quantization(graph)
    _prevent_weight_quantization(graph)
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer):
        # The integer operators need float32 scales, but the optimizer would select them anyway.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        _round_before_quantization(graph)
    elif platform.machine().lower() in ("x86_64", "amd64"):
        _make_activations_unsigned(graph)
        # Without VNNI, the default kernels saturate 16-bit intermediates and give wrong sums.
        has_vnni = any(isa.name.endswith("vnni") for isa in list_supported_isas())
        options.add_session_config_entry("session.x64quantprecision", "0" if has_vnni else "1")


def _move_relu_after_quantization(graph: onnx.GraphProto) -> None:
    """Rewrite each Conv, Relu, QuantizeLinear chain as Conv, QuantizeLinear, Clip.

    With the Relu in between, ONNX Runtime computes the convolution in floating point.
    """
    producers = {node.output[0]: node for node in graph.node}
    consumer_counts = Counter(name for node in graph.node for name in node.input)
    for quantize in (node for node in graph.node if node.op_type == "QuantizeLinear"):
        relu = producers.get(quantize.input[0])
        if relu is None or relu.op_type != "Relu" or consumer_counts[relu.output[0]] > 1:
            continue
        convolution = producers.get(relu.input[0])
        if convolution is not None and convolution.op_type == "Conv":
            relu.op_type = "QuantizeLinear"
            relu.input.extend(quantize.input[1:])
            quantize.op_type = "Clip"
            del quantize.input[1]  # removes the scale, so the zero point becomes Clip's minimum


def _prevent_weight_quantization(graph: onnx.GraphProto) -> None:
    """Insert a Floor between each DequantizeLinear and a convolution with floating-point weights.

    ONNX Runtime quantizes the weights of any convolution that reads a dequantized input, which
    would undo `--keep-float`. The input holds integers, so the Floor does not change it.
    """
    import onnx

    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for index, node in reversed(list(enumerate(graph.node))):
        is_convolution = node.op_type in ("Conv", "ConvTranspose")
        if is_convolution and node.input[0] in dequantized and node.input[1] not in dequantized:
            floor = onnx.helper.make_node("Floor", node.input[:1], [f"{node.output[0]}/input"])
            node.input[0] = floor.output[0]
            graph.node.insert(index, floor)


def _round_before_quantization(graph: onnx.GraphProto) -> None:
    """Insert a Round before each QuantizeLinear, whose scale is 1.

    ONNX Runtime 1.23, the last version for Python 3.10, does not round a float16 input to nearest.
    """
    import onnx

    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "QuantizeLinear":
            rounding = onnx.helper.make_node("Round", node.input[:1], [f"{node.output[0]}/input"])
            node.input[0] = rounding.output[0]
            graph.node.insert(index, rounding)


def _make_activations_unsigned(graph: onnx.GraphProto) -> None:
    """Replace each scalar int8 zero point of 0 with a uint8 zero point of 128.

    On x86, ONNX Runtime computes convolutions of signed activations in floating point.
    """
    import onnx

    for tensor in graph.initializer:
        is_int8_scalar = tensor.data_type == onnx.TensorProto.INT8 and not tensor.dims
        if is_int8_scalar and tensor.raw_data == b"\0":
            tensor.data_type = onnx.TensorProto.UINT8
            tensor.raw_data = b"\x80"


class OnnxRuntimeBackend(Backend):
    """Runs a graph in ONNX Runtime. The arguments are those of `open_session`.

    `infer` returns every output of the graph, without the batch axis.
    """

    name = "onnxruntime"

    def __init__(self, serialized_graph: bytes, threads: int | None = None) -> None:
        self._session = open_session(serialized_graph, threads)
        self._output_names = [output.name for output in self._session.get_outputs()]

    def infer(self, image: np.ndarray) -> Outputs:
        tensors = self._session.run(self._output_names, {"image": image[None]})
        return {name: tensor[0] for name, tensor in zip(self._output_names, tensors, strict=True)}
