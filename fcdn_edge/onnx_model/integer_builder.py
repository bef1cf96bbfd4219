"""Build an ONNX graph of integer operators, which ONNX Runtime runs efficiently on any CPU.

The Q/DQ graph cannot serve this purpose. TensorRT requires int8 activations, and ONNX Runtime on
x86 either convolves those in floating point or offsets them to uint8. Without VNNI, it adds pairs
of uint8 x int8 products in 16 bits, which saturate for such offset activations.

Here, activations are uint8 from 0 to 127 with int8 weights, so a pair of products fits 16 bits.
Tensors that need all 8 bits get uint8 weights, whose kernels do not saturate.

ONNX Runtime converts the convolutions to NHWC, which cancels every Transpose in the graph.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from fcdn_edge.ir.plan import FIXED_POINT_SCALE, MAX_ACTIVATION, Plan, Step, get_level_size
from fcdn_edge.model.layers import IMAGE_LEVEL, LOGITS_LEVEL, Span
from fcdn_edge.onnx_model.builder import GraphBuilder, Tensor, get_window_attributes
from fcdn_edge.onnx_model.upsampling import build_subpixel_kernel
from fcdn_edge.types import Size

# The operators that this builder uses in addition to those of the Q/DQ graph.
INTEGER_OPERATORS = frozenset(
    {"ArgMax", "Clip", "Expand", "MatMulInteger", "QLinearConv", "Reshape", "Shape", "Sub"}
)

_GRAPH_NAME = "fcdn_integer"  # stored in exported files
_SIGNED_ZERO_POINT = 128
_TO_NHWC = [0, 2, 3, 1]
_TO_NCHW = [0, 3, 1, 2]
# A scale with this factor rounds positive ties up, and changes no other result up to 127.
_ROUND_HALF_UP = 1 + 2**-20


class _Operand(NamedTuple):
    """A uint8 tensor [N, C, H, W] that represents its elements minus `zero_point`.

    Attributes:
        name: The name of the tensor.
        zero_point: 0 or `_SIGNED_ZERO_POINT`.
        is_7_bit: Whether no element exceeds `MAX_ACTIVATION`.
    """

    name: str
    zero_point: int
    is_7_bit: bool = False


def build_integer_graph(plan: Plan, size: Size, logits: bool = False) -> onnx.ModelProto:
    """Return a model with the arguments, the input and the outputs of `build_onnx_graph`."""
    builder = _IntegerGraphBuilder(plan, size, np.float32)
    image = builder.add_input(is_planar_float=False)
    step_outputs = [builder.add_step(step) for step in plan]
    builder.add_task_outputs(plan, step_outputs)
    if logits:
        shape = [plan[-1].target.channels, size.height, size.width]
        builder.add_output("logits", step_outputs[-1], TensorProto.FLOAT, shape)
    builder.remove_unused_nodes()
    return builder.build_model(_GRAPH_NAME, image)


def is_integer_graph(proto: onnx.ModelProto) -> bool:
    """Return whether `proto` is a result of `build_integer_graph`."""
    return bool(proto.graph.name == _GRAPH_NAME)


class _IntegerGraphBuilder(GraphBuilder):
    """Computes each quantized `Tensor` as an `_Operand`.

    Every operand is also converted to floating point, so that the base class can read it in a step
    that is not quantized. `remove_unused_nodes` removes the conversions that no such step reads.
    """

    def __init__(self, plan: Plan, size: Size, float_type: type[np.floating[Any]]) -> None:
        super().__init__(plan, size, float_type)
        self._operands: dict[Tensor, _Operand] = {}

    def add_argmax(self, logits: str, class_count: int) -> str:
        """Add an ArgMax over the last axis of NHWC `logits`, and return its name."""
        self._scope = "argmax"
        pixels = self._add_node("Transpose", logits, perm=_TO_NHWC)
        return self._add_node("ArgMax", pixels, axis=3, keepdims=0)

    def remove_unused_nodes(self) -> None:
        """Remove the nodes and the initializers that no output depends on."""
        used_names = {output.name for output in self.outputs}
        for node in reversed(self.nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
        self.nodes = [node for node in self.nodes if used_names.intersection(node.output)]
        self.initializers = [tensor for tensor in self.initializers if tensor.name in used_names]

    def _register_operand(self, operand: _Operand) -> Tensor:
        # ONNX Runtime would quantize the weights of a convolution that follows a DequantizeLinear.
        name = self._add_node("Cast", operand.name, to=TensorProto.FLOAT)
        if operand.zero_point:
            name = self._add_node("Sub", name, self._add_constant(operand.zero_point))
        tensor = Tensor(name, is_quantized=True)
        self._operands[tensor] = operand
        return tensor

    def _quantize_tensor(self, tensor: Tensor, is_enabled: bool) -> Tensor:
        if tensor.is_quantized or not is_enabled:
            return tensor
        return self._register_operand(self._add_quantization(tensor, _SIGNED_ZERO_POINT))

    def _add_quantization(self, tensor: Tensor, zero_point: int) -> _Operand:
        name = self._add_node("QuantizeLinear", tensor.name, *self._add_qparams(zero_point))
        return _Operand(name, zero_point)

    def _add_qparams(self, zero_point: int) -> tuple[str, str]:
        return self._add_constant(1), self._add_constant(zero_point, np.uint8)

    def _clip_operand(self, operand: _Operand) -> _Operand:
        maximum = self._add_constant(MAX_ACTIVATION, np.uint8)
        return _Operand(self._add_node("Clip", operand.name, "", maximum), 0, is_7_bit=True)

    def _concatenate_tensors(self, tensors: list[Tensor]) -> Tensor:
        operands = [self._operands[tensor] for tensor in tensors if tensor.is_quantized]
        zero_points = {operand.zero_point for operand in operands}
        if len(tensors) == 1 or len(operands) < len(tensors) or len(zero_points) > 1:
            return super()._concatenate_tensors(tensors)
        name = self._add_node("Concat", *(operand.name for operand in operands), axis=1)
        return self._register_operand(operands[0]._replace(name=name))

    def _split_tensor(self, tensor: Tensor, segments: list[Span]) -> list[Tensor]:
        if not tensor.is_quantized:
            return super()._split_tensor(tensor, segments)
        operand = self._operands[tensor]
        names = self._add_split(operand.name, segments)
        return [self._register_operand(operand._replace(name=name)) for name in names]

    def _activate_tensor(self, step: Step, tensor: Tensor, channels: slice) -> Tensor:
        """Compute a quantized activation as a depthwise 1x1 convolution."""
        if not (step.is_quantized and step.has_relu and tensor.is_quantized):
            return super()._activate_tensor(step, tensor, channels)
        multiplier, addend = (values[channels] for values in step.get_fixed_point())
        # The weight is the multiplier's magnitude, halved if it is 256. The scale has its sign.
        divisor = np.where(abs(multiplier) == FIXED_POINT_SCALE, 2, 1)
        denominator = FIXED_POINT_SCALE // divisor
        sign = np.where(multiplier < 0, -1, 1)
        weight = (abs(multiplier) // divisor).astype(np.uint8)[:, None, None, None]
        bias = sign * (addend // divisor - denominator // 2)
        scale = sign * _ROUND_HALF_UP / denominator
        output = self._add_qlinear_conv(
            self._operands[tensor], weight, bias, scale, 0, group=len(weight)
        )
        return self._register_operand(self._clip_operand(output))

    def _add_step_output(self, step: Step) -> Tensor:
        segments = self._get_segments(step.target) if step.accumulate else []
        partial_sum = self._concatenate_segments(segments) if segments else None
        has_integer_operator = step.is_quantized and step.operator == "convolution"
        if not has_integer_operator or (partial_sum and not partial_sum.is_quantized):
            return super()._add_step_output(step)
        if step.target.level == LOGITS_LEVEL:
            return self._add_head(step)
        if partial_sum:
            return self._register_operand(self._add_accumulation(step, self._operands[partial_sum]))
        has_fused_relu = step.target in self._fused_relu_spans
        zero_point = 0 if has_fused_relu else _SIGNED_ZERO_POINT
        if step.source.level == IMAGE_LEVEL:
            output = self._add_stem(step, zero_point)
        elif step.resample == "up":
            output = self._add_upsampling(step, zero_point)
        else:
            output = self._add_qlinear_conv(
                self._add_input_operand(step),
                step.weight,
                step.bias,
                step.weight_scale,
                zero_point,
                **get_window_attributes(step),
            )
        if step.resample == "pool":
            output = output._replace(name=self._add_pooling(output.name))
        return self._register_operand(self._clip_operand(output) if has_fused_relu else output)

    def _add_input_operand(self, step: Step) -> _Operand:
        tensor = self._add_step_input(step)
        if step.has_relu and not self._operands[tensor].is_7_bit:  # from a floating-point step
            return self._add_quantization(tensor, 0)._replace(is_7_bit=True)
        return self._operands[tensor]

    def _add_stem(self, step: Step, zero_point: int) -> _Operand:
        """Convolve the unshifted image, with the step's shift folded into the bias.

        QLinearConv pads all channels with one value, so the image is padded by concatenation.
        """
        pixel = self._add_constant(step.get_stem_zero_point(), np.uint8)
        width, height = self._size
        is_strided = step.resample == "stride"
        name = "image"
        batch_size = self._add_node("Shape", name, end=1)
        before, _, after, _ = get_window_attributes(step)["pads"]

        def add_border(*shape: int) -> str:
            dimensions = self._add_constant(shape, np.int64)
            border_shape = self._add_node("Concat", batch_size, dimensions, axis=0)
            return self._add_node("Expand", pixel, border_shape)

        left, *right = (add_border(height, pad, 3) for pad in (before, after) if pad)
        name = self._add_node("Concat", left, name, *right, axis=2)
        padded_width = before + width + after
        top, *bottom = (add_border(pad, padded_width, 3) for pad in (before, after) if pad)
        name = self._add_node("Concat", top, name, *bottom, axis=1)
        pixels = _Operand(self._add_node("Transpose", name, perm=_TO_NCHW), 0)
        _, shift = step.get_affine()
        bias = step.bias + step.weight.sum((2, 3), np.int64) @ np.rint(shift).astype(np.int64)
        return self._add_qlinear_conv(
            pixels, step.weight, bias, step.weight_scale, zero_point, strides=[1 + is_strided] * 2
        )

    def _add_upsampling(self, step: Step, zero_point: int) -> _Operand:
        """Compute a transposed convolution as one convolution each for the even and odd rows.

        Each outputs two adjacent pixels as its channels, so in NHWC its rows are output rows.
        """
        operand = self._add_input_operand(step)
        width, height = get_level_size(self._size, step.target.level)
        odd_height, odd_width = height % 2, width % 2
        even_kernel, odd_kernel = np.split(build_subpixel_kernel(step.weight.swapaxes(0, 1)), 2)
        rows = []
        for kernel, top_pad in ((even_kernel, 1), (odd_kernel[:, :, 1:], 0)):
            output = self._add_qlinear_conv(
                operand,
                kernel,
                np.tile(step.bias, 2),
                np.tile(np.asarray(step.weight_scale), 2),
                zero_point,
                pads=[top_pad, 1, odd_height, odd_width],
            )
            rows.append(self._add_node("Transpose", output.name, perm=_TO_NHWC))
        shape = [0, height + odd_height, width + odd_width, step.target.channels]
        name = self._add_node("Concat", *rows, axis=2)
        name = self._add_node("Reshape", name, self._add_constant(shape, np.int64))
        if odd_height or odd_width:
            bounds = ([0, 0], [height, width], [1, 2])  # the starts, the ends and the axes
            name = self._add_node("Slice", name, *(self._add_constant(x, np.int64) for x in bounds))
        return _Operand(self._add_node("Transpose", name, perm=_TO_NCHW), zero_point)

    def _add_accumulation(self, step: Step, partial_sum: _Operand) -> _Operand:
        """Return `partial_sum` plus the convolution of `step`, saturated only after the addition.

        The convolution's result needs 9 bits, so its positive and negative parts are separate
        channels. A 1x1 convolution adds the three terms.
        """
        parts = self._add_qlinear_conv(
            self._add_input_operand(step),
            np.concatenate([step.weight, -step.weight]),
            np.concatenate([step.bias, -step.bias]),
            np.tile(np.asarray(step.weight_scale), 2),
            0,
            pads=[step.kernel_size // 2] * 4,
        )
        terms = _Operand(self._add_node("Concat", parts.name, partial_sum.name, axis=1), 0)
        channel_count = step.target.channels
        weight = np.kron([1, -1, 1], np.eye(channel_count)).astype(np.int8)[..., None, None]
        bias = np.full(channel_count, -partial_sum.zero_point)
        return self._add_qlinear_conv(terms, weight, bias, 1, _SIGNED_ZERO_POINT)

    def _add_head(self, step: Step) -> Tensor:
        """Return the logits, from a matrix product, because QLinearConv would round them."""
        operand = self._add_input_operand(step)
        pixels = self._add_node("Transpose", operand.name, perm=_TO_NHWC)
        weight, weight_zero_point = self._add_weight(operand, step.weight[:, :, 0, 0].T)
        zero_point = self._add_constant(operand.zero_point, np.uint8)
        name = self._add_node("MatMulInteger", pixels, weight, zero_point, weight_zero_point)
        # ONNX Runtime broadcasts a constant with the size of a row faster than one pixel's.
        bias, scale = (
            self._add_constant(np.tile(values, (self._size.width, 1)), values.dtype)
            for values in (step.bias, np.asarray(step.weight_scale))
        )
        name = self._add_node("Add", name, bias)
        name = self._add_node("Cast", name, to=TensorProto.FLOAT)
        name = self._add_node("Mul", name, scale)
        return Tensor(self._add_node("Transpose", name, perm=_TO_NCHW))

    def _add_weight(self, operand: _Operand, weight: np.ndarray) -> tuple[str, str]:
        """Add `weight` and its zero point, in a type whose products with `operand` are exact."""
        max_activation = MAX_ACTIVATION if operand.is_7_bit else np.iinfo(np.uint8).max
        max_pair_sum = 2 * max_activation * int(np.abs(weight).max())
        if weight.dtype == np.uint8 or max_pair_sum <= np.iinfo(np.int16).max:
            return self._add_constant(weight, weight.dtype), self._add_constant(0, weight.dtype)
        offset_weight = weight.astype(np.int16) + _SIGNED_ZERO_POINT
        zero_point = self._add_constant(_SIGNED_ZERO_POINT, np.uint8)
        return self._add_constant(offset_weight, np.uint8), zero_point

    def _add_qlinear_conv(
        self,
        operand: _Operand,
        weight: np.ndarray,
        bias: np.ndarray,
        scale: Any,
        zero_point: int,
        **attributes: Any,
    ) -> _Operand:
        """Return `(convolution + bias) * scale`, rounded and saturated to uint8 at `zero_point`."""
        weight_name, weight_zero_point = self._add_weight(operand, weight)
        name = self._add_node(
            "QLinearConv",
            operand.name,
            *self._add_qparams(operand.zero_point),
            weight_name,
            self._add_constant(scale),
            weight_zero_point,
            *self._add_qparams(zero_point),
            self._add_constant(bias, np.int32),
            kernel_shape=weight.shape[2:],
            **attributes,
        )
        return _Operand(name, zero_point)
